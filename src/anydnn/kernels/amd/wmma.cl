// RDNA's matrix instruction, through clang's built-ins. RDNA 4 takes half as many words as RDNA 3.

#pragma OPENCL EXTENSION cl_khr_fp16 : enable

#define WORDS (A_WORDS / REPEATS)
#if WORDS == 8
#define JOINED(x) (uint8)(x[0], x[1], x[2], x[3], x[4], x[5], x[6], x[7])
#elif WORDS == 4
#define JOINED(x) (uint4)(x[0], x[1], x[2], x[3])
#else
#define JOINED(x) (uint2)(x[0], x[1])
#endif
#define IS_RDNA4 (WORDS * 4 == 8 * ITEM_BYTES)

INLINE void multiply(total_t *t, const uint *a, const uint *b) {
  run_t sums = (run_t)(t[0], t[1], t[2], t[3], t[4], t[5], t[6], t[7]);
#if ITEM_BYTES == 1 && IS_RDNA4
  sums = __builtin_amdgcn_wmma_i32_16x16x16_iu8_w32_gfx12(A_IS_SIGNED, as_int2(JOINED(a)), B_IS_SIGNED, as_int2(JOINED(b)), sums, false);
#elif ITEM_BYTES == 1
  sums = __builtin_amdgcn_wmma_i32_16x16x16_iu8_w32(A_IS_SIGNED, as_int4(JOINED(a)), B_IS_SIGNED, as_int4(JOINED(b)), sums, false);
#elif IS_BFLOAT && IS_RDNA4
  sums = __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32_gfx12(as_short8(JOINED(a)), as_short8(JOINED(b)), sums);
#elif IS_BFLOAT
  sums = __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32(as_short16(JOINED(a)), as_short16(JOINED(b)), sums);
#elif IS_RDNA4
  sums = __builtin_amdgcn_wmma_f32_16x16x16_f16_w32_gfx12(as_half8(JOINED(a)), as_half8(JOINED(b)), sums);
#else
  sums = __builtin_amdgcn_wmma_f32_16x16x16_f16_w32(as_half16(JOINED(a)), as_half16(JOINED(b)), sums);
#endif
  t[0] = sums.s0, t[1] = sums.s1, t[2] = sums.s2, t[3] = sums.s3;
  t[4] = sums.s4, t[5] = sums.s5, t[6] = sums.s6, t[7] = sums.s7;
}
