// AVX-512's vpdpbusd for PoCL, whose compiler may take the processor for an older one.

INLINE int16 add_dots(int16 sums, int16 without_sign, int16 with_sign) {
  __asm__("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(without_sign), "v"(with_sign));
  return sums;
}
