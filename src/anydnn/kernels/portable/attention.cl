// Attention for any GPU, in OpenCL C 1.2 alone.
//
// SIDE x SIDE threads own 4 x 4 scores each. Operands pass through local memory in slices of SIDE,
// one vector for each thread, so that any depth fits in 32 KB.

#define SIDE (ROWS / 4)
#define PITCH (SIDE + 1)
#define BLOCKS (FEATURES / STEP)

INLINE void put_transposed(__local float4 *slice, int line, int depth, float4 x) {
  __local float *first = (__local float *)(slice + depth * PITCH) + line;
  first[0] = x.s0, first[4 * PITCH] = x.s1, first[8 * PITCH] = x.s2, first[12 * PITCH] = x.s3;
}

// Combines one number for each of a thread's four rows with those of the threads beside it.
INLINE void across_rows(bool is_sum, float *own, __local float4 *row_of_threads, int across) {
  SYNCHRONIZED(row_of_threads[across] = vload4(0, own));
  float4 all = row_of_threads[0];
  UNROLL for (int j = 1; j < SIDE; j++) all = is_sum ? all + row_of_threads[j] : fmax(all, row_of_threads[j]);
  vstore4(all, 0, own);
}

#define LOCAL_MEMORY(ARRAY) \
  ARRAY(float4, left, [SIDE * PITCH]) ARRAY(float4, right, [SIDE * PITCH]) ARRAY(float4, weights, [ROWS * PITCH])
INLINE void run_group(PARAMETERS, size_t group_id, size_t groups,
                      __local float4 *left, __local float4 *right, __local float4 *weights) {
  FIND_ROWS;
  const int thread = get_local_id(0), across = thread % SIDE, down = thread / SIDE;
  const int line = thread / (SIDE / 4), depth = thread % (SIDE / 4) * 4;
  float4 totals[4][BLOCKS];
  float highest[4], sums[4];
  UNROLL for (int i = 0; i < 4; i++) {
    highest[i] = -INFINITY, sums[i] = 0;
    UNROLL for (int block = 0; block < BLOCKS; block++) totals[i][block] = 0;
  }

  const index_t length = own_length(batch);
  // A step with no column adds nothing, and PoCL 5 miscompiles this loop if it may take none.
  index_t first = 0;
  do {
#if HAS_MASK
    float4 room = first + STEP <= length ? MOST_ROOM : 0;
    if (first + STEP <= length)
      UNROLL for (int i = 0; i < 4; i++)
        room = fmin(room, room_of_run(ARGUMENTS, batch, row0 + 4 * down + i, first + 4 * across, highest[i]));
    if (is_skipped(ARGUMENTS, batch, row0, first, room, (__local float *)left)) continue;
#endif
    float4 products[4][PRODUCTS], scores[4][2];
    UNROLL for (int p = 0; p < PRODUCTS; p++) {
      UNROLL for (int i = 0; i < 4; i++) products[i][p] = 0;
      for (int slice = 0; slice < DEPTH; slice += SIDE) {
        const float4 a = load_left(p, batch, row0 + line, slice + depth);
        const float4 b = load_right(p, batch, first + line, slice + depth);
        SYNCHRONIZED((put_transposed(left, line, depth, a), put_transposed(right, line, depth, b)));
        UNROLL for (int k = 0; k < SIDE; k++) {
          const float4 x = left[k * PITCH + down], y = right[k * PITCH + across];
          products[0][p] += x.s0 * y, products[1][p] += x.s1 * y;
          products[2][p] += x.s2 * y, products[3][p] += x.s3 * y;
        }
      }
    }
    UNROLL for (int i = 0; i < 4; i++) score(batch, row0 + 4 * down + i, first + 4 * across, products[i], scores[i]);

#if SOFTMAX
    float next[4];
    UNROLL for (int i = 0; i < 4; i++) {
      const float2 pair = fmax(scores[i][0].lo, scores[i][0].hi);
      next[i] = fmax(highest[i], fmax(pair.lo, pair.hi));
    }
    across_rows(false, next, left + down * PITCH, across);
    UNROLL for (int i = 0; i < 4; i++) {
      const float decay = WEIGHT(exp(highest[i] - ORIGIN(next[i])));
      const float4 powers = exp(scores[i][0] - ORIGIN(next[i]));
      highest[i] = next[i], sums[i] = sums[i] * decay + (powers.s0 + powers.s1 + powers.s2 + powers.s3);
      UNROLL for (int block = 0; block < BLOCKS; block++) totals[i][block] *= decay;
      scores[i][0] = HAS_FACTOR ? WEIGHT(powers) * scores[i][1] : WEIGHT(powers);
    }
#endif

    UNROLL for (int i = 0; i < 4; i++) weights[(4 * down + i) * PITCH + across] = scores[i][0];
    UNROLL for (int block = 0; block < BLOCKS; block++)
      for (int slice = 0; slice < STEP; slice += SIDE) {
        const float4 values = load_values(batch, first + slice + down, block * STEP + 4 * across);
        SYNCHRONIZED(right[down * PITCH + across] = values);
        UNROLL for (int k = 0; k < SIDE; k += 4) {
          __local const float4 *y = right + k * PITCH + across;
          UNROLL for (int i = 0; i < 4; i++) {
            const float4 x = weights[(4 * down + i) * PITCH + (slice + k) / 4];
            totals[i][block] += x.s0 * y[0], totals[i][block] += x.s1 * y[PITCH];
            totals[i][block] += x.s2 * y[2 * PITCH], totals[i][block] += x.s3 * y[3 * PITCH];
          }
        }
      }
  } while ((first += STEP) < length);

#if SOFTMAX
  across_rows(true, sums, left + down * PITCH, across);
#endif
  UNROLL for (int i = 0; i < 4; i++) {
    if (across == 0) store_statistics(batch, row0 + 4 * down + i, highest[i], sums[i]);
    UNROLL for (int block = 0; block < BLOCKS; block++) {
      const float4 result = NORMALISED(totals[i][block], sums[i]);
      store(batch, row0 + 4 * down + i, block * STEP + 4 * across, &result);
    }
  }
}
