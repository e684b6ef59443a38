// Multiplies a stage of float32 with wgmma, which reads only TF32's 11 bits of each number.
//
// It would cut the others off, so numbers are rounded first: A's on their way into registers, and
// B's in local memory, by the threads that fetched them.
//
// With two PARTS, what the rounding leaves over is multiplied too. Only the product of two such
// rests is dropped, which is below float32's last bit. Tensor cores cut their sums off as well, so
// each stage is summed from zero, smallest terms first, and added to the totals with rounding.

#define FRAGMENT_ROW(warp, i) (((warp) / 4 * FRAGMENT_ROWS + (i)) * 64 + (warp) % 4 * 16)
#define FIRST_COLUMN(warp) 0
#define STAGE_SUMS(totals) ((totals) + (PARTS - 1) * TOTALS)
#define RESTS (COLUMNS * 128)
// Keeps the compiler from computing an operand among the multiplications.
#define PIN(words) asm volatile("" : "+r"(words.s0), "+r"(words.s1), "+r"(words.s2), "+r"(words.s3))

// Veltkamp's rounding takes two multiply-adds, which have twice the rate of the instructions for bits.
// It fails beyond 2^115, and then what is left over is not finite.
INLINE float4 split_quickly(uint4 bits, uint4 *leading, uint4 *rest) {
  const float4 x = as_float4(bits), rounded = fma(x, -8192.0f, fma(x, 8192.0f, x));
  *leading = as_uint4(rounded), *rest = as_uint4(x - rounded);
  return PARTS == 1 ? rounded : x - rounded;
}

// An infinity goes into the rest whole, and leaves about 1 of its sign. So it meets no other rest,
// which might be zero or have the wrong sign.
INLINE void split_with_care(uint4 bits, uint4 *leading, uint4 *rest) {
  const float4 x = as_float4(bits), finite = fmin(fmax(x, -0x1.ffcp127f), 0x1.ffcp127f);
  const uint4 kept = fabs(x) == INFINITY ? (uint4)0xBFFFE000u : (uint4)0xFFFFE000u;
  *leading = PARTS == 1 ? to_tf32(bits) : as_uint4(finite) + 0x1000u & kept;
  *rest = as_uint4(x - as_float4(*leading));
}

#define SPLIT(count, chunks, leading, rests)                                                       \
  float4 doubts = split_quickly(chunks[0], leading, rests);                                        \
  UNROLL for (int n = 1; n < count; n++) doubts += split_quickly(chunks[n], leading + n, rests + n); \
  if (!isfinite(doubts.s0 + doubts.s1 + (doubts.s2 + doubts.s3)))                                  \
    UNROLL for (int n = 0; n < count; n++) split_with_care(chunks[n], leading + n, rests + n);

#define OWN_CHUNKS (COLUMNS * 8 / THREADS)
#define PREPARES_STAGES
INLINE void prepare_stage(uint stage) {
  const uint own = stage + ROWS * 128 + CHUNK(get_local_id(0) / 8, get_local_id(0) % 8);
  uint4 chunks[OWN_CHUNKS], leading[OWN_CHUNKS], rests[OWN_CHUNKS];
  UNROLL for (int i = 0; i < OWN_CHUNKS; i++) chunks[i] = get_chunk(own + i * THREADS * 16);
  SPLIT(OWN_CHUNKS, chunks, leading, rests)
  UNROLL for (int i = 0; i < OWN_CHUNKS; i++) {
    put_chunk(own + i * THREADS * 16, leading[i]);
    if (PARTS > 1) put_chunk(own + RESTS + i * THREADS * 16, rests[i]);
  }
}

INLINE void start_multiplying(uint stage, total_t *totals) {
  const uint warp = get_local_id(0) / 32, lane = get_local_id(0) % 32, b = stage + ROWS * 128;
  uint4 leading[FRAGMENT_ROWS][4], rests[FRAGMENT_ROWS][4];
  UNROLL for (int i = 0; i < FRAGMENT_ROWS; i++) {
    uint4 blocks[4];
    UNROLL for (int k = 0; k < 4; k++)
      blocks[k] = load_blocks(stage + CHUNK(FRAGMENT_ROW(warp, i) + lane % 16, 2 * k + lane / 16), false);
    SPLIT(4, blocks, leading[i], rests[i])
    UNROLL for (int k = 0; k < 4; k++) {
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
      ADD_PRODUCTS(sums, leading[i][k], describe(b + RESTS, true, 16 * k));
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

// Cutting off shrinks a sum by 1.1e-7 on average, which would mount up from layer to layer. So that
// is given back, except to a whole or a short number, which has most likely lost nothing.
INLINE void drain(total_t *totals) {
  UNROLL for (int i = 0; i < TOTALS * (PARTS - 1); i++)
    if (as_uint(totals[i]) << 24 && totals[i] != rint(totals[i])) totals[i] = fma(totals[i], 1.1e-7f, totals[i]);
}
