// The tensor cores' instructions of sm_75, for the common template.

#if A_IS_SIGNED
#define A_TYPE "s8"
#else
#define A_TYPE "u8"
#endif
#if B_IS_SIGNED
#define B_TYPE "s8"
#else
#define B_TYPE "u8"
#endif

INLINE void multiply(total_t *t, const uint *a, const uint *b) {
#if ITEM_BYTES == 1
  asm volatile("mma.sync.aligned.m8n8k16.row.col.s32." A_TYPE "." B_TYPE ".s32 {%0, %1}, {%2}, {%3}, {%0, %1};"
      : "+r"(t[0]), "+r"(t[1]) : "r"(a[0]), "r"(b[0]));
#else
  asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
      : "+f"(t[0]), "+f"(t[1]), "+f"(t[2]), "+f"(t[3]) : "r"(a[0]), "r"(a[1]), "r"(b[0]));
#endif
}
