// A few rows times weights, for CPU drivers. A group is one thread. It keeps its rows on the stack,
// and streams through panels of weights, which it decodes in registers and never copies.
//
// The file before this one has the arithmetic: `fetch_rows` and `add_step`.

INLINE void run_group(PARAMETERS, size_t group_id, size_t groups) {
  FIND_TILE(group_id);
  const int rows = min((index_t)ROWS, M - m0);
  rows_t a ALIGNED(128);

  for (index_t n = n0; n < min(n0 + COLUMNS, (index_t)N); n += VECTORS * WIDTH) {
    vector_t totals[ROWS][VECTORS][PRODUCTS];
    for (int top = 0; top < ROWS; top += STRIP) FOR_EACH_SUM totals[top + i][j][p] = 0;
    const bool is_whole = WHOLE_COLUMNS >= N || n < WHOLE_COLUMNS;

    for (int slice = 0; slice < STEPS; slice++) {
      const index_t first = (index_t)slice * DEPTH;
      const int depth = min((index_t)DEPTH, K - first);
      if (STEPS > 1 || n == n0) fetch_rows(ARGUMENTS, &a, batch, m0, first, depth);
      for (int top = 0; is_whole && top < rows; top += STRIP)
        _Pragma("unroll 1") for (int step = 0; step < depth / STEP; step++) {
          PREFETCH_STEP(batch, n, first / STEP + step, 0);
          add_step(ARGUMENTS, &a, top, step * STEP, batch, n, first / STEP + step, totals + top);
        }
    }

    // What is left at the edges goes term by term.
    for (index_t k = is_whole ? WHOLE_STEPS * STEP : 0; k < K; k++)
      _Pragma("unroll 1") for (int j = 0; j < VECTORS; j++) {
        vector_t b[PRODUCTS];
        load_edge(batch, n + j * WIDTH, k, b);
        _Pragma("unroll 1") for (int row = 0; row < rows; row++)
          UNROLL for (int p = 0; p < PRODUCTS; p++) totals[row][j][p] += load_one(batch, m0 + row, k) * b[p];
      }

    _Pragma("unroll 1") for (int row = 0; row < rows; row++)
      _Pragma("unroll 1") for (int j = 0; j < VECTORS; j++) store(0, batch, m0 + row, n + j * WIDTH, totals[row][j]);
  }
}
