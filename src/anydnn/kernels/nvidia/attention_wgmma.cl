// Attention's two products with wgmma, for NVIDIA's sm_90. Four warps multiply their 64 rows
// together, so local memory is read a quarter as often as with mma.sync. A multiprocessor holds
// several such teams, and the tensor cores serve one while the others take their exponentials.
//
// For each 64 of its length, an operand has swizzled lines of 128 bytes, as in tensor_tiles.cl.

#define PITCH(length) (2 * (length))
#define PLACE(lines, length, line, at) ((at) / 64 * (lines) * 128 + (line) * 128 + (((at) % 64 / 8 ^ (line) % 8) << 4))
#define ALIGNMENT 1024

// Keeps the compiler from moving a register's reads and writes past this point.
#define PIN(numbers, count) UNROLL for (int i = 0; i < (count); i++) asm volatile("" : "+f"((numbers)[i]) :: "memory")
#define AWAIT_PRODUCTS PTX("//HOPPER wgmma.wait_group.sync.aligned 0;")

INLINE void start_products(float *products, uint left, uint right) {
  left += get_local_id(0) / 128 * 64 * 128;
  PTX("//HOPPER wgmma.fence.sync.aligned;");
  SET_PRODUCTS(products, describe(left, true, 0), describe(right, true, 0));
  UNROLL for (uint k = 16; k < DEPTH; k += 16)
    ADD_PRODUCTS(products, describe(left + k / 64 * ROWS * 128, true, k % 64), describe(right + k / 64 * STEP * 128, true, k % 64));
  PTX("//HOPPER wgmma.commit_group.sync.aligned;");
}

INLINE void finish_products(float *products, uint left, uint right, int runs) {
  AWAIT_PRODUCTS;
  PIN(products, STEP / 2);
}

// `weights` has a fragment for each 16 columns.
INLINE void add_weighted(float *totals, uint4 *weights, uint values, int runs) {
  PIN(totals, FEATURES / 2);
  PTX("//HOPPER wgmma.fence.sync.aligned;");
  UNROLL for (uint k = 0; k < STEP / 16; k++)
    if (k < runs * 2)
      UNROLL for (uint n = 0; n < FEATURES; n += 64)
        ADD_WEIGHTED((totals + n / 2), weights[k], describe(values + n / 64 * STEP * 128, false, 16 * k));
  PTX("//HOPPER wgmma.commit_group.sync.aligned;");
  AWAIT_PRODUCTS;
  PIN(totals, FEATURES / 2);
}
