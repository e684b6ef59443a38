// How both tensor-core members keep their operands in local memory.
//
// A stage holds DEPTH of k for A and then for B, as lines of 128 bytes. A K-major operand has a line
// for each m or n. The other kind has, for each 64 of m or n, a line for each k. A line's 16-byte
// chunks are swizzled, as wgmma expects and as keeps ldmatrix free of bank conflicts.

#define STAGE_BYTES ((ROWS + COLUMNS) * 128)
#define CHUNK(line, chunk) ((line) * 128 + (((chunk) ^ ((line) & 7)) << 4))
#define TOTALS (FRAGMENT_ROWS * FRAGMENT_COLUMNS * 4)

INLINE void fetch(PARAMETERS, uint stage, index_t batch, index_t m0, index_t n0, index_t k0) {
  const uint thread = get_local_id(0), chunk = thread % 8;
  UNROLL for (uint first = 0; first < ROWS; first += THREADS / 8) {
    const uint line = first + thread / 8, to = stage + CHUNK(line, chunk);
    if (A_K_MAJOR) fetch_a(to, batch, m0 + line, k0 + chunk * (DEPTH / 8));
    else fetch_a(to, batch, m0 + line / 64 * 64 + chunk * 8, k0 + line % 64);
  }
  UNROLL for (uint first = 0; first < COLUMNS; first += THREADS / 8) {
    const uint line = first + thread / 8, to = stage + ROWS * 128 + CHUNK(line, chunk);
    if (B_K_MAJOR) fetch_b(to, batch, n0 + COLUMN_OF_LINE(line), k0 + chunk * (DEPTH / 8));
    else fetch_b(to, batch, n0 + line / 64 * 64 + chunk * 8, k0 + line % 64);
  }
}
