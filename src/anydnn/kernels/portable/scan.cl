// The running total along each row. A group takes a row and each thread a stretch of it: first for
// the stretch's total, then again, starting from the totals of the stretches before it.

#define LOCAL_MEMORY(ARRAY) ARRAY(term_t, totals, [THREADS])
INLINE void run_group(PARAMETERS, size_t group_id, size_t groups, __local term_t *totals) {
  const index_t row = group_id, stretch = (COLUMNS + THREADS - 1) / THREADS;
  const int thread = get_local_id(0);
  const index_t first = thread * stretch, last = min(first + stretch, (index_t)COLUMNS);
  term_t total = identity(0);
#if THREADS > 1
  for (index_t column = first; column < last; column++) total = combine(0, total, load(row, column));
  totals[thread] = total;
  barrier(CLK_LOCAL_MEM_FENCE);
  total = identity(0);
  for (int before = 0; before < thread; before++) total = combine(0, total, totals[before]);
#endif
  for (index_t column = first; column < last; column++) {
    total = combine(0, total, load(row, column));
    store(row, column, &total);
  }
}
