// CDNA's matrix instruction, through clang's built-ins.

#pragma OPENCL EXTENSION cl_khr_fp16 : enable

INLINE void multiply(total_t *t, const uint *a, const uint *b) {
  JOIN(total_t, 4) sums = (JOIN(total_t, 4))(t[0], t[1], t[2], t[3]);
#if ITEM_BYTES == 1
  sums = __builtin_amdgcn_mfma_i32_16x16x16i8(a[0], b[0], sums, 0, 0, 0);
#elif IS_BFLOAT
  sums = __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(as_short4((uint2)(a[0], a[1])), as_short4((uint2)(b[0], b[1])), sums, 0, 0, 0);
#else
  sums = __builtin_amdgcn_mfma_f32_16x16x16f16(as_half4((uint2)(a[0], a[1])), as_half4((uint2)(b[0], b[1])), sums, 0, 0, 0);
#endif
  t[0] = sums.s0, t[1] = sums.s1, t[2] = sums.s2, t[3] = sums.s3;
}
