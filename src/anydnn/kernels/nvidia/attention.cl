// Attention on NVIDIA's tensor cores. Each warp owns 16 rows.
//
// The scores stay in registers: the fragments that one product gives are those that the next takes.
// A thread has two rows, 8 apart, and of each RUNS runs of 8 columns. While a step's columns are
// multiplied, the next step's are on their way into the other half of local memory.
//
// attention_mma.cl or attention_wgmma.cl multiplies, and says where a line's chunks lie.

#define RUNS (STEP / 32)
// A row beyond the edge, which is never stored, has the last one's mask.
#define CLEAR_ROW(row) min(row, (index_t)(ALL_ROWS - 1))
#define LEFT(p) ((p) * ROWS * PITCH(DEPTH))
#define STAGE(n) (LEFT(PRODUCTS) + (n) * (VALUES + STEP * PITCH(FEATURES)))
#define RIGHT(p) ((p) * STEP * PITCH(DEPTH))
#define VALUES RIGHT(PRODUCTS)

#define FOR_EACH_CHUNK(start, lines, length, action)                                               \
  UNROLL for (uint chunk = get_local_id(0), n = 0; n < (lines) * (length) / 8; n += THREADS, chunk += THREADS) { \
    const uint line = chunk / ((length) / 8), at = chunk % ((length) / 8) * 8;                     \
    const uint to = (start) + PLACE(lines, length, line, at);                                      \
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

INLINE float across_runs(bool is_sum, float8 (*scores)[2]) {
  float8 eight = scores[0][0];
  UNROLL for (int run = 1; run < RUNS; run++) eight = is_sum ? eight + scores[run][0] : fmax(eight, scores[run][0]);
  const float4 four = is_sum ? eight.lo + eight.hi : fmax(eight.lo, eight.hi);
  const float2 two = is_sum ? four.lo + four.hi : fmax(four.lo, four.hi);
  return is_sum ? two.lo + two.hi : fmax(two.lo, two.hi);
}

// The columns from `first`, as so many runs of 32. A clear step has no edge or band to test for.
INLINE void take_step(PARAMETERS, uint base, uint turn, index_t batch, index_t row, index_t first, index_t following,
                      bool is_clear, int runs, float *totals, float *highest, float *sums) {
  const uint lane = get_local_id(0) % 32, stage = base + STAGE(turn);
  AWAIT_COPIES(0);
  publish_stage();
  barrier(CLK_LOCAL_MEM_FENCE);
  float products[PRODUCTS][STEP / 2];
  UNROLL for (int p = 0; p < PRODUCTS; p++) start_products(products[p], base + LEFT(p), stage + RIGHT(p));
  if (following < COLUMNS) fetch_step(ARGUMENTS, base + STAGE(1 - turn), batch, following);
  UNROLL for (int p = 0; p < PRODUCTS; p++) finish_products(products[p], base + LEFT(p), stage + RIGHT(p), runs);

  uint4 narrow[2][RUNS], weights[2 * RUNS];
  UNROLL for (int lower = 0; lower < 2; lower++) {
    float8 scores[RUNS][2], given[PRODUCTS];
    UNROLL for (int run = 0; run < RUNS; run++) {
      UNROLL for (int p = 0; p < PRODUCTS; p++) given[p] = NEIGHBOURS(float8, products[p] + run * 16 + lower * 2);
      const index_t column = first + run * 32 + lane % 4 * 8;
      if (run >= runs) scores[run][0] = -INFINITY, scores[run][1] = 0;
      else if (is_clear) clear_score(batch, CLEAR_ROW(row + lower * 8), column, given, scores[run]);
      else score(batch, CLEAR_ROW(row + lower * 8), column, given, scores[run]);
    }
#if SOFTMAX  // The powers' error vanishes when they round to 16 bits.
    const float next = fmax(highest[lower], across_row(false, across_runs(false, scores)));
    const float decay = WEIGHT(rough_exp2_float((highest[lower] - ORIGIN(next)) * M_LOG2E_F));
    UNROLL for (int run = 0; run < RUNS; run++)
      scores[run][0] = run < runs ? rough_exp2_float8((scores[run][0] - ORIGIN(next)) * M_LOG2E_F) : 0;
    highest[lower] = next, sums[lower] = sums[lower] * decay + across_runs(true, scores);
    UNROLL for (int i = 0; i < FEATURES / 2; i += 4) totals[i + lower * 2] *= decay, totals[i + lower * 2 + 1] *= decay;
#endif
    UNROLL for (int run = 0; run < RUNS; run++)
      narrow[lower][run] = NARROW(HAS_FACTOR ? WEIGHT(scores[run][0]) * scores[run][1] : WEIGHT(scores[run][0]));
  }
  UNROLL for (int run = 0; run < RUNS; run++) {
    const uint4 upper = narrow[0][run], lower = narrow[1][run];
    weights[2 * run] = (uint4)(upper.s0, lower.s0, upper.s1, lower.s1);
    weights[2 * run + 1] = (uint4)(upper.s2, lower.s2, upper.s3, lower.s3);
  }
  add_weighted(totals, weights, stage + VALUES, runs);
}

#if BANDED
// Each row sees a run of columns in every PERIOD. A group takes the steps that any of its rows sees,
// and tests no mask in those that all of them see whole. In case of doubt (skipping.py) it takes all.
#define START 0
#define END 1
#define CLEAR_START 2
#define CLEAR_END 3

INLINE void find_band(PARAMETERS, index_t batch, index_t row0, __local int *shared, index_t *band) {
  const int thread = get_local_id(0);
  if (thread < 4) shared[thread] = thread == START || thread == CLEAR_END ? PERIOD : 0;
  barrier(CLK_LOCAL_MEM_FENCE);
  const index_t row = CLEAR_ROW(row0 + thread / 2);  // There are two threads for each.
  if (thread % 2 == 0) {
    long own[4];
    load_band(batch, row, own);
    atomic_min(shared + START, (int)own[START]), atomic_max(shared + END, (int)own[END]);
    atomic_max(shared + CLEAR_START, (int)own[CLEAR_START]), atomic_min(shared + CLEAR_END, (int)own[CLEAR_END]);
  }
  float8 doubts = 0;
  for (int at = thread % 2 * 8; at < ROW_DOUBTS; at += 16) doubts += load_row_doubts(batch, row, at);
  for (int step = thread; step < STEPS; step += THREADS) doubts.s0 += load_doubt(batch, step);
  if (any(doubts != 0)) atomic_min(shared + START, 0), atomic_max(shared + END, (int)PERIOD);
  barrier(CLK_LOCAL_MEM_FENCE);
  UNROLL for (int i = 0; i < 4; i++) band[i] = shared[i];
}

// The first step from `first` on that meets the band, or COLUMNS. `origin` is where its period starts.
INLINE index_t next_step(PARAMETERS, const index_t *band, index_t first, index_t *origin) {
  if (REPEATS)
    while (first - *origin >= band[END] && *origin < COLUMNS - PERIOD) *origin += PERIOD;
  return first - *origin >= band[END] ? COLUMNS : max(first, (*origin + band[START]) & -STEP);
}

// The rows that see the most start first. Those of the HEADS that share the keys take turns.
INLINE index_t tile_in_turn(uint turn, uint tiles) {
  const uint head = turn % HEADS, tile = head * (tiles / HEADS) + min(head, tiles % HEADS) + turn / HEADS;
  return LAST_FIRST ? tiles - 1 - tile : tile;
}
#endif

#define LOCAL_MEMORY(ARRAY) ARRAY(int, operands, [STAGE(2) / 4 + 4 * BANDED] ALIGNED(ALIGNMENT))
INLINE void run_group(PARAMETERS, size_t group_id, size_t groups, __local int *operands) {
#ifdef RESIDENT
  KEEP_RESIDENT(RESIDENT);
#endif
  const uint base = LOCAL_ADDRESS(operands), lane = get_local_id(0) % 32;
#if BANDED
  const index_t batch = (uint)group_id % (uint)BATCH, row0 = tile_in_turn((uint)group_id / (uint)BATCH, ROW_TILES) * ROWS;
#else
  FIND_ROWS;
#endif
  const index_t row = row0 + get_local_id(0) / 32 * 16 + lane / 4;
  UNROLL for (int p = 0; p < PRODUCTS; p++)
    FOR_EACH_CHUNK(base + LEFT(p), ROWS, DEPTH, fetch_left(p, to, batch, row0 + line, at))

  float totals[FEATURES / 2], highest[2] = {-INFINITY, -INFINITY}, sums[2] = {0, 0};
  UNROLL for (int i = 0; i < FEATURES / 2; i++) totals[i] = 0;
#if BANDED
  index_t band[4], origin = 0;
  find_band(ARGUMENTS, batch, row0, operands + STAGE(2) / 4, band);
  index_t first = next_step(ARGUMENTS, band, 0, &origin);
  if (first < COLUMNS) fetch_step(ARGUMENTS, base + STAGE(0), batch, first);
  _Pragma("unroll 1") for (uint turn = 0; first < COLUMNS; turn = 1 - turn) {
    const bool is_clear = band[CLEAR_START] <= first - origin && first - origin + STEP <= band[CLEAR_END];
    const index_t following = next_step(ARGUMENTS, band, first + STEP, &origin);
    if (is_clear) take_step(ARGUMENTS, base, turn, batch, row, first, following, true, RUNS, totals, highest, sums);
    else take_step(ARGUMENTS, base, turn, batch, row, first, following, false, RUNS, totals, highest, sums);
    first = following;
  }
  COMMIT_COPIES;  // With no step, the rows are still on their way.
  AWAIT_COPIES(0);
#else
  fetch_step(ARGUMENTS, base + STAGE(0), batch, 0);
  _Pragma("unroll 1") for (index_t first = 0; first < WHOLE_COLUMNS; first += STEP)
    take_step(ARGUMENTS, base, (uint)first / STEP % 2, batch, row, first, first + STEP, true, RUNS, totals, highest, sums);
  _Pragma("unroll 1") for (index_t first = WHOLE_COLUMNS; first < COLUMNS; first += STEP)
    take_step(ARGUMENTS, base, (uint)first / STEP % 2, batch, row, first, first + STEP, false, LAST_RUNS, totals, highest, sums);
#endif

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
