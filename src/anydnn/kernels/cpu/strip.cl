// The heart of gemm.cl: a strip of A times a panel of B, with STRIP by VECTORS vectors of sums in
// registers. It takes long to build, so a batch of kernels shares one copy.
//
// With an instruction for bytes, a number is a WORD of four of them, along k.

#define A_AT(row, k) (A_K_MAJOR ? (row) * A_PITCH + (k) : (k) * A_PITCH + (row))
#define FOR_EACH_SUM UNROLL for (int i = 0; i < STRIP; i++) UNROLL for (int j = 0; j < VECTORS; j++)
#if B_PACKED
#define B_SPACE __global
#else
#define B_SPACE
#endif
#if A_IN_RUNS
#define FOR_EACH_RUN(k, end) for (long k = 0, end = min(first_run, words); k < words; end = min(k + run, words), places += 8)
#define TAKE_ROWS ulong a[STRIP]; UNROLL for (int i = 0; i < STRIP; i++) a[i] = places[i] - k * sizeof(number_t)
#else
#define FOR_EACH_RUN(k, end) long k = 0, end = words;
#define TAKE_ROWS
#endif
#if A_IN_RUNS
#define A_PARAMETERS const ulong *places, long first_run, long run
#define A_OF(i, k) ((__global const number_t *)(size_t)a[i])[k]
#elif A_IN_PLACE
#define A_PARAMETERS __global const number_t *a, long pitch, long rows
#define A_OF(i, k) a[min((long)i, rows - 1) * pitch + k]  // Rows beyond the last repeat it.
#else
#define A_PARAMETERS const number_t *a
#define A_OF(i, k) a[A_AT(i, k)]
#endif
#if WORD > 1
#define MULTIPLY_ADD(sum, a, b) sum = B_IS_SIGNED ? add_dots(sum, (int16)(a), b) : add_dots(sum, b, (int16)(a))
#else
#define MULTIPLY_ADD(sum, a, b) sum += a * b
#endif
// PoCL builds each kernel by itself, and runs a function that it calls at half the speed.
#ifdef POCL_DEVICE_ADDRESS_BITS
#define APART INLINE
#else
#define APART static __attribute__((noinline))
#endif

#ifdef DEFINES_multiply_strip
// Each step sends for two lines: the next of `lines`, and one that is `pace` bytes further `ahead`.
// A step of one vector's width has no load to spare for that, unless its rows were copied.
#define SENDS_AHEAD (VECTORS > 1 || !A_IN_RUNS)
APART void multiply_strip(total_t *totals, bool adds, const vector_t *start,
    A_PARAMETERS, B_SPACE const vector_t *b, long words, const ulong *lines, size_t ahead, size_t pace) {
  vector_t sums[STRIP][VECTORS];
  FOR_EACH_SUM sums[i][j] = start[j];
  FOR_EACH_RUN(k, end) {
    TAKE_ROWS;
    // A branch in this loop would spill the sums. So would unrolling a long step, which gains nothing by it:
    // for AMD's processors, the compiler then moves the loads of two steps ahead of both.
    _Pragma("unroll (STRIP * VECTORS > 16 ? 1 : 2)") for (; k < end; k++, ahead += pace) {
      if (SENDS_AHEAD && B_PACKED) { PREFETCH(ahead, 2); }
      if (SENDS_AHEAD) { PREFETCH(lines[k], 3); }
      vector_t b_row[VECTORS];
      UNROLL for (int j = 0; j < VECTORS; j++) b_row[j] = b[k * VECTORS + j];
      FOR_EACH_SUM MULTIPLY_ADD(sums[i][j], A_OF(i, k), b_row[j]);
    }
  }
  if (adds) FOR_EACH_SUM totals[i * VECTORS + j] += AS_TOTAL(sums[i][j]);
  else FOR_EACH_SUM totals[i * VECTORS + j] = AS_TOTAL(sums[i][j]);
}
#endif
