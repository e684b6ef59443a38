// Scatter as a gather. The keys are sorted, so each vector of the result bisects for its own
// updates and applies them in order: no atomics, and the same bits on every run.

INLINE void run_group(PARAMETERS, size_t group_id, size_t groups) {
  FOR_EACH_OWN(vector, group_id, ROWS * ROW_VECTORS) {
    const index_t row = vector / ROW_VECTORS, column = vector % ROW_VECTORS * WIDTH;
    index_t low = 0, high = ENTRIES;
    while (low < high) {
      const index_t probe = low + (high - low) / 2;
      if (load_key(probe) < row) low = probe + 1;
      else high = probe;
    }
    term_t total = load_initial(row, column);
    for (; low < ENTRIES && load_key(low) == row; low++) total = combine(0, total, load_update(low, column));
    store(row, column, &total);
  }
}
