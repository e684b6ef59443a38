// Takes many steps of a loop in one launch, on one core: a step that is this small takes less time
// than launching its kernels would. Each kernel's groups run one after another.

typedef struct { LINKS_ARRAYS } shared_t;
#define LOCAL_MEMORY(ARRAY) ARRAY(shared_t, shared, [1] ALIGNED(128))

#define FOR_EACH_GROUP(groups) _Pragma("unroll 1") for (index_t group = 0; group < groups; group++)

INLINE void run_group(PARAMETERS, size_t group_id, size_t real_groups, __local shared_t *shared) {
  _Pragma("unroll 1")
  for (long turn = FIRST; turn < (long)FIRST + STEPS && !HAS_STOPPED; turn++) { BODY }
}
