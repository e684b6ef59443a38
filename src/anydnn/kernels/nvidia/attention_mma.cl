// Attention's two products with mma.sync, for NVIDIA GPUs from sm_80.

// The spare chunk keeps ldmatrix free of bank conflicts.
#define PITCH(length) (2 * (length) + 16)
#define PLACE(lines, length, line, at) ((line) * PITCH(length) + 2 * (at))
#define ALIGNMENT 128

INLINE void publish_stage(void) {}
INLINE void start_products(float *products, uint left, uint right) {}

INLINE void finish_products(float *products, uint left, uint right, int runs) {
  const uint lane = get_local_id(0) % 32, warp = get_local_id(0) / 32;
  UNROLL for (int i = 0; i < STEP / 2; i++) products[i] = 0;
  UNROLL for (uint k = 0; k < DEPTH; k += 16) {
    const uint4 a = load_blocks(left + (warp * 16 + lane % 16) * PITCH(DEPTH) + 2 * k + lane / 16 * 16, false);
    UNROLL for (uint n = 0; n < STEP; n += 16)
      if (n < runs * 32) {
        const uint line = n + lane / 16 * 8 + lane % 8;
        const uint4 b = load_blocks(right + line * PITCH(DEPTH) + 2 * k + lane / 8 % 2 * 16, false);
        multiply_fragment(products + n / 2, a, b.lo);
        multiply_fragment(products + n / 2 + 4, a, b.hi);
      }
  }
}

// `weights` has a fragment for each 16 columns.
INLINE void add_weighted(float *totals, uint4 *weights, uint values, int runs) {
  const uint lane = get_local_id(0) % 32;
  UNROLL for (uint k = 0; k < STEP / 16; k++)
    if (k < runs * 2)
      UNROLL for (uint n = 0; n < FEATURES; n += 16) {
        const uint4 b = load_blocks(values + (k * 16 + lane % 16) * PITCH(FEATURES) + 2 * n + lane / 16 * 16, true);
        multiply_fragment(totals + n / 2, weights[k], b.lo);
        multiply_fragment(totals + n / 2 + 4, weights[k], b.hi);
      }
}
