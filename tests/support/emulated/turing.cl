// From the PTX manual's fragments for mma.m16n8k8 and mma.m8n8k16. It takes the real file's place,
// since no macro can stand for inline PTX. Four lanes share a row of A or a column of B, a word
// each. Total i of lane l is in row l / 4 + 8 * (i / 2) and column 2 * (l % 4) + i % 2.

#define TYPE(is_signed) (ITEM_BYTES == 2 ? 'h' : (is_signed) ? 's' : 'u')

#define total_of OWN(total_of)
CALLED total_t total_of(uint a, uint b, int i) {
  float sum = 0;
  LOOP (int w = 0; w < 4; w++)
    sum += dot_of_words(IN_LANE(a, LANE / 4 * 4 + w), TYPE(A_IS_SIGNED),
                        IN_LANE(b, (2 * (LANE % 4) + i % 2) * 4 + w), TYPE(B_IS_SIGNED));
  return sum;
}

INLINE void multiply(total_t *t, const uint *a, const uint *b) {
  UNROLL for (int i = 0; i < 2 * ITEM_BYTES; i++) t[i] += total_of(a[i / 2], b[0], i);
}
