// A stable sort of each row's positions, by one thread. No branch depends on the keys, since a core
// would guess half of them wrong: a short row counts each key's predecessors, and a long one is
// dealt out by each byte in turn.

#define SHORT_ROW 48

// An unsigned number that sorts as the key does. A NaN counts as the greatest, and -0 as 0.
INLINE bits_t in_order(key_t key) {
  const bits_t sign = (bits_t)1 << (8 * sizeof(bits_t) - 1);
  bits_t bits = AS_BITS(key);
#if IS_REAL
  bits = key != key ? ~(bits_t)0 : key == 0 ? sign : bits & sign ? ~bits : bits | sign;
#elif IS_SIGNED
  bits ^= sign;
#endif
  return DESCENDING ? ~bits : bits;
}

INLINE void run_group(PARAMETERS, size_t group_id, size_t groups) {
  const index_t row = group_id;
  __global bits_t *keys = (__global bits_t *)KEYS + 2 * row * COLUMNS;
  __global index_t *positions = POSITIONS + 2 * row * COLUMNS;
  index_t from = 0, to = COLUMNS;

  bits_t in_any = 0, in_all = ~(bits_t)0;
  for (index_t i = 0; i < COLUMNS; i++) {
    const bits_t key = in_order(load(row, i));
    keys[i] = key, positions[i] = i, in_any |= key, in_all &= key;
  }
  if (COLUMNS <= SHORT_ROW) {
    for (index_t i = 0; i < COLUMNS; i++) {
      index_t before = 0;
      for (index_t j = 0; j < COLUMNS; j++) before += (keys[j] < keys[i]) | ((keys[j] == keys[i]) & (j < i));
      positions[before] = i;
    }
  } else {
    _Pragma("unroll 1")
    for (uint shift = 0; shift < 8 * sizeof(bits_t); shift += 8) {
      if (!(uchar)((in_any ^ in_all) >> shift)) continue;  // All keys have this byte in common.
      index_t places[256];
      for (int byte = 0; byte < 256; byte++) places[byte] = 0;
      for (index_t i = 0; i < COLUMNS; i++) places[(uchar)(keys[from + i] >> shift)]++;
      for (index_t byte = 0, place = to; byte < 256; byte++) {
        const index_t count = places[byte];
        places[byte] = place, place += count;
      }
      for (index_t i = 0; i < COLUMNS; i++) {
        const bits_t key = keys[from + i];
        const index_t place = places[(uchar)(key >> shift)]++;
        keys[place] = key, positions[place] = positions[from + i];
      }
      to = from, from = COLUMNS - from;
    }
  }
  for (index_t i = 0; i < COLUMNS; i++) {
    const long position = positions[from + i];
    store(row, i, &position);
  }
}
