// AVX-512's vpdpbusd for Intel's runtime, which takes no assembly. It is called by LLVM's name for
// it, and a version that declares it otherwise ends the process: hence the trial.

typedef char __attribute__((vector_size(64))) bytes_t;
#define vpdpbusd OWN(vpdpbusd)
int16 vpdpbusd(int16 sums, bytes_t, bytes_t) __asm("llvm.x86.avx512.vpdpbusd.512");

INLINE int16 add_dots(int16 sums, int16 without_sign, int16 with_sign) {
  return vpdpbusd(sums, __builtin_astype(without_sign, bytes_t), __builtin_astype(with_sign, bytes_t));
}
