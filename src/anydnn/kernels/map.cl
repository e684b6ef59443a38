// Computes each element on its own. On a GPU a thread takes one vector. On a CPU a group is one
// thread with a run of vectors, long enough to hide the cost of scheduling it.

KERNEL(THREADS) ENTRY(PARAMETERS) {
  FOR_EACH_OWN(vector, VECTORS) compute(vector * WIDTH);
}
