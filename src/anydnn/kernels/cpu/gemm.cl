// Matrix product for CPU drivers. A group is one thread, which works in explicit vectors.
//
// A slice of A is read in place, as rows or as runs, or else copied once, a strip at a time. One panel
// of B stays in the first-level cache while every strip passes over it. Weights already lie in such
// panels. Meanwhile the next panel is sent for, and in the last slice what the strip's epilogue will touch.

#define PANEL (VECTORS * WIDTH)
#define WORDS (DEPTH / WORD)
#define K_WORDS ((K + WORD - 1) / WORD)
#define NO_UNROLL _Pragma("unroll 1")
#define STORES (PANEL / STORE_WIDTH)
#define ROW_OF(at) (m + (int)(at / STORES))
#define COLUMN_OF(at) (n + (int)(at % STORES) * STORE_WIDTH)
#define LINE 64
#define FETCH(number, address)                                                                     \
  list_lines(lines + number * EIGHTS, address(batch, m, n), address(batch, m + 1, n), address(batch, m, n + WIDTH));

#if WORD > 1
// One operand must be signed and the other not. Else the top bits of A are flipped, and what that
// adds to each column is taken away first.
#define FLIP (FLIPS_A ? 0x80808080 : 0)
#define COPY(to, x) (*(uchar16 *)(to) = convert_uchar16(x) ^ (uchar)FLIP)
#else
#define COPY(to, x) (*(a_vector_t *)(to) = x)
#endif

INLINE void run_group(PARAMETERS, size_t group_id, size_t groups) {
  FIND_TILE(group_id);
  const int rows = min((index_t)ROWS, M - m0), strips = (rows + STRIP - 1) / STRIP;
  const int panels = (min((index_t)COLUMNS, N - n0) + PANEL - 1) / PANEL;
#if A_IN_RUNS
  ulong8 places[WORDS / A_RUN + 2];
#elif !A_IN_PLACE
  number_t a[A_PITCH * (A_K_MAJOR ? MOST_ROWS : DEPTH)] __attribute__((aligned(128)));
#endif
  total_t totals[COLUMNS / PANEL][MOST_ROWS * VECTORS];
  ulong8 lines[(WORDS + 7) / 8 + FETCHES * EIGHTS];
  clear_lines(lines, (WORDS + 7) / 8);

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
      const size_t ahead = (size_t)(b + onwards * VECTORS);
      const size_t pace = min(((int)sizeof(vector_t) * VECTORS + strips - 1) / strips, LINE);
#else
      const size_t ahead = 0, pace = 0;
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
#if FLIPS_A
      for (int k = 0; k < words; k++)
        UNROLL for (int j = 0; j < VECTORS; j++) MULTIPLY_ADD(start[j], FLIP, b[k * VECTORS + j]);
      UNROLL for (int j = 0; j < VECTORS; j++) start[j] = -start[j];
#endif
      for (int strip = 0; strip < strips; strip++) {
        const index_t m = m0 + strip * STRIP;
#if A_IN_RUNS
        const int first_run = A_RUN - (int)(first / WORD % A_RUN);
#define A_STRIP (const ulong *)places, first_run, A_RUN
        NO_UNROLL for (int n = 0, k = 0; k < words; k = first_run + A_RUN * n++) {
          const long8 place = place_a(batch, m, first + k * WORD, 0);
          places[n] = select((size_t)A_START + as_ulong8(place) * sizeof(*A_START), (ulong8)((size_t)ZEROS), place < 0);
        }
#elif A_IN_PLACE
#define A_STRIP (__global const number_t *)address_a(batch, m, first), A_STRIDE * A_WIDTH, M - m
#else
#define A_STRIP a_strip
        number_t *a_strip = a + A_AT(A_K_MAJOR && COLUMNS == PANEL ? 0 : strip * STRIP, 0);
#ifdef A_STRIDE
        if (panel == 0)
          copy_rows((a_vector_t *)a_strip, A_PITCH / A_WIDTH, (__global const a_vector_t *)address_a(batch, m, first),
                    A_STRIDE, M - m, STRIP, (depth + A_WIDTH - 1) / A_WIDTH);
#elif A_K_MAJOR
        if (panel == 0)
          NO_UNROLL for (int k = 0; k < depth; k += A_WIDTH)
            UNROLL_COPY for (int i = 0; i < STRIP; i++) COPY(a_strip + A_AT(i, k / WORD), load_a(batch, m + i, first + k));
#endif
#endif
        if (is_last) { FETCH_ENDS }
        total_t *kept = totals[panel] + strip * STRIP * VECTORS;
        multiply_strip(kept, slice > 0, start, A_STRIP, b, words, (ulong *)lines, ahead + strip * WORDS * pace, pace);
#if !STORES_COLUMNS
        if (is_last) NO_UNROLL for (uint at = 0; at < min(STRIP, rows - strip * STRIP) * STORES; at++)
          store(split, batch, ROW_OF(at), COLUMN_OF(at), (const stored_t *)kept + at);
#endif
      }
#if STORES_COLUMNS
      if (is_last) NO_UNROLL for (int column = 0; column < min((index_t)PANEL, N - n); column++)
        NO_UNROLL for (int row = 0; row < rows; row += WIDTH) {
          const total_number_t *top = (const total_number_t *)totals[panel] + row * PANEL + column;
          total_t down;
          UNROLL for (int i = 0; i < WIDTH; i++) ((total_number_t *)&down)[i] = top[i * PANEL];
          store(split, batch, m0 + row, n + column, &down);
        }
#endif
    }
  }
}
