// Up to 8 rows times weights, on NVIDIA's tensor cores. Eight rows cost no more than one.
//
// A TEAM of warps takes 16 columns, all the way down, in steps of 32 terms that they take in turn. The
// weights are the instruction's left operand. It does not matter in which order it meets the terms,
// so a thread simply holds 8 neighbouring ones: of two columns, and of one row. Its loads run AHEAD
// turns before its arithmetic, and the first are on their way while a norm is worked out.

#define WARPS (THREADS / 32)
#define TEAM (WARPS * 16 / COLUMNS)
#define TURNS ((STEPS + TEAM - 1) / TEAM)
#define LAST_ROUND ((TURNS - 1) / AHEAD * AHEAD)
#define FOR_EACH_PRODUCT UNROLL for (int p = 0; p < PRODUCTS; p++)
// The spare chunks keep two rows out of each other's banks.
#define PITCH (ROW_SUMS ? K / 8 + 4 : 1)

// A row's terms, as the weights come.
INLINE uint4 in_order(uint4 x) {
  return NIBBLES ? (uint4)(low_halves(x.x, x.z), high_halves(x.x, x.z), low_halves(x.y, x.w), high_halves(x.y, x.w)) : x;
}

#if ROW_SUMS
// So many warps share a row's norm.
#define SHARERS (WARPS / (ROWS > 4 ? 8 : ROWS > 2 ? 4 : ROWS))

INLINE float sum_of_row(float8 own, __local float *of_warps) {
  const uint warp = get_local_id(0) / 32;
  const float4 four = own.lo + own.hi;
  float sum = four.x + four.y + four.z + four.w;
  UNROLL for (int distance = 16; distance; distance /= 2) sum += as_float(from_lane(as_int(sum), distance));
  if (get_local_id(0) % 32 == 0) of_warps[warp] = sum;
  barrier(CLK_LOCAL_MEM_FENCE);
  sum = 0;
  UNROLL for (int other = 0; other < SHARERS; other++) sum += of_warps[warp / SHARERS * SHARERS + other];
  return sum;
}

#define FOR_EACH_OWN_CHUNK                                                                         \
  _Pragma("unroll 4") for (uint first = 0, k; k = first + get_local_id(0) % (SHARERS * 32) * 8, first < K; first += SHARERS * 256) \
    if (K % (SHARERS * 256) == 0 || k < K)
INLINE void normalise(PARAMETERS, index_t batch, index_t m0, __local uint4 (*rows)[PITCH], __local float *words) {
  const uint own_row = get_local_id(0) / (SHARERS * 32);
  const index_t m = min(m0 + (index_t)own_row, (index_t)M - 1);
  float sums[ROW_SUMS] = {0};
  float8 terms[ROW_SUMS];
  UNROLL for (int s = 0; s < ROW_SUMS; s++) {
    float8 own = 0;
    FOR_EACH_OWN_CHUNK load_terms(batch, m, k, sums, terms), own += terms[s];
    sums[s] = sum_of_row(own, words + s * WARPS);
  }
  if (own_row < ROWS) FOR_EACH_OWN_CHUNK load_a(batch, m, k, sums, terms), rows[own_row][k / 8] = in_order(NARROW(terms[0]));
}
#endif

// What a thread has fetched for one step. Of packed codes it keeps the words, in the first lanes.
typedef struct { uint4 columns[PRODUCTS][2], row; uint2 zeros[PRODUCTS]; float2 scales[PRODUCTS]; } held_t;

// A turn beyond the end repeats the last step, and adds nothing.
INLINE index_t step_of(uint turn) {
  const uint step = turn * TEAM + get_local_id(0) / 32 % TEAM;
  return STEPS % TEAM ? min(step, (uint)STEPS - 1) : step;
}

INLINE void fetch(PARAMETERS, index_t batch, index_t m, index_t n, index_t step, held_t *held) {
  const index_t run = get_local_id(0) % 4;
#if DECODES
  n = min(n, (index_t)N - 2);
  load_scales(batch, n, step, held->scales);
#endif
#if NIBBLES
  uint2 words[PRODUCTS];
  load_words(batch, n, step, run, words), load_zeros(batch, n, step, run, held->zeros);
  FOR_EACH_PRODUCT held->columns[p][0].x = words[p].x, held->columns[p][1].x = words[p].y;
#elif DECODES
  float2 b[8][PRODUCTS];
  UNROLL for (int term = 0; term < 8; term++) load_factors(batch, n, step, run, term, b[term]);
#define COLUMN(s) (float8)(b[0][p].s, b[1][p].s, b[2][p].s, b[3][p].s, b[4][p].s, b[5][p].s, b[6][p].s, b[7][p].s)
  FOR_EACH_PRODUCT held->columns[p][0] = NARROW(COLUMN(x)), held->columns[p][1] = NARROW(COLUMN(y));
#else
  FOR_EACH_PRODUCT {
    held->scales[p] = 1;
    UNROLL for (int j = 0; j < 2; j++) held->columns[p][j] = chunk_weights(p, batch, min(n + j, (index_t)N - 1), step * 32 + run * 8);
  }
#endif
#if !ROW_SUMS
  held->row = chunk_a(batch, min(m, (index_t)M - 1), step * 32 + run * 8);
#endif
}

// Under the right exponent, a code of 4 bits is a whole number where it lies. So two instructions
// decode two codes, those of terms that are 4 apart.
INLINE uint4 decoded(uint word, uint zero) {
  const uint exponents = IS_BFLOAT ? 0x43004300u : 0x64006400u, ones = IS_BFLOAT ? 0x3F803F80u : 0x3C003C00u;
  const uint less = zero * 0x10001u | exponents | 0x80008000u;
#define PAIR(n) multiply_add_pair(IS_BFLOAT, masked(word >> 4 * n, 0xF000Fu, exponents), ones, less)
  return (uint4)(PAIR(0), PAIR(1), PAIR(2), PAIR(3));
}

INLINE void add_step(const held_t *held, uint4 row, bool counts, float4 *totals) {
  FOR_EACH_PRODUCT {
    uint4 even = held->columns[p][0], odd = held->columns[p][1];
    if (NIBBLES) even = decoded(even.x, held->zeros[p].x), odd = decoded(odd.x, held->zeros[p].y);
    float sums[4] = {0, 0, 0, 0};
    multiply_fragment(sums, (uint4)(even.x, odd.x, even.y, odd.y), row.lo);
    multiply_fragment(sums, (uint4)(even.z, odd.z, even.w, odd.w), row.hi);
    if (counts) totals[p] += (float4)(sums[0], sums[2], sums[1], sums[3]) * held->scales[p].xyxy;
  }
}

#define LOCAL_MEMORY(ARRAY) \
  ARRAY(uint4, normalised, [ROWS][PITCH]) ARRAY(float, words, [ROW_SUMS * WARPS + 1]) ARRAY(float2, partial, [WARPS * PRODUCTS][8 * 8])
INLINE void run_group(PARAMETERS, size_t group_id, size_t groups, __local uint4 (*normalised)[PITCH],
                      __local float *words, __local float2 (*partial)[8 * 8]) {
  KEEP_RESIDENT(RESIDENT);
  FIND_TILE(group_id);
  const uint thread = get_local_id(0), warp = thread / 32, line = thread % 32 / 4, run = thread % 4;
  const index_t n = n0 + warp / TEAM * 16 + 2 * line, own_row = min(line, (uint)ROWS - 1);
  held_t ring[AHEAD];
#define FETCH(turn, place) fetch(ARGUMENTS, batch, m0 + own_row, n, step_of(turn), ring + place)
  UNROLL for (int place = 0; place < AHEAD; place++) FETCH(place, place);
#if ROW_SUMS
  normalise(ARGUMENTS, batch, m0, normalised, words);
#endif
  // It also keeps the compiler from putting those loads off to save registers.
  barrier(CLK_LOCAL_MEM_FENCE);

  float4 totals[PRODUCTS];
  FOR_EACH_PRODUCT totals[p] = 0;
#define TAKE(turn, place)                                                                          \
  add_step(ring + place, ROW_SUMS ? normalised[own_row][step_of(turn) * 4 + run] : in_order(ring[place].row), \
           STEPS % TEAM == 0 || (turn) * TEAM + warp % TEAM < STEPS, totals)
  _Pragma("unroll 1") for (uint first = 0; first < LAST_ROUND; first += AHEAD)
    UNROLL for (int place = 0; place < AHEAD; place++) {
      TAKE(first + place, place);
      FETCH(TURNS % AHEAD ? min(first + place + AHEAD, (uint)TURNS - 1) : first + place + AHEAD, place);
    }
  UNROLL for (int place = 0; place < TURNS - LAST_ROUND; place++) TAKE(LAST_ROUND + place, place);

  // With a test for the rows that exist, the compiler would put the sums off until here.
  FOR_EACH_PRODUCT {
    __local float2 *own = partial[warp * PRODUCTS + p] + 2 * run * 8 + line;
    own[0] = totals[p].lo, own[8] = totals[p].hi;
  }
  barrier(CLK_LOCAL_MEM_FENCE);
  UNROLL for (uint first = 0, pair; pair = first + thread, first < ROWS * COLUMNS / 2; first += THREADS)
    if (pair < ROWS * COLUMNS / 2) {
      const uint row = pair / (COLUMNS / 2), column = pair % (COLUMNS / 2) * 2;
      float2 results[PRODUCTS];
      FOR_EACH_PRODUCT {
        results[p] = 0;
        UNROLL for (int other = 0; other < TEAM; other++)
          results[p] += partial[(column / 16 * TEAM + other) * PRODUCTS + p][row * 8 + pair % 8];
      }
      store(0, batch, m0 + row, n0 + column, results);
    }
}
