// A few rows times weights, for CPU drivers. A group is one thread. It keeps its rows on the stack,
// and streams through panels of weights, which it decodes in registers and never copies.

// The spare line keeps the rows out of each other's cache sets.
#define PITCH (DEPTH + 16)
#define ROLLED _Pragma("unroll 1")
#define FOR_EACH_SUM                                                                               \
  UNROLL for (int i = 0; i < STRIP; i++)                                                           \
    UNROLL for (int j = 0; j < VECTORS; j++) UNROLL for (int p = 0; p < PRODUCTS; p++)

// One step of one panel, for a strip of rows. Its terms are summed first, and scaled once.
INLINE void add_step(PARAMETERS, const float *a, index_t batch, index_t n, index_t step,
                     vector_t (*totals)[VECTORS][PRODUCTS]) {
  // Terms take turns among CHAINS sums, so that none waits for the one before.
  vector_t sums[CHAINS][STRIP][VECTORS][PRODUCTS], b[PRODUCTS];
  UNROLL for (int chain = 0; chain < CHAINS; chain++) FOR_EACH_SUM sums[chain][i][j][p] = 0;
  PREFETCH_STEP(batch, n, step, 0);
  UNROLL_RUNS for (int run = 0; run < RUNS; run++, a += RUN) {
    PREFETCH_RUN(batch, n, step, run);
    UNROLL_TERMS for (int term = 0; term < RUN; term++)
      UNROLL for (int j = 0; j < VECTORS; j++) {
        load_factors(batch, n + j * WIDTH, step, run, term, b);
        UNROLL for (int i = 0; i < STRIP; i++)
          UNROLL for (int p = 0; p < PRODUCTS; p++) sums[term % CHAINS][i][j][p] += a[i * PITCH + term] * b[p];
      }
  }
  FOR_EACH_SUM {
    UNROLL for (int chain = 1; chain < CHAINS; chain++) sums[0][i][j][p] += sums[chain][i][j][p];
    load_scales(batch, n + j * WIDTH, step, b);
    totals[i][j][p] += sums[0][i][j][p] * b[p];
  }
}

INLINE void run_group(PARAMETERS, size_t group_id, size_t groups) {
  FIND_TILE(group_id);
  const int rows = min((index_t)ROWS, M - m0);
  float a[ROWS * PITCH] ALIGNED(128), row_sums[ROWS][ROW_SUMS + !ROW_SUMS] = {{0}};
#if ROW_SUMS
  ROLLED for (int row = 0; row < rows; row++)
    UNROLL for (int s = 0; s < ROW_SUMS; s++) {
      vector_t sum = 0, terms[ROW_SUMS];
      ROLLED for (index_t k = 0; k < K; k += WIDTH) {
        load_terms(batch, m0 + row, k, row_sums[row], terms);
        sum += terms[s];
      }
      UNROLL for (int lane = 0; lane < WIDTH; lane++) row_sums[row][s] += ((float *)&sum)[lane];
    }
#endif

  for (index_t n = n0; n < min(n0 + COLUMNS, (index_t)N); n += VECTORS * WIDTH) {
    vector_t totals[ROWS][VECTORS][PRODUCTS];
    for (int top = 0; top < ROWS; top += STRIP) FOR_EACH_SUM totals[top + i][j][p] = 0;
    const bool is_whole = WHOLE_COLUMNS >= N || n < WHOLE_COLUMNS;

    for (int slice = 0; is_whole && slice < STEPS; slice++) {
      const index_t first = (index_t)slice * DEPTH;
      const int depth = min((index_t)DEPTH, K - first);
      if (STEPS > 1 || n == n0)
        ROLLED for (int row = 0; row < ROWS; row++)
          ROLLED for (int k = 0; k < depth; k += WIDTH)
            load_a(batch, m0 + row, first + k, row_sums[row], (vector_t *)(a + row * PITCH + k));
      for (int top = 0; top < rows; top += STRIP)
        ROLLED for (int step = 0; step < depth / STEP; step++)
          add_step(ARGUMENTS, a + top * PITCH + step * STEP, batch, n, first / STEP + step, totals + top);
    }

    // What is left at the edges goes term by term.
    ROLLED for (index_t k = is_whole ? WHOLE_STEPS * STEP : 0; k < K; k++)
      ROLLED for (int j = 0; j < VECTORS; j++) {
        vector_t b[PRODUCTS];
        load_edge(batch, n + j * WIDTH, k, b);
        ROLLED for (int row = 0; row < rows; row++) {
          float one;
          load_one(batch, m0 + row, k, row_sums[row], &one);
          UNROLL for (int p = 0; p < PRODUCTS; p++) totals[row][j][p] += one * b[p];
        }
      }

    ROLLED for (int row = 0; row < rows; row++)
      ROLLED for (int j = 0; j < VECTORS; j++) store(0, batch, m0 + row, n + j * WIDTH, totals[row][j]);
  }
}
