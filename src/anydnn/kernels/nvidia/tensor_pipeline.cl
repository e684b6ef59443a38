// The pipeline of both tensor-core members: STAGES slices of k are in local memory or on their way.
//
// A tile so large that a multiprocessor holds only one leaves it idle while the first slices arrive.
// A PERSISTENT group therefore takes tile after tile, and asks for those slices before its epilogue.

#define AHEAD (STAGES - 1 - IN_FLIGHT)
#ifdef PREPARES_STAGES  // The next is prepared while this one's multiplication is in flight.
#define ARRIVES_EARLY IN_FLIGHT
#else
#define ARRIVES_EARLY 0
#define prepare_stage(stage)
#endif

INLINE void fetch(PARAMETERS, uint stage, index_t batch, index_t m0, index_t n0, index_t k0) {
  const uint thread = get_local_id(0), chunk = thread % 8;
  UNROLL for (uint first = 0; first < ROWS; first += THREADS / 8) {
    const uint line = first + thread / 8, to = stage + CHUNK(line, chunk);
    if (A_K_MAJOR) fetch_a(to, batch, m0 + line, k0 + chunk * (DEPTH / 8));
    else fetch_a(to, batch, m0 + line / 64 * 64 + chunk * 8, k0 + line % 64);
  }
  UNROLL for (uint first = 0; first < COLUMNS; first += THREADS / 8) {
    const uint line = first + thread / 8, to = stage + ROWS * 128 + CHUNK(line, chunk);
    if (B_K_MAJOR) fetch_b(to, batch, n0 + COLUMN_OF_LINE(line), k0 + chunk * (DEPTH / 8));
    else fetch_b(to, batch, n0 + line / 64 * 64 + chunk * 8, k0 + line % 64);
  }
}

#if MERGES_SPLITS
// Each split sets its totals aside, and the last to arrive adds them all up, always in the same
// order. That saves a launch, which at batch 1 costs more than the product.
INLINE bool merge_splits(__global uint4 *aside, __global int *counter, uint split, total_t *totals, __local int *arrived) {
  aside += get_local_id(0);
  set_aside(aside + split * (TOTALS / 4) * THREADS, totals);
  FENCE_DEVICE;
  barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);
  if (get_local_id(0) == 0) *arrived = atomic_inc(counter);
  barrier(CLK_LOCAL_MEM_FENCE);
  if (*arrived != SPLITS - 1) return false;
  FENCE_DEVICE;
  if (get_local_id(0) == 0) *counter = 0;
  UNROLL for (int i = 0; i < TOTALS; i++) totals[i] = 0;
  UNROLL for (int part = 0; part < SPLITS; part++) add_set_aside(aside + part * (TOTALS / 4) * THREADS, totals);
  return true;
}
#endif

INLINE void fetch_first_slices(PARAMETERS, uint base, uint group) {
  FIND_TILE(group);
  UNROLL for (int slice = 0; slice < AHEAD; slice++) {
    if (slice < steps) fetch(ARGUMENTS, base + slice * STAGE_BYTES, batch, m0, n0, k0 + slice * DEPTH);
    COMMIT_COPIES;
  }
}

INLINE void await_stage(uint stage) {
  AWAIT_COPIES(AHEAD - 1);
  prepare_stage(stage);
  publish_stage();
  barrier(CLK_LOCAL_MEM_FENCE);
}

INLINE void compute_tile(PARAMETERS, __local int *stages, uint group) {
  const uint base = LOCAL_ADDRESS(stages), warp = get_local_id(0) / 32;
  FIND_TILE(group);
  total_t totals[PARTS * TOTALS];
  UNROLL for (int i = 0; i < PARTS * TOTALS; i++) totals[i] = 0;

  uint present = 0, coming = AHEAD;
  if (ARRIVES_EARLY) await_stage(base);
  _Pragma("unroll 1") for (int slice = 0; slice < steps; slice++) {
    const uint next = present + 1 == STAGES ? 0 : present + 1;
    if (!ARRIVES_EARLY) await_stage(base + present * STAGE_BYTES);
    start_multiplying(base + present * STAGE_BYTES, base + present * STAGE_BYTES + ROWS * 128, totals);
    if (slice + AHEAD < steps)
      fetch(ARGUMENTS, base + coming * STAGE_BYTES, batch, m0, n0, k0 + (index_t)(slice + AHEAD) * DEPTH);
    COMMIT_COPIES;
    if (ARRIVES_EARLY && slice + 1 < steps) await_stage(base + next * STAGE_BYTES);
    finish_multiplying(base + present * STAGE_BYTES, totals);
    present = next;
    coming = coming + 1 == STAGES ? 0 : coming + 1;
  }
  drain(totals);
#if PARTS > 1
  scale_back(ARGUMENTS, batch, m0, n0, k0, steps, warp, totals);
#endif

#if PERSISTENT
  barrier(CLK_LOCAL_MEM_FENCE);
  if (group + PERSISTENT < TILES) fetch_first_slices(ARGUMENTS, base, group + PERSISTENT);
#elif MERGES_SPLITS
  __global uint4 *aside = (__global uint4 *)ASIDE + (size_t)tile * SPLITS * (TOTALS / 4) * THREADS;
  if (!merge_splits(aside, COUNTERS + tile, split, totals, stages)) return;
#endif

  // The stages make way for the sums.
  store_tile(ARGUMENTS, group, warp, totals, (__local float *)stages, 0);
}

INLINE void run_group(PARAMETERS, size_t group_id, size_t groups, __local int *stages) {
  KEEP_RESIDENT(RESIDENT);
  uint group = group_id;
  fetch_first_slices(ARGUMENTS, LOCAL_ADDRESS(stages), group);
#if PERSISTENT
  _Pragma("unroll 1") for (; group < TILES; group += PERSISTENT)
#endif
    compute_tile(ARGUMENTS, stages, group);
}
