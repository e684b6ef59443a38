// Small loops of gemm.cl. Even those take long to build, so a batch of kernels shares one copy.

#ifdef DEFINES_copy_rows
// For an operand that lies as a plain matrix. Beyond its `rows`, the strip gets zeros.
APART void copy_rows(a_vector_t *to, long to_pitch, __global const a_vector_t *from, long pitch,
                     long rows, long strip, long vectors) {
  _Pragma("unroll 1") for (long k = 0; k < vectors; k++)
    _Pragma("unroll 1") for (long i = 0; i < strip; i++)
      to[i * to_pitch + k] = i < rows ? from[i * pitch + k] : (a_vector_t)0;
}
#endif

#define EIGHTS ((STRIP * VECTORS + 7) / 8)
#ifdef DEFINES_list_lines
// The addresses of a strip's vectors, if they lie as evenly as the first three. It is only a hint.
APART void list_lines(ulong8 *lines, __global const uchar *first, __global const uchar *below, __global const uchar *beside) {
  const ulong corner = (size_t)first, down = (size_t)below - corner, across = (size_t)beside - corner;
  UNROLL for (uint eight = 0; eight < EIGHTS; eight++) {
    const ulong8 at = (ulong8)(0, 1, 2, 3, 4, 5, 6, 7) + 8 * eight;
    lines[eight] = corner + at / VECTORS * down + at % VECTORS * across;
  }
}
#endif

#ifdef DEFINES_clear_lines
// Each gets an address that is in the cache.
APART void clear_lines(ulong8 *lines, long count) {
  _Pragma("unroll 1") for (long i = 0; i < count; i++) lines[i] = (ulong8)((size_t)lines);
}
#endif
