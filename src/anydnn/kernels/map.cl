// Computes each element on its own. On a GPU a thread takes one vector. On a CPU a group is one
// thread with a run of vectors, long enough to hide the cost of scheduling it.

KERNEL(THREADS) ENTRY(PARAMETERS) {
  const index_t first = (index_t)get_global_id(0) * RUN;
  const index_t last = min(first + RUN, (index_t)VECTORS);
  for (index_t vector = first; vector < last; vector++) compute(vector * WIDTH);
}
