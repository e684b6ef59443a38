// A CPU's cores see each other's writes, and its atomics order them.

#define KEEP_RESIDENT(groups)
INLINE void prefetch_line(__global const void *line) {}
INLINE void count_one(__global int *counter) { atomic_inc(counter); }
INLINE void await_count(__global int *counter, int wanted) {
  while (atomic_add(counter, 0) < wanted) {}
}
