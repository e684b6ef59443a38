// Makes a chain's link of a template, in place of entry.cl. Its arrays lie in the chain's memory.

#ifndef LOCAL_MEMORY
#define LOCAL_MEMORY(ARRAY)
#define MEMBERS uchar none;
#else
#define MEMBERS LOCAL_MEMORY(MEMBER)
#endif
#define MEMBER(type, name, shape) type name shape;
#define PASS_MEMBER(type, name, shape) , arrays->name
typedef struct { MEMBERS } arrays_t;

INLINE void run_link(PARAMETERS, uint group, uint groups, __local arrays_t *arrays) {
  run_group(ARGUMENTS, group, groups LOCAL_MEMORY(PASS_MEMBER));
}
