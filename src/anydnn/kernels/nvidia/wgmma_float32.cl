// Multiplies a stage of float32 with wgmma, which reads only TF32's 11 bits of each number.
//
// It would cut the others off, so numbers are rounded first: A's on their way into registers, and
// B's in local memory by the threads that fetched them, unless a launch before has done it.
//
// With two PARTS, what the rounding leaves over is multiplied too. Only the product of two such
// rests is dropped, which is below float32's last bit. Tensor cores cut their sums off as well, so
// each stage is summed from zero, smallest terms first, and added to the totals with rounding.
//
// Split numbers are multiplied by SCALE, so that no rest underflows, even a subnormal number's. A total
// that is then not finite, because of that or of a factor, is summed again in plain arithmetic.

#define FRAGMENT_ROW(warp, i) (((warp) / 4 * FRAGMENT_ROWS + (i)) * 64 + (warp) % 4 * 16)
#define FIRST_COLUMN(warp) 0
#define STAGE_SUMS(totals) ((totals) + (PARTS - 1) * TOTALS)
#define TO_RESTS (COLUMNS * 128)
// Keeps the compiler from computing an operand among the multiplications.
#define PIN(words) asm volatile("" : "+r"(words.s0), "+r"(words.s1), "+r"(words.s2), "+r"(words.s3))

// Veltkamp's rounding takes two multiplications, which have twice the rate of the instructions for bits.
INLINE void split_chunk(uint4 bits, uint4 *leading, uint4 *rest) {
#if PARTS == 1
  *leading = to_tf32(bits);
#else
  const float4 x = as_float4(bits), rounded = fma(x, -8192 * SCALE, x * (8193 * SCALE));
  *leading = as_uint4(rounded), *rest = as_uint4(fma(x, SCALE, -rounded));
#endif
}

#define OWN_CHUNKS (COLUMNS * 8 / THREADS)
#define PREPARES_STAGES
INLINE void prepare_stage(uint stage) {
  const uint own = stage + ROWS * 128 + CHUNK(get_local_id(0) / 8, get_local_id(0) % 8);
  uint4 chunks[OWN_CHUNKS], leading, rest;
  UNROLL for (int i = 0; i < OWN_CHUNKS; i++) chunks[i] = get_chunk(own + i * THREADS * 16);
  UNROLL for (int i = 0; i < OWN_CHUNKS; i++) {
    split_chunk(chunks[i], &leading, &rest);
    put_chunk(own + i * THREADS * 16, leading);
    if (PARTS > 1) put_chunk(own + TO_RESTS + i * THREADS * 16, rest);
  }
}

INLINE void start_multiplying(uint a, uint b, total_t *totals) {
  const uint warp = get_local_id(0) / 32, lane = get_local_id(0) % 32;
  uint4 leading[FRAGMENT_ROWS][4], rests[FRAGMENT_ROWS][4];
  UNROLL for (int i = 0; i < FRAGMENT_ROWS; i++) {
    uint4 blocks[4];
    UNROLL for (int k = 0; k < 4; k++)
      blocks[k] = load_blocks(a + CHUNK(FRAGMENT_ROW(warp, i) + lane % 16, 2 * k + lane / 16), false);
    UNROLL for (int k = 0; k < 4; k++) {
      split_chunk(blocks[k], leading[i] + k, rests[i] + k);
      PIN(leading[i][k]);
      if (PARTS > 1) PIN(rests[i][k]);
    }
  }
  PTX("//HOPPER wgmma.fence.sync.aligned;");
  UNROLL for (int i = 0; i < FRAGMENT_ROWS; i++) {
    total_t *sums = STAGE_SUMS(totals) + i * FRAGMENT_COLUMNS * 4;
    UNROLL for (int k = 0; k < 4 * (PARTS - 1); k++) {
      if (k == 0) SET_PRODUCTS(sums, rests[i][k], describe(b, true, 0));
      else ADD_PRODUCTS(sums, rests[i][k], describe(b, true, 16 * k));
      ADD_PRODUCTS(sums, leading[i][k], describe(b + TO_RESTS, true, 16 * k));
    }
    UNROLL for (int k = 0; k < 4; k++) ADD_PRODUCTS(sums, leading[i][k], describe(b, true, 16 * k));
  }
  PTX("//HOPPER wgmma.commit_group.sync.aligned;");
}

// Naming the registers keeps the compiler from reading them before the wait.
INLINE void finish_multiplying(uint stage, total_t *totals) {
  UNROLL for (int i = 0; i < FRAGMENT_ROWS; i++)
    asm volatile("//HOPPER wgmma.wait_group.sync.aligned 0;"
                 : REGISTERS((STAGE_SUMS(totals) + i * FRAGMENT_COLUMNS * 4)) :: "memory");
  if (PARTS > 1) UNROLL for (int i = 0; i < TOTALS; i++) totals[i] += totals[TOTALS + i];
}

INLINE void drain(total_t *totals) {}

#if PARTS > 1
INLINE float summed_again(PARAMETERS, index_t batch, index_t row, index_t column, index_t k0, int steps) {
  float4 sums = 0;
  _Pragma("unroll 1") for (int n = 0; n < steps * (DEPTH / 4) && !any(isnan(sums)); n++)
    sums = fma(terms_of_a(batch, row, k0 + 4 * (index_t)n), terms_of_b(batch, column, k0 + 4 * (index_t)n), sums);
  return (sums.s0 + sums.s1) + (sums.s2 + sums.s3);
}

// Cutting off shrinks a sum by 1.1e-7 on average, which would mount up from layer to layer. So that
// is given back, except to a whole or a short number, which has most likely lost nothing.
INLINE void scale_back(PARAMETERS, index_t batch, index_t m0, index_t n0, index_t k0, int steps, uint warp, float *totals) {
  float all = 0;
  UNROLL for (int i = 0; i < TOTALS; i++) {
    const float x = totals[i] * (1 / SCALE / SCALE), size = fabs(x);
    const bool has_a_fraction = size < 0x1p23f & size + 0x1p23f - 0x1p23f != size;  // `rint` is slow.
    all += totals[i] = has_a_fraction & as_uint(x) << 24 != 0 ? fma(x, 1.1e-7f, x) : x;
  }
  if (isfinite(all)) return;
  // The totals come round to the first register, since an index would put them all in memory.
  _Pragma("unroll 1") for (uint n = 0; n < TOTALS; n++) {
    const uint lane = get_local_id(0) % 32, line = n / 4 % FRAGMENT_COLUMNS * 8 + lane % 4 * 2 + n % 2;
    const index_t row = m0 + FRAGMENT_ROW(warp, n / 4 / FRAGMENT_COLUMNS) + n / 2 % 2 * 8 + lane / 4;
    float x = totals[0];
    if (!isfinite(x)) x = summed_again(ARGUMENTS, batch, row, n0 + (DEALT ? COLUMN_OF_LINE(line) : line), k0, steps);
    UNROLL for (int i = 1; i < TOTALS; i++) totals[i - 1] = totals[i];
    totals[TOTALS - 1] = x;
  }
}
#endif
