// Multiplies a stage with mma.sync, for NVIDIA GPUs from sm_80. Each warp owns a block of the tile,
// as fragments of 16 x 8.

#define WARPS_ACROSS (COLUMNS / 8 / FRAGMENT_COLUMNS)
#define FRAGMENT_ROW(warp, i) (((warp) / WARPS_ACROSS * FRAGMENT_ROWS + (i)) * 16)
#define FIRST_COLUMN(warp) ((warp) % WARPS_ACROSS * FRAGMENT_COLUMNS * 8)

// Each eighth of the warp points at the lines of the block of 8 x 8 at its (outer, k).
INLINE uint4 blocks_at(uint operand, bool k_major, uint outer, uint k) {
  const uint line = get_local_id(0) % 8;
  const uint place = k_major ? CHUNK(outer + line, k / 8) : CHUNK(outer / 64 * 64 + k + line, outer % 64 / 8);
  const uint4 blocks = load_blocks(operand + place, !k_major);
  return DEPTH == 32 ? to_tf32(blocks) : blocks;
}

INLINE void publish_stage(void) {}
INLINE void start_multiplying(uint a, uint b, total_t *totals) {}
INLINE void drain(total_t *totals) {}

INLINE void finish_multiplying(uint stage, total_t *totals) {
  const uint warp = get_local_id(0) / 32, low = get_local_id(0) / 8 % 2 * 8, high = get_local_id(0) / 16 % 2 * 8;
  UNROLL for (uint k = 0; k < 64; k += 16) {
    uint4 a[FRAGMENT_ROWS];
    UNROLL for (int i = 0; i < FRAGMENT_ROWS; i++)
      a[i] = blocks_at(stage, A_K_MAJOR, FRAGMENT_ROW(warp, i) + low, k + high);
    UNROLL for (int j = 0; j < FRAGMENT_COLUMNS; j += 2) {
      const uint4 b = blocks_at(stage + ROWS * 128, B_K_MAJOR, FIRST_COLUMN(warp) + j * 8 + high, k + low);
      UNROLL for (int i = 0; i < FRAGMENT_ROWS; i++) {
        multiply_fragment(totals + (i * FRAGMENT_COLUMNS + j) * 4, a[i], b.lo);
        multiply_fragment(totals + (i * FRAGMENT_COLUMNS + j + 1) * 4, a[i], b.hi);
      }
    }
  }
}
