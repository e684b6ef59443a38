// AMD's dot products of two words, with a wide sum.

#pragma OPENCL EXTENSION cl_khr_fp16 : enable

#define SIGNED_DOT(a, b, sum) __builtin_amdgcn_sdot4(a, b, sum, false)
#define ALL_MINUS_128 0x80808080u

INLINE void multiply(total_t *t, const uint *a, const uint *b) {
#if ITEM_BYTES == 2
  t[0] = __builtin_amdgcn_fdot2(as_half2(a[0]), as_half2(b[0]), t[0], false);
#elif !A_IS_SIGNED && !B_IS_SIGNED
  t[0] = __builtin_amdgcn_udot4(a[0], b[0], t[0], false);
#elif A_IS_SIGNED && B_IS_SIGNED
  t[0] = SIGNED_DOT(a[0], b[0], t[0]);
#else
  // Flipping an unsigned byte's top bit takes 128 from it, which the second product gives back.
  const uint with_sign = A_IS_SIGNED ? a[0] : b[0], without = A_IS_SIGNED ? b[0] : a[0];
  t[0] = SIGNED_DOT(without ^ ALL_MINUS_128, with_sign, t[0] - SIGNED_DOT(ALL_MINUS_128, with_sign, 0));
#endif
}
