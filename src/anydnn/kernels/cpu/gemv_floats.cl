// The arithmetic of gemv.cl in float32. A step's terms are summed first, and scaled once.

typedef struct { float numbers[ROWS][DEPTH]; } rows_t;

INLINE void fetch_rows(PARAMETERS, rows_t *a, index_t batch, index_t m0, index_t first, int depth) {
  for (int row = 0; row < ROWS; row++)
    for (int k = 0; k < depth; k += WIDTH) *(vector_t *)&a->numbers[row][k] = load_a(batch, m0 + row, first + k);
}

INLINE void add_step(PARAMETERS, rows_t *a, int top, int k, index_t batch, index_t n, index_t step,
                     vector_t (*totals)[VECTORS][PRODUCTS]) {
  // Terms take turns among CHAINS sums, so that none waits for the one before.
  vector_t sums[CHAINS][STRIP][VECTORS][PRODUCTS], b[PRODUCTS];
  UNROLL for (int chain = 0; chain < CHAINS; chain++) FOR_EACH_SUM sums[chain][i][j][p] = 0;
  UNROLL_RUNS for (int run = 0; run < RUNS; run++) {
    PREFETCH_RUN(batch, n, step, run);
    UNROLL for (int term = 0; term < RUN; term++)
      UNROLL for (int j = 0; j < VECTORS; j++) {
        load_factors(batch, n + j * WIDTH, step, run, term, b);
        UNROLL for (int i = 0; i < STRIP; i++)
          UNROLL for (int p = 0; p < PRODUCTS; p++)
            sums[term % CHAINS][i][j][p] += (a->numbers[top + i] + k + run * RUN)[term] * b[p];
      }
  }
  FOR_EACH_SUM {
    UNROLL for (int chain = 1; chain < CHAINS; chain++) sums[0][i][j][p] += sums[chain][i][j][p];
    load_scales(batch, n + j * WIDTH, step, b);
    totals[i][j][p] += sums[0][i][j][p] * b[p];
  }
}
