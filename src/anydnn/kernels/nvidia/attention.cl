// Attention on NVIDIA's tensor cores, from sm_80. Each warp owns 16 rows.
//
// The scores stay in registers: the fragments that one product gives are those that the next takes.
// A thread has two rows, 8 apart, and of each two runs of 8 columns. While a step's columns are
// multiplied, the next step's are on their way into the other half of local memory.

// The spare chunk keeps ldmatrix free of bank conflicts.
#define PITCH(length) (2 * (length) + 16)
#define LEFT(p) ((p) * ROWS * PITCH(DEPTH))
#define STAGE(n) (LEFT(PRODUCTS) + (n) * (VALUES + STEP * PITCH(FEATURES)))
#define RIGHT(p) ((p) * STEP * PITCH(DEPTH))
#define VALUES RIGHT(PRODUCTS)

#define FOR_EACH_CHUNK(start, lines, length, action)                                               \
  UNROLL for (uint chunk = get_local_id(0), n = 0; n < (lines) * (length) / 8; n += THREADS, chunk += THREADS) { \
    const uint line = chunk / ((length) / 8), at = chunk % ((length) / 8) * 8;                     \
    const uint to = (start) + line * PITCH(length) + 2 * at;                                       \
    if ((lines) * (length) / 8 % THREADS == 0 || line < (lines)) action;                           \
  }

INLINE void fetch_step(PARAMETERS, uint stage, index_t batch, index_t first) {
  UNROLL for (int p = 0; p < PRODUCTS; p++)
    FOR_EACH_CHUNK(stage + RIGHT(p), STEP, DEPTH, fetch_right(p, to, batch, first + COLUMN_OF_LINE(line), at))
  FOR_EACH_CHUNK(stage + VALUES, STEP, FEATURES, fetch_values(to, batch, first + COLUMN_OF_LINE(line), at))
  COMMIT_COPIES;
}

// Four neighbouring threads share a row.
INLINE float across_row(bool is_sum, float x) {
  UNROLL for (int distance = 1; distance <= 2; distance *= 2) {
    const float other = as_float(from_lane(as_int(x), distance));
    x = is_sum ? x + other : fmax(x, other);
  }
  return x;
}

INLINE float across_vectors(bool is_sum, float8 a, float8 b) {
  const float8 eight = is_sum ? a + b : fmax(a, b);
  const float4 four = is_sum ? eight.lo + eight.hi : fmax(eight.lo, eight.hi);
  const float2 two = is_sum ? four.lo + four.hi : fmax(four.lo, four.hi);
  return is_sum ? two.lo + two.hi : fmax(two.lo, two.hi);
}

// Its error vanishes when the weights round to 16 bits.
#define EXP(x) rough_exp2((x) * M_LOG2E_F)
INLINE float8 exp_of_run(float8 x) {
  return (float8)(EXP(x.s0), EXP(x.s1), EXP(x.s2), EXP(x.s3), EXP(x.s4), EXP(x.s5), EXP(x.s6), EXP(x.s7));
}

// The columns from `first`, as so many runs of 32. A whole step has no edge to test for.
INLINE void take_step(PARAMETERS, uint base, index_t batch, index_t row, index_t first, bool is_whole, int runs,
                      float *totals, float *highest, float *sums) {
  const uint lane = get_local_id(0) % 32, warp = get_local_id(0) / 32;
  const uint turn = (uint)first / STEP % 2, stage = base + STAGE(turn);
  AWAIT_COPIES(0);
  barrier(CLK_LOCAL_MEM_FENCE);
  if (first + STEP < COLUMNS) fetch_step(ARGUMENTS, base + STAGE(1 - turn), batch, first + STEP);

  float products[PRODUCTS][STEP / 2];
  UNROLL for (int p = 0; p < PRODUCTS; p++) {
    UNROLL for (int i = 0; i < STEP / 2; i++) products[p][i] = 0;
    UNROLL for (uint k = 0; k < DEPTH; k += 16) {
      const uint4 a = load_blocks(base + LEFT(p) + (warp * 16 + lane % 16) * PITCH(DEPTH) + 2 * k + lane / 16 * 16, false);
      UNROLL for (uint n = 0; n < STEP; n += 16)
        if (n < runs * 32) {
          const uint line = n + lane / 16 * 8 + lane % 8;
          const uint4 b = load_blocks(stage + RIGHT(p) + line * PITCH(DEPTH) + 2 * k + lane / 8 % 2 * 16, false);
          multiply_fragment(products[p] + n / 2, a, b.lo);
          multiply_fragment(products[p] + n / 2 + 4, a, b.hi);
        }
    }
  }

  uint4 weights[2][2];
  UNROLL for (int lower = 0; lower < 2; lower++) {
    float8 scores[2][2], given[PRODUCTS];
    UNROLL for (int run = 0; run < 2; run++) {
      UNROLL for (int p = 0; p < PRODUCTS; p++) given[p] = NEIGHBOURS(float8, products[p] + run * 16 + lower * 2);
      const index_t column = first + run * 32 + lane % 4 * 8;
      if (run >= runs) scores[run][0] = -INFINITY, scores[run][1] = 0;
      else if (is_whole) score_inside(batch, row + lower * 8, column, given, scores[run]);
      else score(batch, row + lower * 8, column, given, scores[run]);
    }
#if SOFTMAX
    const float next = fmax(highest[lower], across_row(false, across_vectors(false, scores[0][0], scores[1][0])));
    const float decay = WEIGHT(EXP(highest[lower] - ORIGIN(next)));
    UNROLL for (int run = 0; run < 2; run++) scores[run][0] = run < runs ? exp_of_run(scores[run][0] - ORIGIN(next)) : 0;
    highest[lower] = next, sums[lower] = sums[lower] * decay + across_vectors(true, scores[0][0], scores[1][0]);
    UNROLL for (int i = 0; i < FEATURES / 2; i += 4) totals[i + lower * 2] *= decay, totals[i + lower * 2 + 1] *= decay;
#endif
    UNROLL for (int run = 0; run < 2; run++)
      weights[lower][run] = as_uint4(NARROW(HAS_FACTOR ? WEIGHT(scores[run][0]) * scores[run][1] : WEIGHT(scores[run][0])));
  }

  UNROLL for (uint k = 0; k < STEP / 16; k++)
    if (k < runs * 2) {
      const uint2 upper = k % 2 ? weights[0][k / 2].hi : weights[0][k / 2].lo;
      const uint2 lower = k % 2 ? weights[1][k / 2].hi : weights[1][k / 2].lo;
      const uint4 a = (uint4)(upper.s0, lower.s0, upper.s1, lower.s1);
      UNROLL for (uint n = 0; n < FEATURES; n += 16) {
        const uint4 b = load_blocks(stage + VALUES + (k * 16 + lane % 16) * PITCH(FEATURES) + 2 * n + lane / 16 * 16, true);
        multiply_fragment(totals + n / 2, a, b.lo);
        multiply_fragment(totals + n / 2 + 4, a, b.hi);
      }
    }
}

#define LOCAL_MEMORY(ARRAY) ARRAY(int, operands, [STAGE(2) / 4] ALIGNED(128))
INLINE void run_group(PARAMETERS, size_t group_id, size_t groups, __local int *operands) {
  const uint base = LOCAL_ADDRESS(operands), lane = get_local_id(0) % 32;
  FIND_ROWS;
  const index_t row = row0 + get_local_id(0) / 32 * 16 + lane / 4;
  UNROLL for (int p = 0; p < PRODUCTS; p++)
    FOR_EACH_CHUNK(base + LEFT(p), ROWS, DEPTH, fetch_left(p, to, batch, row0 + line, at))
  fetch_step(ARGUMENTS, base + STAGE(0), batch, 0);

  float totals[FEATURES / 2], highest[2] = {-INFINITY, -INFINITY}, sums[2] = {0, 0};
  UNROLL for (int i = 0; i < FEATURES / 2; i++) totals[i] = 0;
  _Pragma("unroll 1") for (index_t first = 0; first < WHOLE_COLUMNS; first += STEP)
    take_step(ARGUMENTS, base, batch, row, first, true, 2, totals, highest, sums);
  _Pragma("unroll 1") for (index_t first = WHOLE_COLUMNS; first < COLUMNS; first += STEP)
    take_step(ARGUMENTS, base, batch, row, first, false, LAST_RUNS, totals, highest, sums);

  UNROLL for (int lower = 0; lower < 2; lower++) {
    const float sum = SOFTMAX ? across_row(true, sums[lower]) : 1;
    if (lane % 4 == 0) store_statistics(batch, row + lower * 8, highest[lower], sum);
    UNROLL for (int n = 0; n < FEATURES; n += 32) {
      const float8 run = as_float8(trade_pairs(as_int8(NEIGHBOURS(float8, totals + n / 2 + lower * 2))));
      const float8 result = NORMALISED(run, sum);
      store(batch, row + lower * 8, n + lane % 4 * 8, &result);
    }
  }
}
