// Matrix product on any instruction by which a subgroup multiplies fragments in its registers.
//
// A group computes ROWS x COLUMNS of the result. Slices of 64 bytes of k pass through local memory,
// where they lie as the lanes want them. While one is multiplied the next is on its way into
// registers. The instruction's own file defines `multiply`, on words of a and b.

#ifndef THREAD_NUMBER
#define THREAD_NUMBER get_local_id(0)
#endif
#define DOWN (ROWS / FRAGMENT_HEIGHT / FRAGMENT_ROWS)
#define ACROSS (COLUMNS / FRAGMENT_WIDTH / FRAGMENT_COLUMNS)
#define TURNS (DEPTH / TURN_DEPTH)
#define A_CHUNKS (ROWS * 4)
#define B_CHUNKS (COLUMNS * 4)
#define FETCHES(X) ((X##_CHUNKS + THREADS - 1) / THREADS)
#define FIND_THREAD                                                                                \
  const uint thread = THREAD_NUMBER, lane = thread % LANES;                                        \
  const uint across = thread / LANES % ACROSS, down = thread / LANES / ACROSS % DOWN
#define WORD(bits, n) ((n) == 0 ? bits.s0 : (n) == 1 ? bits.s1 : (n) == 2 ? bits.s2 : bits.s3)

// The numbers from `count` on are zeros. Nothing is computed behind the test, so the loads do not
// wait for each other.
INLINE uint4 chunk_at(__global const void *from, int count) {
  const uint4 bits = count > 0 ? *(__global const uint4 *)from : (uint4)0;
  const int bytes = count > 0 ? count * ITEM_BYTES : 16;
#define KEPT(word) (bytes >= 4 * word + 4 ? ~0u : bytes > 4 * word ? (1u << 8 * (bytes & 3)) - 1 : 0u)
  return bits & (uint4)(KEPT(0), KEPT(1), KEPT(2), KEPT(3));
}

// Runs `action` on each of this thread's chunks of operand X, which starts at (line, k) in a slice.
#define FOR_EACH_CHUNK(X, action)                                                                  \
  UNROLL for (int f = 0; f < FETCHES(X); f++) {                                                    \
    const int chunk = f * THREADS + thread, line = X##_LINE_OF(chunk), k = X##_K_OF(chunk);        \
    if (X##_CHUNKS % THREADS == 0 || chunk < X##_CHUNKS) { action; }                               \
  }

#define PUT(X, slice, bits)                                                                        \
  __local uchar *start = (__local uchar *)(slice) + X##_PLACE(line, k) * ITEM_BYTES;               \
  UNROLL for (int byte = 0; byte < 16; byte += X##_PIECE_BYTES) {                                  \
    const int n = byte / ITEM_BYTES;                                                               \
    __local uchar *to = start + X##_PLACE(X##_K_MAJOR ? 0 : n, X##_K_MAJOR ? n : 0) * ITEM_BYTES;  \
    const uint piece = WORD(bits, byte / 4) >> byte % 4 * 8;                                       \
    if (X##_PIECE_BYTES == 16) *(__local uint4 *)to = bits;                                        \
    else if (X##_PIECE_BYTES == 4) *(__local uint *)to = piece;                                    \
    else if (X##_PIECE_BYTES == 2) *(__local ushort *)to = piece;                                  \
    else *to = piece;                                                                              \
  }

// Reads a lane's words of one fragment for one turn, and sorts them by the repeat that takes them.
#define TAKE(X, slice, fragment, words)                                                            \
  UNROLL for (int c = 0; c < X##_WORDS / 4; c++) {                                                 \
    const uint4 bits = (slice)[(((fragment) * TURNS + turn) * (X##_WORDS / 4) + c) * X##_HOLDERS + X##_HOLDER(lane)]; \
    SORT(words, 4 * c) = bits.s0, SORT(words, 4 * c + 1) = bits.s1;                                \
    SORT(words, 4 * c + 2) = bits.s2, SORT(words, 4 * c + 3) = bits.s3;                            \
  }
#define SORT(words, w) words[(w) / RUN_WORDS % REPEATS][(w) / RUN_WORDS / REPEATS * RUN_WORDS + (w) % RUN_WORDS]

// The totals leave through local memory, a band of rows at a time, so that threads store whole vectors.
#define BAND_ROWS (DOWN * FRAGMENT_HEIGHT)
#define PITCH (COLUMNS + 8)
#define RUNS (BAND_ROWS * COLUMNS / 8)
INLINE void store_band(PARAMETERS, total_t (*totals)[FRAGMENT_TOTALS], uint split, index_t batch, index_t m, index_t n,
                       __local uint4 *shared) {
  FIND_THREAD;
  __local total_t *own = (__local total_t *)shared + down * FRAGMENT_HEIGHT * PITCH + across * FRAGMENT_WIDTH;
  barrier(CLK_LOCAL_MEM_FENCE);
  UNROLL for (int j = 0; j < FRAGMENT_COLUMNS; j++)
    UNROLL for (int e = 0; e < FRAGMENT_TOTALS; e++)
      own[ROW_OF_TOTAL(lane, e) * PITCH + j * ACROSS * FRAGMENT_WIDTH + COLUMN_OF_TOTAL(lane, e)] = totals[j][e];
  barrier(CLK_LOCAL_MEM_FENCE);
  UNROLL for (int r = 0; r < (RUNS + THREADS - 1) / THREADS; r++) {
    const uint run = r * THREADS + thread, row = run / (COLUMNS / 8), column = run % (COLUMNS / 8) * 8;
    if (RUNS % THREADS == 0 || run < RUNS) {
      __local const uint4 *from = shared + (row * PITCH + column) / 4;
      const run_t result = AS_RUN((uint8)(from[0], from[1]));
      store(split, batch, m + row, n + column, &result);
    }
  }
}

#define LOCAL_MEMORY(ARRAY) ARRAY(uint4, shared, [LOCAL_BYTES / 16])
INLINE void run_group(PARAMETERS, size_t group_id, size_t groups, __local uint4 *shared) {
  FIND_TILE(group_id);
  FIND_THREAD;

  total_t totals[FRAGMENT_ROWS][FRAGMENT_COLUMNS][FRAGMENT_TOTALS];
  UNROLL for (int i = 0; i < FRAGMENT_ROWS; i++)
    UNROLL for (int j = 0; j < FRAGMENT_COLUMNS; j++)
      UNROLL for (int e = 0; e < FRAGMENT_TOTALS; e++) totals[i][j][e] = 0;

  uint4 a_next[FETCHES(A)], b_next[FETCHES(B)];
#define FETCH(first)                                                                               \
  FOR_EACH_CHUNK(A, a_next[f] = chunk_a(batch, m0 + line, first + k))                              \
  FOR_EACH_CHUNK(B, b_next[f] = chunk_b(batch, n0 + line, first + k))

  if (steps > 0) { FETCH(k0) }
  _Pragma("unroll 1") for (int slice = 0; slice < steps; slice++) {
    __local uint4 *a_slice = shared + (slice & 1) * (A_CHUNKS + B_CHUNKS), *b_slice = a_slice + A_CHUNKS;
    FOR_EACH_CHUNK(A, PUT(A, a_slice, a_next[f]))
    FOR_EACH_CHUNK(B, PUT(B, b_slice, b_next[f]))
    barrier(CLK_LOCAL_MEM_FENCE);
    if (slice + 1 < steps) { FETCH(k0 + (index_t)(slice + 1) * DEPTH) }

    // Written out, the turns' loads would all be made first, and need more registers.
    _Pragma("unroll 1") for (int turn = 0; turn < TURNS; turn++) {
      uint a[REPEATS][A_WORDS / REPEATS], b[FRAGMENT_COLUMNS][REPEATS][B_WORDS / REPEATS];
      UNROLL for (int j = 0; j < FRAGMENT_COLUMNS; j++) TAKE(B, b_slice, j * ACROSS + across, b[j])
      UNROLL for (int i = 0; i < FRAGMENT_ROWS; i++) {
        TAKE(A, a_slice, i * DOWN + down, a)
        UNROLL for (int r = 0; r < REPEATS; r++)
          UNROLL for (int j = 0; j < FRAGMENT_COLUMNS; j++) multiply(totals[i][j], a[r], b[j][r]);
      }
    }
  }

#define STORE_BAND(i) store_band(ARGUMENTS, totals[i], split, batch, m0 + i * BAND_ROWS, n0, shared);
  EACH_FRAGMENT_ROW(STORE_BAND)
}
