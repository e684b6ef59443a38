// Matrix product for CPU drivers. A group is one thread, which works in explicit vectors.
//
// The innermost loop keeps STRIP rows by VECTORS vectors of totals in registers. Around it, a slice
// of A is copied once, a strip at a time, and one panel of B stays in the first-level cache while
// every strip passes over it. Weights already lie in such panels. The loop also sends for what
// comes next: the following panel, and a list of lines. It must hold no branch, or totals spill.
//
// With an instruction for bytes, a number is a WORD of four of them, along k.

#define PANEL (VECTORS * WIDTH)
#define WORDS (DEPTH / WORD)
#define K_WORDS ((K + WORD - 1) / WORD)
// The spare line keeps a strip's rows out of each other's cache sets.
#define A_PITCH (A_K_MAJOR ? WORDS + 16 : MOST_ROWS + 16)
#define A_AT(row, k) (A_K_MAJOR ? (row) * A_PITCH + (k) : (k) * A_PITCH + (row))
#define FOR_EACH_SUM UNROLL for (int i = 0; i < STRIP; i++) UNROLL for (int j = 0; j < VECTORS; j++)
#define NO_UNROLL _Pragma("unroll 1")
#define LINE 64
#define FETCH(address) lines[listed++] = (size_t)(address)

#if WORD > 1
// One operand must be signed and the other not. Else the top bits of A are flipped, and what that
// adds to each column is taken away first.
#define FLIP (FLIPS_A ? 0x80808080 : 0)
#define COPY(to, x) (*(uchar16 *)(to) = convert_uchar16(x) ^ (uchar)FLIP)
#define MULTIPLY_ADD(sum, a, b) sum = B_IS_SIGNED ? add_dots(sum, (int16)(a), b) : add_dots(sum, b, (int16)(a))
#else
#define COPY(to, x) (*(a_vector_t *)(to) = x)
#define MULTIPLY_ADD(sum, a, b) sum += a * b
#endif

INLINE void run_group(PARAMETERS, size_t group_id, size_t groups) {
  FIND_TILE(group_id);
  const int rows = min((index_t)ROWS, M - m0), strips = (rows + STRIP - 1) / STRIP;
  const int panels = (min((index_t)COLUMNS, N - n0) + PANEL - 1) / PANEL;
  number_t a[A_PITCH * (A_K_MAJOR ? MOST_ROWS : DEPTH)] __attribute__((aligned(128)));
  total_t totals[COLUMNS / PANEL][MOST_ROWS][VECTORS];
  size_t lines[WORDS + MOST_FETCHES * STRIP * (VECTORS + DEPTH / WIDTH)];
  NO_UNROLL for (int k = 0; k < WORDS; k++) lines[k] = (size_t)a;

  for (int slice = 0; slice < max(steps, 1); slice++) {
    const index_t first = k0 + (index_t)slice * DEPTH;
    const int depth = steps > 0 ? min((index_t)DEPTH, K - first) : 0, words = (depth + WORD - 1) / WORD;
    const bool is_last = slice + 1 >= steps;
#if !A_K_MAJOR
    for (int k = 0; k < depth; k++)
      for (int row = 0; row < strips * STRIP; row += A_WIDTH) COPY(a + A_AT(row, k), load_a(batch, m0 + row, first + k));
#endif

    for (int panel = 0; panel < panels; panel++) {
      const index_t n = n0 + panel * PANEL;
#if B_PACKED
      __global const vector_t *b = (__global const vector_t *)address_b(batch, n, first);
      const index_t onwards = panel + 1 < panels ? K_WORDS : words - (is_last ? 0 : (index_t)panel * K_WORDS);
      size_t ahead = (size_t)(b + onwards * VECTORS);
      const size_t pace = min(((int)sizeof(vector_t) * VECTORS + strips - 1) / strips, LINE);
#else
      vector_t b[(DEPTH + WIDTH) * VECTORS];
#if B_K_MAJOR
      for (int column = 0; column < PANEL; column++)
        for (int k = 0; k < depth; k += B_WIDTH) {
          const b_vector_t run = load_b(batch, n + column, first + k);
          UNROLL for (int i = 0; i < B_WIDTH; i++)
            ((number_t *)b)[(k + i) * PANEL + column] = ((const number_t *)&run)[i];
        }
#else
      for (int k = 0; k < depth; k++)
        for (int column = 0; column < PANEL; column += B_WIDTH)
          *(b_vector_t *)((number_t *)b + k * PANEL + column) = load_b(batch, n + column, first + k);
#endif
#endif

      vector_t start[VECTORS];
      UNROLL for (int j = 0; j < VECTORS; j++) start[j] = 0;
#if WORD > 1 && FLIPS_A
      for (int k = 0; k < words; k++)
        UNROLL for (int j = 0; j < VECTORS; j++) MULTIPLY_ADD(start[j], FLIP, b[k * VECTORS + j]);
      UNROLL for (int j = 0; j < VECTORS; j++) start[j] = -start[j];
#endif
      for (int strip = 0; strip < strips; strip++) {
        const index_t m = m0 + strip * STRIP;
        number_t *a_strip = a + A_AT(A_K_MAJOR && COLUMNS == PANEL ? 0 : strip * STRIP, 0);
        int listed = 0;
#if A_K_MAJOR
        if (panel == 0)
          NO_UNROLL for (int k = 0; k < depth; k += A_WIDTH)
            for (int i = 0; i < STRIP; i++) COPY(a_strip + A_AT(i, k / WORD), load_a(batch, m + i, first + k));
#endif
        if (is_last) NO_UNROLL for (int i = 0; i < STRIP; i++)
          NO_UNROLL for (int j = 0; j < VECTORS; j++) FETCH_ENDS(batch, m + i, n + j * WIDTH)
        const bool wraps = strip + 1 == strips;
        NO_UNROLL for (int i = 0; i < STRIP; i++)
          NO_UNROLL for (int k = 0; k < DEPTH; k += WIDTH * WORD)
            FETCH_A(batch, (wraps ? m0 : m + STRIP) + i, first + wraps * DEPTH + k)

        vector_t sums[STRIP][VECTORS];
        FOR_EACH_SUM sums[i][j] = start[j];
        _Pragma("unroll 2") for (long k = 0; k < words; k++) {
#if B_PACKED
          PREFETCH(ahead, 2);
          ahead += pace;
#endif
          PREFETCH(lines[k], 3);
          vector_t b_row[VECTORS];
          UNROLL for (int j = 0; j < VECTORS; j++) b_row[j] = b[k * VECTORS + j];
          FOR_EACH_SUM MULTIPLY_ADD(sums[i][j], a_strip[A_AT(i, k)], b_row[j]);
        }
        total_t(*kept)[VECTORS] = totals[panel] + strip * STRIP;
        if (slice > 0) FOR_EACH_SUM kept[i][j] += AS_TOTAL(sums[i][j]);
        else FOR_EACH_SUM kept[i][j] = AS_TOTAL(sums[i][j]);
        if (is_last) NO_UNROLL for (int i = 0; i < min(STRIP, rows - strip * STRIP); i++)
          NO_UNROLL for (int j = 0; j < VECTORS; j++) store(split, batch, m + i, n + j * WIDTH, &kept[i][j]);
      }
    }
  }
}
