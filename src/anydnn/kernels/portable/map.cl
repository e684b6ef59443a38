// Computes each element on its own. On a GPU a thread takes one vector. On a CPU a group is one
// thread with a run of vectors, long enough to hide the cost of scheduling it.
//
// A GPU starts from the end, where the kernel before has left the most in the cache.
// Several small maps may share a launch, each with a range of the groups.

#define PART(compute, first_group, vectors, width, run)                                            \
  FOR_EACH_IN_RUN(vector, (group - first_group) * THREADS + (index_t)get_local_id(0), run, vectors) compute(vector * width);

INLINE void run_group(PARAMETERS, size_t group_id, size_t groups) {
  const index_t group = BACKWARDS ? groups - 1 - group_id : group_id;
  PARTS
}
