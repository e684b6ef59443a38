// Links each row's updates into a list, first to last, for scatter.cl. One thread does that sooner
// than the keys could be sorted.

INLINE void run_group(PARAMETERS, size_t group_id, size_t groups) {
  for (index_t row = 0; row < ROWS; row++) FIRSTS[row] = -1;
  for (index_t entry = ENTRIES - 1; entry >= 0; entry--) {
    const long key = load_key(entry);
    if (key >= 0 && key < ROWS) NEXTS[entry] = FIRSTS[key], FIRSTS[key] = entry;
  }
}
