// Tells whether a step of attention's columns can be left out with no change to any bit: every
// weight in it would be exactly zero, and there is no NaN or infinity for those zeros to meet.
// The weights are judged by the mask alone. Only if that hides them all is anything else read.
//
// A form gives across_group(is_sum, numbers, count, shared), which sums or takes the greatest.

INLINE float across_lanes(bool is_sum, vector_t x) {
  float lanes[WIDTH];
  VSTORE(x, 0, lanes);
  UNROLL for (int n = WIDTH / 2; n > 0; n /= 2)
    UNROLL for (int i = 0; i < WIDTH / 2; i++)
      if (i < n) lanes[i] = is_sum ? lanes[i] + lanes[i + n] : fmax(lanes[i], lanes[i + n]);
  return lanes[0];
}

#if HAS_MASK
// exp gives zero from -104 down.
#define UNDERFLOW 110

// How much could be added to these scores before one had a weight. A 64th covers their rounding.
INLINE vector_t room_of_run(PARAMETERS, index_t batch, index_t row, index_t column, float highest) {
  vector_t mask;
  bias(batch, row, column, &mask);
  const vector_t room = mask == -INFINITY ? (vector_t)MOST_ROOM : highest - UNDERFLOW - mask - fabs(mask) * 0x1p-6f;
  return room > 0 ? (room < MOST_ROOM ? room : (vector_t)MOST_ROOM) : (vector_t)0;
}

#define FOR_EACH_VECTOR(lines, length)                                                             \
  _Pragma("unroll 1") for (uint n = get_local_id(0), line, at;                                     \
                           line = n / (length / WIDTH), at = n % (length / WIDTH) * WIDTH, line < lines; n += THREADS)

// The whole group calls it, each thread with the least room that it found.
INLINE bool is_skipped(PARAMETERS, index_t batch, index_t row0, index_t first, vector_t room, __local float *shared) {
  float lack = across_lanes(false, -room);
  across_group(false, &lack, 1, shared);
  if (lack == 0) return false;
  // No inner product exceeds half the sum of all the squares.
  vector_t squares = 0, x;
  FOR_EACH_VECTOR(STEP, FEATURES) squares += 0 * load_values(batch, first + line, at);
  if (MASK_IS_ADDED) {
    FOR_EACH_VECTOR(STEP, DEPTH) x = load_right(0, batch, first + line, at), squares += x * x;
    FOR_EACH_VECTOR(ROWS, DEPTH) x = load_left(0, batch, row0 + line, at), squares += x * x;
  }
  float bound = across_lanes(true, squares), reach = 0;
  across_group(true, &bound, 1, shared);
#if MASK_IS_ADDED
  core(batch, &bound, &reach);
#endif
  return bound < INFINITY && fabs(reach) < -lack;
}
#endif
