// Intel's compiler makes one dp4a of this. Its built-in for that has changed between versions.

#define BYTE(word, n, is_signed) ((is_signed) ? (int)as_char4(word).s##n : (int)as_uchar4(word).s##n)
#define TERM(n) BYTE(a[0], n, A_IS_SIGNED) * BYTE(b[0], n, B_IS_SIGNED)

INLINE void multiply(total_t *t, const uint *a, const uint *b) { t[0] = t[0] + TERM(0) + TERM(1) + TERM(2) + TERM(3); }
