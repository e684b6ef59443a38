// How both tensor-core members keep their operands in local memory.
//
// A stage holds 64 of k for A and then for B, as lines of 128 bytes. A K-major operand has a line
// for each m or n. The other kind has, for each 64 of m or n, a line for each k. A line's 16-byte
// chunks are swizzled, as wgmma expects and as keeps ldmatrix free of bank conflicts.

#define PTX(text) asm volatile(text ::: "memory")
#define STAGE_BYTES ((ROWS + COLUMNS) * 128)
#define CHUNK(line, chunk) ((line) * 128 + (((chunk) ^ ((line) & 7)) << 4))
#define TOTALS (FRAGMENT_ROWS * FRAGMENT_COLUMNS * 4)

INLINE void copy_chunk(uint to, __global const ushort *from, uint count) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" :: "r"(to), "l"(from), "r"(2 * count) : "memory");
}

INLINE void put_chunk(uint to, float8 numbers) {
  const uint4 bits = as_uint4(NARROW(numbers));
  asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};"
               :: "r"(to), "r"(bits.x), "r"(bits.y), "r"(bits.z), "r"(bits.w) : "memory");
}

// An operand that is plain bytes is copied in the background; any other passes through registers.
#if A_HAS_ADDRESS
#define FETCH_A(to, m, k) copy_chunk(to, address_a(batch, m, k), address_a_count(batch, m, k))
#else
#define FETCH_A(to, m, k) put_chunk(to, load_a(batch, m, k))
#endif
#if B_HAS_ADDRESS
#define FETCH_B(to, n, k) copy_chunk(to, address_b(batch, n, k), address_b_count(batch, n, k))
#else
#define FETCH_B(to, n, k) put_chunk(to, load_b(batch, n, k))
#endif

// A thread's totals are pairs of columns, 8 apart. Where each column has a line of its own, the lines
// are dealt so that four such pairs are 8 neighbours, and the epilogue stores 16 bytes at once.
#define COLUMN_OF_LINE(line) ((line) / 32 * 32 + (line) % 8 / 2 * 8 + (line) % 32 / 8 * 2 + (line) % 2)

INLINE void fetch(PARAMETERS, uint stage, index_t batch, index_t m0, index_t n0, index_t k0) {
  const uint thread = get_local_id(0), chunk = thread % 8;
  UNROLL for (uint first = 0; first < ROWS; first += THREADS / 8) {
    const uint line = first + thread / 8, to = stage + CHUNK(line, chunk);
    if (A_K_MAJOR) FETCH_A(to, m0 + line, k0 + chunk * 8);
    else FETCH_A(to, m0 + line / 64 * 64 + chunk * 8, k0 + line % 64);
  }
  UNROLL for (uint first = 0; first < COLUMNS; first += THREADS / 8) {
    const uint line = first + thread / 8, to = stage + ROWS * 128 + CHUNK(line, chunk);
    if (B_K_MAJOR) FETCH_B(to, n0 + COLUMN_OF_LINE(line), k0 + chunk * 8);
    else FETCH_B(to, n0 + line / 64 * 64 + chunk * 8, k0 + line % 64);
  }
}
