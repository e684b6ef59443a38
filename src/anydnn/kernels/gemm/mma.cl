// Multiplies a stage with mma.sync, for NVIDIA GPUs from sm_80. Each warp owns a block of the tile,
// as fragments of 16 x 8.

#define WARPS_ACROSS (COLUMNS / 8 / FRAGMENT_COLUMNS)
#define FRAGMENT_ROW(warp, i) (((warp) / WARPS_ACROSS * FRAGMENT_ROWS + (i)) * 16)
#define FIRST_COLUMN(warp) ((warp) % WARPS_ACROSS * FRAGMENT_COLUMNS * 8)

// Four blocks of 8 x 8. Each eighth of the warp points at the lines of the block at its (outer, k).
INLINE uint4 load_blocks(uint operand, bool k_major, uint outer, uint k) {
  const uint line = get_local_id(0) % 8;
  uint a, b, c, d;
  if (k_major)
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(a), "=r"(b), "=r"(c), "=r"(d) : "r"(operand + CHUNK(outer + line, k / 8)) : "memory");
  else
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(a), "=r"(b), "=r"(c), "=r"(d)
                 : "r"(operand + CHUNK(outer / 64 * 64 + k + line, outer % 64 / 8)) : "memory");
  return (uint4)(a, b, c, d);
}

INLINE void multiply_fragment(float *total, uint4 a, uint2 b) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32." PTX_TYPE "." PTX_TYPE ".f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(total[0]), "+f"(total[1]), "+f"(total[2]), "+f"(total[3])
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y));
}

INLINE void publish_stage(void) {}
INLINE void start_multiplying(uint stage, float *totals) {}
INLINE void drain(float *totals) {}

INLINE void finish_multiplying(uint stage, float *totals) {
  const uint warp = get_local_id(0) / 32, low = get_local_id(0) / 8 % 2 * 8, high = get_local_id(0) / 16 % 2 * 8;
  UNROLL for (uint k = 0; k < 64; k += 16) {
    uint4 a[FRAGMENT_ROWS];
    UNROLL for (int i = 0; i < FRAGMENT_ROWS; i++)
      a[i] = load_blocks(stage, A_K_MAJOR, FRAGMENT_ROW(warp, i) + low, k + high);
    UNROLL for (int j = 0; j < FRAGMENT_COLUMNS; j += 2) {
      const uint4 b = load_blocks(stage + ROWS * 128, B_K_MAJOR, FIRST_COLUMN(warp) + j * 8 + high, k + low);
      UNROLL for (int i = 0; i < FRAGMENT_ROWS; i++) {
        multiply_fragment(totals + (i * FRAGMENT_COLUMNS + j) * 4, a[i], b.lo);
        multiply_fragment(totals + (i * FRAGMENT_COLUMNS + j + 1) * 4, a[i], b.hi);
      }
    }
  }
}
