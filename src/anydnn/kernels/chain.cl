// Runs several small kernels in one launch, where a launch would cost more than any of them.
//
// Their groups are numbered from the first kernel's to the last's. A real group draws the next
// number, waits until the kernels before have finished, does that work, and draws again. Whatever it
// waits for has been drawn by a group that is running, so the device need not hold them all at once.

#define DRAWN (COUNTERS + DRAWN_AT)
#define FINISHED (COUNTERS + FINISHED_AT)

KERNEL(THREADS) ENTRY(PARAMETERS) {
  __local union { uint drawn; LOCAL_ARRAYS } shared __attribute__((aligned(1024)));
  PTX(RESIDENT);
  const bool leads = get_local_id(0) == 0;
  for (;;) {
    if (leads) shared.drawn = atomic_inc(DRAWN);
    barrier(CLK_LOCAL_MEM_FENCE);
    const uint number = shared.drawn;
    if (number >= NUMBERS) {
      // Each group ends on such a number. The last leaves the counters as the next launch needs them.
      if (leads && number == NUMBERS + get_num_groups(0) - 1) {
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
    RUN_BODY(number - first, (__local void *)&shared)
    barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);
    if (leads) count_one(FINISHED);
  }
}
