// Attention for any GPU, in OpenCL C 1.2 alone.
//
// Threads stand SIDE abreast, and own OWN_ROWS x 4 scores each. Operands pass through local memory in
// slices of SIDE, so that any depth fits in 32 KB. With registers to spare, a slice is already on its
// way while the one before is multiplied.

#define SIDE (STEP / 4)
#define PITCH (SIDE + 1)
#define BLOCKS (FEATURES / STEP)
#define FETCHES (SIDE * SIDE / THREADS)
#if OWN_ROWS == 2
#define RUN 2
#else
#define RUN 4
#endif
#define RUNS (OWN_ROWS / RUN)
#define rows_t JOIN(float, RUN)

#if SAVES_REGISTERS
#define UNROLL_SLICE _Pragma("unroll 4")
#define UNROLL_FOURS _Pragma("unroll 1")
#else
#define UNROLL_SLICE UNROLL
#define UNROLL_FOURS UNROLL
#endif

INLINE void put_transposed(__local float4 *slice, int line, int depth, float4 x) {
  __local float *first = (__local float *)(slice + depth * PITCH) + line;
  first[0] = x.s0, first[4 * PITCH] = x.s1, first[8 * PITCH] = x.s2, first[12 * PITCH] = x.s3;
}

#define FIND_THREAD const int thread = get_local_id(0), across = thread % SIDE, down = thread / SIDE

// Combines one number for each of a thread's rows with those of the threads beside it.
INLINE void across_rows(bool is_sum, float *own, __local float4 *shared) {
  FIND_THREAD;
  __local rows_t *beside = (__local rows_t *)(shared + down * RUNS * PITCH);
  barrier(CLK_LOCAL_MEM_FENCE);
  UNROLL for (int r = 0; r < RUNS; r++) beside[r * PITCH + across] = JOIN(vload, RUN)(r, own);
  barrier(CLK_LOCAL_MEM_FENCE);
  UNROLL for (int r = 0; r < RUNS; r++) {
    rows_t all = beside[r * PITCH];
    UNROLL_SLICE for (int j = 1; j < SIDE; j++) all = is_sum ? all + beside[r * PITCH + j] : fmax(all, beside[r * PITCH + j]);
    JOIN(vstore, RUN)(all, r, own);
  }
}

#define EACH_FETCH UNROLL for (int f = 0; f < FETCHES; f++)
// Brings a slice into local memory, by way of registers.
#define BRING(slice, length, FETCH, PUT)                                                           \
  if (SAVES_REGISTERS || slice == 0) EACH_FETCH FETCH(slice);                                      \
  barrier(CLK_LOCAL_MEM_FENCE);                                                                    \
  EACH_FETCH PUT;                                                                                  \
  barrier(CLK_LOCAL_MEM_FENCE);                                                                    \
  if (!SAVES_REGISTERS && slice + SIDE < length) EACH_FETCH FETCH(slice + SIDE)

INLINE void multiply(PARAMETERS, int p, index_t batch, index_t row0, index_t first, float4 (*products)[PRODUCTS],
                     __local float4 *left, __local float4 *right) {
  FIND_THREAD, depth = thread % (SIDE / 4) * 4;
  float4 a[FETCHES], b[FETCHES];
#define LINE ((f * THREADS + thread) / (SIDE / 4))
#define FETCH_FACTORS(slice)                                                                       \
  a[f] = ROWS == STEP || LINE < ROWS ? load_left(p, batch, row0 + LINE, slice + depth) : 0,        \
  b[f] = load_right(p, batch, first + LINE, slice + depth)
  UNROLL for (int i = 0; i < OWN_ROWS; i++) products[i][p] = 0;
  _Pragma("unroll 1") for (int slice = 0; slice < DEPTH; slice += SIDE) {
    BRING(slice, DEPTH, FETCH_FACTORS, (put_transposed(left, LINE, depth, a[f]), put_transposed(right, LINE, depth, b[f])));
    UNROLL_SLICE for (int k = 0; k < SIDE; k++) {
      const float4 y = right[k * PITCH + across];
      UNROLL for (int r = 0; r < RUNS; r++) {
        const rows_t x = ((__local const rows_t *)(left + k * PITCH))[down * RUNS + r];
        products[4 * r][p] += x.s0 * y, products[4 * r + 1][p] += x.s1 * y;
#if RUN == 4
        products[4 * r + 2][p] += x.s2 * y, products[4 * r + 3][p] += x.s3 * y;
#endif
      }
    }
  }
}

// Adds a step's weighted values to one block of the totals.
INLINE void weigh(PARAMETERS, int block, index_t batch, index_t first, float4 (*totals)[BLOCKS],
                  __local float4 *right, __local const float4 *weights) {
  FIND_THREAD;
  float4 values[FETCHES];
#define VALUES_LINE (f * THREADS / SIDE + down)
#define FETCH_VALUES(slice) values[f] = load_values(batch, first + slice + VALUES_LINE, block * STEP + 4 * across)
  _Pragma("unroll 1") for (int slice = 0; slice < STEP; slice += SIDE) {
    BRING(slice, STEP, FETCH_VALUES, right[VALUES_LINE * PITCH + across] = values[f]);
    UNROLL_FOURS for (int k = 0; k < SIDE; k += 4) {
      __local const float4 *y = right + k * PITCH + across;
      UNROLL for (int i = 0; i < OWN_ROWS; i++) {
        const float4 x = weights[(OWN_ROWS * down + i) * PITCH + (slice + k) / 4];
        totals[i][block] += x.s0 * y[0], totals[i][block] += x.s1 * y[PITCH];
        totals[i][block] += x.s2 * y[2 * PITCH], totals[i][block] += x.s3 * y[3 * PITCH];
      }
    }
  }
}

#define LOCAL_MEMORY(ARRAY) \
  ARRAY(float4, left, [SIDE * PITCH]) ARRAY(float4, right, [SIDE * PITCH]) ARRAY(float4, weights, [ROWS * PITCH])
INLINE void run_group(PARAMETERS, size_t group_id, size_t groups,
                      __local float4 *left, __local float4 *right, __local float4 *weights) {
  FIND_ROWS;
  FIND_THREAD;
  float4 totals[OWN_ROWS][BLOCKS];
  float highest[OWN_ROWS], sums[OWN_ROWS];
  UNROLL for (int i = 0; i < OWN_ROWS; i++) {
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
      UNROLL for (int i = 0; i < OWN_ROWS; i++)
        room = fmin(room, room_of_run(ARGUMENTS, batch, row0 + OWN_ROWS * down + i, first + 4 * across, highest[i]));
    if (is_skipped(ARGUMENTS, batch, row0, first, room, (__local float *)left)) continue;
#endif
    float4 products[OWN_ROWS][PRODUCTS], scores[OWN_ROWS][2];
#define MULTIPLY(p) multiply(ARGUMENTS, p, batch, row0, first, products, left, right);
    EACH_PRODUCT(MULTIPLY)
    UNROLL for (int i = 0; i < OWN_ROWS; i++) score(batch, row0 + OWN_ROWS * down + i, first + 4 * across, products[i], scores[i]);

#if SOFTMAX
    float next[OWN_ROWS];
    UNROLL for (int i = 0; i < OWN_ROWS; i++) {
      const float2 pair = fmax(scores[i][0].lo, scores[i][0].hi);
      next[i] = fmax(highest[i], fmax(pair.lo, pair.hi));
    }
    across_rows(false, next, left);
    UNROLL for (int i = 0; i < OWN_ROWS; i++) {
      const float decay = WEIGHT(exp(highest[i] - ORIGIN(next[i])));
      const float4 powers = exp(scores[i][0] - ORIGIN(next[i]));
      highest[i] = next[i], sums[i] = sums[i] * decay + (powers.s0 + powers.s1 + powers.s2 + powers.s3);
      UNROLL for (int block = 0; block < BLOCKS; block++) totals[i][block] *= decay;
      scores[i][0] = HAS_FACTOR ? WEIGHT(powers) * scores[i][1] : WEIGHT(powers);
    }
#endif

    UNROLL for (int i = 0; i < OWN_ROWS; i++) weights[(OWN_ROWS * down + i) * PITCH + across] = scores[i][0];
#define WEIGH(block) weigh(ARGUMENTS, block, batch, first, totals, right, weights);
    EACH_BLOCK(WEIGH)
  } while ((first += STEP) < length);

#if SOFTMAX
  across_rows(true, sums, left);
#endif
  UNROLL for (int i = 0; i < OWN_ROWS; i++) {
    if (across == 0) store_statistics(batch, row0 + OWN_ROWS * down + i, highest[i], sums[i]);
    UNROLL for (int block = 0; block < BLOCKS; block++) {
      const float4 result = NORMALISED(totals[i][block], sums[i]);
      store(batch, row0 + OWN_ROWS * down + i, block * STEP + 4 * across, &result);
    }
  }
}
