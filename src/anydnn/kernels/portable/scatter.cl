// Scatter as a gather. The keys are sorted, so each vector of the result bisects for its own
// updates and applies them in order: no atomics, and the same bits on every run. On a CPU the keys
// may be in any order, and it follows the list that scatter_lists.cl made.

INLINE void run_group(PARAMETERS, size_t group_id, size_t groups) {
  FOR_EACH_OWN(vector, group_id, ROWS * ROW_VECTORS) {
    const index_t row = vector / ROW_VECTORS, column = vector % ROW_VECTORS * WIDTH;
    term_t total = load_initial(row, column);
#ifdef FIRSTS
    for (index_t entry = FIRSTS[row]; entry >= 0; entry = NEXTS[entry]) total = combine(0, total, load_update(entry, column));
#else
    index_t low = 0, high = ENTRIES;
    while (low < high) {
      const index_t probe = low + (high - low) / 2;
      if (load_key(probe) < row) low = probe + 1;
      else high = probe;
    }
    for (; low < ENTRIES && load_key(low) == row; low++) total = combine(0, total, load_update(low, column));
#endif
    store(row, column, &total);
  }
}
