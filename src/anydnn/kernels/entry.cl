// Makes a kernel of a template. A template is `run_group`, which does one group's work. It lists
// the local arrays that it takes in LOCAL_MEMORY, since only a kernel may declare them.

#ifndef LOCAL_MEMORY
#define LOCAL_MEMORY(ARRAY)
#endif
// Where a program packs the arguments, it says what the kernel takes, and how to get the rest.
#ifndef PACKED_PARAMETERS
#define PACKED_PARAMETERS PARAMETERS
#define UNPACK
#endif
#define DECLARE_ARRAY(type, name, shape) __local type name shape;
#define PASS_ARRAY(type, name, shape) , name

KERNEL(THREADS) ENTRY(PACKED_PARAMETERS) {
  // Declared here, not passed in by the host: only so does NVIDIA's driver allow more than 48 KB.
  LOCAL_MEMORY(DECLARE_ARRAY)
  UNPACK
  run_group(ARGUMENTS, get_group_id(0), get_num_groups(0) LOCAL_MEMORY(PASS_ARRAY));
}
