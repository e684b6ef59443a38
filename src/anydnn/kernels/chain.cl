// Runs several small kernels in one launch, where a launch would cost more than any of them.
//
// Their groups are numbered from the first kernel's to the last's. A real group draws the next
// number, waits until the kernels before have finished, does that work, and draws again. Whatever it
// waits for has been drawn by a group that is running, so the device need not hold them all at once.
//
// The target's header defines count_one, await_count, prefetch_line and KEEP_RESIDENT.

#define DRAWN (COUNTERS + DRAWN_AT)
#define FINISHED (COUNTERS + FINISHED_AT)

typedef union { uint drawn; LINKS_ARRAYS } shared_t;
#define LOCAL_MEMORY(ARRAY) ARRAY(shared_t, shared, [1] ALIGNED(1024))

INLINE void run_group(PARAMETERS, size_t group_id, size_t real_groups, __local shared_t *shared) {
  KEEP_RESIDENT(1);
  const bool leads = get_local_id(0) == 0;
  for (;;) {
    if (leads) shared->drawn = atomic_inc(DRAWN);
    barrier(CLK_LOCAL_MEM_FENCE);
    const uint number = shared->drawn;
    if (number >= NUMBERS) {
      // Each group ends on such a number. The last leaves the counters as the next launch needs them.
      if (leads && number == NUMBERS + real_groups - 1) {
        await_count(FINISHED, NUMBERS);
        *DRAWN = *FINISHED = 0;
      }
      return;
    }

    uint body, first, groups, weight_bytes;
    __global uchar *buffers[MOST_BUFFERS], *weights;
    int sizes[MOST_SIZES];
    FIND_KERNEL
    // The weights of the kernel after this one start on their way into the cache.
    _Pragma("unroll 1")
    for (uint at = ((number - first) * THREADS + get_local_id(0)) * 128; at < weight_bytes; at += groups * THREADS * 128)
      prefetch_line(weights + at);

    if (leads) await_count(FINISHED, first);
    barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);
    RUN_BODY(number - first, shared)
    barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);
    if (leads) count_one(FINISHED);
  }
}
