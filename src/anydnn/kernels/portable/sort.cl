// A stable merge sort of each row's positions, by one group. In each round every element finds its
// place in the merged run by bisecting the other half, so the threads share nothing but a barrier.

// A NaN counts as the greatest key.
INLINE bool precedes(key_t a, key_t b) {
  return DESCENDING ? a > b || (a != a && b == b) : a < b || (b != b && a == a);
}

INLINE void run_group(PARAMETERS, size_t group_id, size_t groups) {
  const index_t row = group_id, thread = get_local_id(0);
  __global key_t *keys = (__global key_t *)KEYS + 2 * row * COLUMNS;
  __global index_t *positions = POSITIONS + 2 * row * COLUMNS;
  index_t from = 0, to = COLUMNS;

  for (index_t i = thread; i < COLUMNS; i += THREADS) keys[i] = load(row, i), positions[i] = i;
  for (index_t run = 1; run < COLUMNS; run *= 2) {
    barrier(CLK_GLOBAL_MEM_FENCE);
    for (index_t i = thread; i < COLUMNS; i += THREADS) {
      const key_t key = keys[from + i];
      const index_t start = i & -(2 * run), middle = min(start + run, (index_t)COLUMNS);
      const bool is_left = i < middle;
      index_t low = is_left ? middle : start;
      index_t high = is_left ? min(middle + run, (index_t)COLUMNS) : middle;
      while (low < high) {
        const index_t probe = low + (high - low) / 2;
        const key_t other = keys[from + probe];
        if (is_left ? precedes(other, key) : !precedes(key, other)) low = probe + 1;
        else high = probe;
      }
      keys[to + i + low - middle] = key;
      positions[to + i + low - middle] = positions[from + i];
    }
    to = from, from = COLUMNS - from;
  }
  barrier(CLK_GLOBAL_MEM_FENCE);
  for (index_t i = thread; i < COLUMNS; i += THREADS) {
    const long position = positions[from + i];
    store(row, i, &position);
  }
}
