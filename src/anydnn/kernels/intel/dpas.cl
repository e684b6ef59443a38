// cl_intel_subgroup_matrix_multiply_accumulate. Under OpenCL C 1.2 its functions may be undeclared.

#undef KERNEL_ATTRIBUTES
#define KERNEL_ATTRIBUTES __attribute__((intel_reqd_sub_group_size(LANES)))
#define THREAD_NUMBER (get_sub_group_id() * LANES + get_sub_group_local_id())

#if ITEM_BYTES == 2 && IS_BFLOAT
#define DPAS intel_sub_group_bf16_bf16_matrix_mad_k16
#elif ITEM_BYTES == 2
#define DPAS intel_sub_group_f16_f16_matrix_mad_k16
#elif A_IS_SIGNED && B_IS_SIGNED
#define DPAS intel_sub_group_i8_i8_matrix_mad_k32
#elif A_IS_SIGNED
#define DPAS intel_sub_group_i8_u8_matrix_mad_k32
#elif B_IS_SIGNED
#define DPAS intel_sub_group_u8_i8_matrix_mad_k32
#else
#define DPAS intel_sub_group_u8_u8_matrix_mad_k32
#endif

#if LANES == 8
#define SHARE int8
#define WORDS_OF_A(a) (uint8)(a[0], a[1], a[2], a[3], a[4], a[5], a[6], a[7])
#else
#define SHARE short8
#define WORDS_OF_A(a) (uint4)(a[0], a[1], a[2], a[3])
#endif
#if ITEM_BYTES == 1 && !A_IS_SIGNED
#define a_t JOIN(u, SHARE)
#else
#define a_t SHARE
#endif
#if ITEM_BYTES == 1 && !B_IS_SIGNED
#define b_t uint8
#else
#define b_t int8
#endif

run_t __attribute__((overloadable)) DPAS(a_t a, b_t b, run_t totals);

INLINE void multiply(total_t *t, const uint *a, const uint *b) {
  const run_t sums = DPAS(JOIN(as_, a_t)(WORDS_OF_A(a)), (b_t)(b[0], b[1], b[2], b[3], b[4], b[5], b[6], b[7]),
                          (run_t)(t[0], t[1], t[2], t[3], t[4], t[5], t[6], t[7]));
  t[0] = sums.s0, t[1] = sums.s1, t[2] = sums.s2, t[3] = sums.s3;
  t[4] = sums.s4, t[5] = sums.s5, t[6] = sums.s6, t[7] = sums.s7;
}
