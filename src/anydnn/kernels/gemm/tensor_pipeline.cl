// The pipeline of both tensor-core members: STAGES slices of k are in local memory or on their way.

#define AHEAD (STAGES - 1 - IN_FLIGHT)

#if MERGES_SPLITS
// Each split sets its totals aside, and the last to arrive adds them all up, always in the same
// order. That saves a launch, which at batch 1 costs more than the product.
INLINE bool merge_splits(__global float4 *aside, __global int *counter, uint split, float *totals, __local int *arrived) {
  aside += get_local_id(0);
  UNROLL for (int i = 0; i < TOTALS / 4; i++)
    aside[(split * (TOTALS / 4) + i) * THREADS] =
        (float4)(totals[4 * i], totals[4 * i + 1], totals[4 * i + 2], totals[4 * i + 3]);
  PTX("fence.acq_rel.gpu;");
  barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);
  if (get_local_id(0) == 0) *arrived = atomic_inc(counter);
  barrier(CLK_LOCAL_MEM_FENCE);
  if (*arrived != SPLITS - 1) return false;
  PTX("fence.acq_rel.gpu;");
  if (get_local_id(0) == 0) *counter = 0;
  UNROLL for (int i = 0; i < TOTALS; i++) totals[i] = 0;
  UNROLL for (int part = 0; part < SPLITS; part++)
    UNROLL for (int i = 0; i < TOTALS / 4; i++) {
      float a, b, c, d;
      asm volatile("ld.global.cg.v4.f32 {%0, %1, %2, %3}, [%4];"
                   : "=f"(a), "=f"(b), "=f"(c), "=f"(d) : "l"(aside + (part * (TOTALS / 4) + i) * THREADS) : "memory");
      totals[4 * i] += a, totals[4 * i + 1] += b, totals[4 * i + 2] += c, totals[4 * i + 3] += d;
    }
  return true;
}
#endif

KERNEL(THREADS) ENTRY(PARAMETERS) {
  // Declared here, not passed in: only so does the driver allow more than 48 KB.
  __local int stages[LOCAL_BYTES / 4] __attribute__((aligned(1024)));
  const uint base = (uint)(size_t)stages, lane = get_local_id(0) % 32, warp = get_local_id(0) / 32;
  FIND_TILE;
  float totals[TOTALS];
  UNROLL for (int i = 0; i < TOTALS; i++) totals[i] = 0;

  UNROLL for (int slice = 0; slice < AHEAD; slice++) {
    if (slice < steps) fetch(ARGUMENTS, base + slice * STAGE_BYTES, batch, m0, n0, k0 + slice * DEPTH);
    PTX("cp.async.commit_group;");
  }
  uint present = 0, coming = AHEAD;
  _Pragma("unroll 1") for (int slice = 0; slice < steps; slice++) {
    asm volatile("cp.async.wait_group %0;" :: "n"(AHEAD - 1) : "memory");
    publish_stage();
    barrier(CLK_LOCAL_MEM_FENCE);
    start_multiplying(base + present * STAGE_BYTES, totals);
    if (slice + AHEAD < steps)
      fetch(ARGUMENTS, base + coming * STAGE_BYTES, batch, m0, n0, k0 + (index_t)(slice + AHEAD) * DEPTH);
    PTX("cp.async.commit_group;");
    finish_multiplying(base + present * STAGE_BYTES, totals);
    present = present + 1 == STAGES ? 0 : present + 1;
    coming = coming + 1 == STAGES ? 0 : coming + 1;
  }
  drain(totals);

#if MERGES_SPLITS
  __global float4 *aside = (__global float4 *)ASIDE + (size_t)tile * SPLITS * (TOTALS / 4) * THREADS;
  if (!merge_splits(aside, COUNTERS + tile, split, totals, stages)) return;
#endif

  UNROLL for (int i = 0; i < FRAGMENT_ROWS; i++)
    UNROLL for (int lower = 0; lower < 2; lower++) {
      const index_t m = m0 + FRAGMENT_ROW(warp, i) + lower * 8 + lane / 4, n = n0 + FIRST_COLUMN(warp);
      UNROLL for (int j = 0; j < FRAGMENT_COLUMNS; j += B_K_MAJOR ? 4 : 1) {
        const float *t = totals + (i * FRAGMENT_COLUMNS + j) * 4 + lower * 2;
#if B_K_MAJOR
        const float8 run = (float8)(t[0], t[1], t[4], t[5], t[8], t[9], t[12], t[13]);
        store(split, batch, m, n + j * 8 + lane % 4 * 8, &run);
#else
        const float2 run = (float2)(t[0], t[1]);
        store(split, batch, m, n + j * 8 + lane % 4 * 2, &run);
#endif
      }
    }
}
