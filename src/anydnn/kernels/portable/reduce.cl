// Reduces each row of a matrix, in one stage or several: a softmax takes its maximum, then its sum,
// then writes its elements. Later passes find the row in the cache.
//
// LANES threads share a row. Vectors run along the columns where those are contiguous, and
// otherwise across ROW_WIDTH neighbouring rows. A long row may be cut into SPLITS parts, whose
// totals a second launch combines. The order of operations is fixed, so results repeat exactly.

#define ROWS_IN_GROUP (THREADS / LANES)
// Sums of this many terms are added up apart, which keeps a long sum's rounding error small.
#define BLOCK 64

// A short row's loop is written out, so that its loads travel together and serve every stage.
#if TRIPS
#define FOR_EACH_BLOCK(block) const index_t block = first;
#define FOR_EACH_VECTOR(vector, from, to)                                                          \
  UNROLL for (index_t trip = 0, vector = lane; trip < TRIPS; trip++, vector += LANES)              \
    if ((trip + 1) * LANES <= COLUMN_VECTORS || vector < COLUMN_VECTORS)
#else
#define FOR_EACH_BLOCK(block) for (index_t block = first; block < last; block += BLOCK * STRIDE)
#define FOR_EACH_VECTOR(vector, from, to) UNROLL_COLUMNS for (index_t vector = from; vector < to; vector += STRIDE)
#endif

INLINE result_t across_vector(int which, term_t x) {
#if COLUMN_WIDTH > 1
  result_t parts[COLUMN_WIDTH];
  STORE_LANES(x, 0, parts);
  UNROLL for (int left = COLUMN_WIDTH / 2; left > 0; left /= 2)
    UNROLL for (int i = 0; i < COLUMN_WIDTH / 2; i++)
      if (i < left) parts[i] = combine_results(which, parts[i], parts[i + left]);
  return FROM_LANE(parts[0]);
#else
  return x;
#endif
}

// Every lane of the row gets the total.
INLINE result_t across_lanes(int which, result_t x, int lane, __local result_t *exchange) {
#if SHUFFLES
  UNROLL for (int distance = LANES / 2; distance > 0; distance /= 2)
    if (distance < SUBGROUP_SIZE) x = combine_results(which, x, AS_RESULT(from_lane(as_int(x), distance)));
  if (LANES > SUBGROUP_SIZE) {
    __local result_t *row = exchange + PLACE_IN_GROUP - lane;
    barrier(CLK_LOCAL_MEM_FENCE);
    row[lane] = x;
    barrier(CLK_LOCAL_MEM_FENCE);
    x = row[0];
    for (int other = SUBGROUP_SIZE; other < LANES; other += SUBGROUP_SIZE) x = combine_results(which, x, row[other]);
  }
#elif LANES > 1
  __local result_t *mine = exchange + get_local_id(0);
  barrier(CLK_LOCAL_MEM_FENCE);
  *mine = x;
  UNROLL for (int left = LANES / 2; left > 0; left /= 2) {
    barrier(CLK_LOCAL_MEM_FENCE);
    if (lane < left) *mine = x = combine_results(which, x, mine[left * LANE_STRIDE]);
  }
  barrier(CLK_LOCAL_MEM_FENCE);
  x = mine[-lane * LANE_STRIDE];
#endif
  return x;
}

INLINE void run_stage(PARAMETERS, int stage, index_t row, int lane, index_t first, index_t last,
                      result_t *results, __local result_t *exchange) {
  const int start = STAGE_START(stage), end = STAGE_START(stage + 1);
  term_t totals[REDUCTIONS], sums[REDUCTIONS], terms[REDUCTIONS];
  UNROLL for (int r = 0; r < REDUCTIONS; r++) totals[r] = identity(r);
  FOR_EACH_BLOCK(block) {
    UNROLL for (int r = 0; r < REDUCTIONS; r++) sums[r] = identity(r);
    const index_t block_end = min(block + BLOCK * STRIDE, last);
    FOR_EACH_VECTOR(vector, block, block_end) {
      load_terms(stage, row, vector * COLUMN_WIDTH, results, terms + start);
      UNROLL for (int r = 0; r < REDUCTIONS; r++)
        if (r >= start && r < end) sums[r] = combine_terms(r, sums[r], terms[r]);
    }
    UNROLL for (int r = 0; r < REDUCTIONS; r++) totals[r] = combine_terms(r, totals[r], sums[r]);
  }
  UNROLL for (int r = 0; r < REDUCTIONS; r++)
    if (r >= start && r < end) results[r] = across_lanes(r, across_vector(r, totals[r]), lane, exchange);
}

#define LOCAL_MEMORY(ARRAY) ARRAY(result_t, exchange, [THREADS])
INLINE void run_group(PARAMETERS, size_t group_id, size_t groups, __local result_t *exchange) {
#if SHUFFLES
  const int thread = PLACE_IN_GROUP;
#else
  const int thread = get_local_id(0);
#endif
  const int lane = thread / LANE_STRIDE % LANES;
  const int row_in_group = LANE_STRIDE == 1 ? thread / LANES : thread % LANE_STRIDE;
  const index_t group = group_id, split = SPLIT ? group / ROW_GROUPS : 0;
  // A row's parts are stretches of it, or take turns so as to sweep through memory together.
  const index_t first = split * (STRIDE > LANES ? LANES : SPLIT_VECTORS) + lane;
  const index_t last = STRIDE > LANES ? COLUMN_VECTORS : min((index_t)COLUMN_VECTORS, (split + 1) * SPLIT_VECTORS);

  for (int repeat = 0; repeat < RUN; repeat++) {
    const index_t row_vector = ((group - split * ROW_GROUPS) * RUN + repeat) * ROWS_IN_GROUP + row_in_group;
    const index_t row = row_vector * ROW_WIDTH;
    result_t results[REDUCTIONS];
#define RUN_STAGE(stage) run_stage(ARGUMENTS, stage, row, lane, first, last, results, exchange);
    EACH_STAGE(RUN_STAGE)

#if WRITES_ELEMENTS
    FOR_EACH_VECTOR(vector, first, last) store_elements(row, vector * COLUMN_WIDTH, results);
#endif
    if (lane == 0) store_row(split, row, results);
  }
}
