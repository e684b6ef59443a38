// Attention for a few rows, for any GPU, in OpenCL C 1.2 alone.
//
// First each thread scores one column for all the rows. Then ACROSS threads share a column's
// values, so that neighbours read neighbouring memory. Their totals meet only at the end.

#define ACROSS (FEATURES / WIDTH)
#define FOR_EACH_ROW UNROLL for (int row = 0; row < ROWS; row++)

#define LOCAL_MEMORY(ARRAY) \
  ARRAY(vector_t, left, [ROWS * DEPTH / WIDTH]) ARRAY(vector_t, parts, [THREADS]) ARRAY(float, shared, [ROWS * THREADS])
INLINE void run_group(PARAMETERS, size_t group_id, size_t groups,
                      __local vector_t *left, __local vector_t *parts, __local float *shared) {
  FIND_SPLIT;
  const int thread = get_local_id(0), feature = thread % ACROSS * WIDTH;
  for (int n = thread; n < ROWS * DEPTH / WIDTH; n += THREADS)
    left[n] = load_left(0, batch, row0 + n / (DEPTH / WIDTH), n % (DEPTH / WIDTH) * WIDTH);
  barrier(CLK_LOCAL_MEM_FENCE);
  vector_t totals[ROWS];
  float highest[ROWS], sums[ROWS];
  FOR_EACH_ROW totals[row] = 0, highest[row] = -INFINITY, sums[row] = 0;

  // An empty split takes a step too, since PoCL 5 miscompiles this loop if it may take none.
  index_t first = begin;
  do {
#if HAS_MASK
    vector_t room = first + STEP <= end ? MOST_ROOM : 0;
#define NARROW_ROOM(row) room = fmin(room, room_of_run(ARGUMENTS, batch, row0 + row, first + thread * WIDTH, highest[row]));
    if (first + STEP <= end && thread < STEP / WIDTH) { EACH_ROW(NARROW_ROOM) }
    if (is_skipped(ARGUMENTS, batch, row0, first, room, shared)) continue;
#endif
    float products[ROWS], scores[ROWS][2], next[ROWS];
    FOR_EACH_ROW products[row] = 0;
    _Pragma("unroll 4") for (int k = 0; k < DEPTH / WIDTH; k++) {
      const vector_t right = load_right(0, batch, first + thread, k * WIDTH);
      FOR_EACH_ROW products[row] += across_lanes(true, left[row * (DEPTH / WIDTH) + k] * right);
    }
#define SCORE(row) score(batch, row0 + row, first + thread, products + row, scores[row]);
    EACH_ROW(SCORE)
    FOR_EACH_ROW {
      if (first >= end) scores[row][0] = -INFINITY, scores[row][1] = 0;
      next[row] = fmax(highest[row], scores[row][0]);
    }
    across_group(false, next, ROWS, shared);

    barrier(CLK_LOCAL_MEM_FENCE);
    FOR_EACH_ROW {
      const float decay = WEIGHT(exp(highest[row] - ORIGIN(next[row]))), power = exp(scores[row][0] - ORIGIN(next[row]));
      highest[row] = next[row], sums[row] = sums[row] * decay + power, totals[row] *= decay;
      shared[row * THREADS + thread] = HAS_FACTOR ? WEIGHT(power) * scores[row][1] : WEIGHT(power);
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    _Pragma("unroll 4") for (int n = 0; n < ACROSS; n++) {
      const int column = n * (THREADS / ACROSS) + thread / ACROSS;
      const vector_t values = first < end ? load_values(batch, first + column, feature) : 0;
      FOR_EACH_ROW totals[row] += shared[row * THREADS + column] * values;
    }
  } while ((first += STEP) < end);

  across_group(true, sums, ROWS, shared);
#define FINISH(row)                                                                                \
  SYNCHRONIZED(parts[thread] = totals[row]);                                                       \
  if (thread < ACROSS) {                                                                           \
    for (int other = thread + ACROSS; other < THREADS; other += ACROSS) totals[row] += parts[other]; \
    finish(ARGUMENTS, batch, row0 + row, split, feature, totals[row], highest[row], sums[row]);    \
  }
  EACH_ROW(FINISH)
}
