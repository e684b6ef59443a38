// Matrix product for any GPU, in OpenCL C 1.2 alone.
//
// A group computes ROWS x COLUMNS of the result from slices of DEPTH in local memory. While one
// slice is multiplied the next is on its way into registers, and two buffers need only one barrier
// for each slice. A thread owns blocks of 4 x 4 that lie half a tile apart, so that neighbouring
// threads read neighbouring vectors of local memory and no two meet in a bank.

#define ACROSS (COLUMNS / 4 / BLOCK_COLUMNS)
#define DOWN (ROWS / 4 / BLOCK_ROWS)
#define FETCHES(extent) ((extent * DEPTH / 4 + THREADS - 1) / THREADS)

// Runs `action` on each of this thread's vectors in a slice, which starts at (outer, k) in it.
#define FOR_EACH_VECTOR(extent, k_major, action)                                                   \
  UNROLL for (int f = 0; f < FETCHES(extent); f++) {                                               \
    const uint vector = f * THREADS + thread;                                                      \
    const int outer = k_major ? vector / (DEPTH / 4) : vector % (extent / 4) * 4;                  \
    const int k = k_major ? vector % (DEPTH / 4) * 4 : vector / (extent / 4);                      \
    if (extent * DEPTH / 4 % THREADS == 0 || vector < extent * DEPTH / 4) action;                  \
  }

// A slice always has k as its slow axis. The pitch's spare vector spreads a transposing store's
// four rows over different banks.
#define PITCH(extent, k_major) (extent / 4 + k_major)
#define A_PITCH PITCH(ROWS, A_K_MAJOR)
#define B_PITCH PITCH(COLUMNS, B_K_MAJOR)

INLINE void put(__local vector_t *slice, int pitch, bool k_major, int outer, int k, vector_t x) {
  if (k_major) {
    __local number_t *first = (__local number_t *)(slice + k * pitch) + outer;
    first[0] = x.s0, first[4 * pitch] = x.s1, first[8 * pitch] = x.s2, first[12 * pitch] = x.s3;
  } else {
    slice[k * pitch + outer / 4] = x;
  }
}

#define LOCAL_MEMORY(ARRAY) ARRAY(vector_t, a_slices, [2][DEPTH * A_PITCH]) ARRAY(vector_t, b_slices, [2][DEPTH * B_PITCH])
INLINE void run_group(PARAMETERS, size_t group_id, size_t groups,
                      __local vector_t (*a_slices)[DEPTH * A_PITCH], __local vector_t (*b_slices)[DEPTH * B_PITCH]) {
  FIND_TILE(group_id);
  const uint thread = get_local_id(0);
  // 32 neighbouring threads form 4 rows of 8: the fewest distinct vectors for them to read.
  const bool in_patches = ACROSS % 8 == 0 && DOWN % 4 == 0;
  const int across = in_patches ? thread % 8 + thread / 32 * 8 % ACROSS : thread % ACROSS;
  const int down = in_patches ? thread / 8 % 4 + thread / (4 * ACROSS) * 4 : thread / ACROSS;

  vector_t totals[BLOCK_ROWS * 4][BLOCK_COLUMNS], a_next[FETCHES(ROWS)], b_next[FETCHES(COLUMNS)];
  UNROLL for (int i = 0; i < BLOCK_ROWS * 4; i++)
    UNROLL for (int j = 0; j < BLOCK_COLUMNS; j++) totals[i][j] = 0;

#define FETCH(first)                                                                               \
  FOR_EACH_VECTOR(ROWS, A_K_MAJOR, a_next[f] = load_a(batch, m0 + outer, first + k))               \
  FOR_EACH_VECTOR(COLUMNS, B_K_MAJOR, b_next[f] = load_b(batch, n0 + outer, first + k))

  if (steps > 0) { FETCH(k0) }
#if SAVES_REGISTERS
  _Pragma("unroll 1")  // A short sum, written out, would load all its slices first.
#endif
  for (int slice = 0; slice < steps; slice++) {
    __local vector_t *a_slice = a_slices[slice & 1], *b_slice = b_slices[slice & 1];
    FOR_EACH_VECTOR(ROWS, A_K_MAJOR, put(a_slice, A_PITCH, A_K_MAJOR, outer, k, a_next[f]))
    FOR_EACH_VECTOR(COLUMNS, B_K_MAJOR, put(b_slice, B_PITCH, B_K_MAJOR, outer, k, b_next[f]))
    barrier(CLK_LOCAL_MEM_FENCE);
    if (slice + 1 < steps) { FETCH(k0 + (index_t)(slice + 1) * DEPTH) }

    UNROLL for (int k = 0; k < DEPTH; k++) {
      vector_t b[BLOCK_COLUMNS];
      UNROLL for (int j = 0; j < BLOCK_COLUMNS; j++) b[j] = b_slice[k * B_PITCH + j * ACROSS + across];
      UNROLL for (int i = 0; i < BLOCK_ROWS; i++) {
        const vector_t a = a_slice[k * A_PITCH + i * DOWN + down];
        UNROLL for (int j = 0; j < BLOCK_COLUMNS; j++) {
          totals[4 * i + 0][j] += a.s0 * b[j];
          totals[4 * i + 1][j] += a.s1 * b[j];
          totals[4 * i + 2][j] += a.s2 * b[j];
          totals[4 * i + 3][j] += a.s3 * b[j];
        }
      }
    }
  }

#define STORE_AT(i, j) store(split, batch, m0 + (i / 4 * DOWN + down) * 4 + i % 4, n0 + (j * ACROSS + across) * 4, &totals[i][j]);
#if SAVES_REGISTERS
#define STORE(n) STORE_AT((n / BLOCK_COLUMNS), (n % BLOCK_COLUMNS))
  EACH_TOTAL(STORE)
#else
  UNROLL for (int i = 0; i < BLOCK_ROWS * 4; i++)
    UNROLL for (int j = 0; j < BLOCK_COLUMNS; j++) STORE_AT(i, j)
#endif
}
