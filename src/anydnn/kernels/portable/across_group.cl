#define SYNCHRONIZED(statement) barrier(CLK_LOCAL_MEM_FENCE), statement, barrier(CLK_LOCAL_MEM_FENCE)

// Gives every thread the sums, or the greatest, of all threads' numbers, combined 16 at a time.
INLINE void across_group(bool is_sum, float *numbers, int count, __local float *shared) {
  const int thread = get_local_id(0);
  UNROLL for (int stride = 1; stride < THREADS; stride *= 16) {
    const int peers = THREADS / stride < 16 ? THREADS / stride : 16;
    barrier(CLK_LOCAL_MEM_FENCE);
    UNROLL for (int n = 0; n < count; n++) shared[n * THREADS + thread] = numbers[n];
    barrier(CLK_LOCAL_MEM_FENCE);
    UNROLL for (int n = 0; n < count; n++) {
      __local const float *peer = shared + n * THREADS + thread - thread / stride % peers * stride;
      float all = peer[0];
      for (int j = 1; j < peers; j++) all = is_sum ? all + peer[j * stride] : fmax(all, peer[j * stride]);
      numbers[n] = all;
    }
  }
}
