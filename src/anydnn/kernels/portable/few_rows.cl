// A few rows times weights, for any GPU, in OpenCL C 1.2 alone.
//
// A group takes COLUMNS of the weights, all the way down. A thread takes four of them, and every
// DOWN-th run of 8 terms. With 4-bit codes that is one load of 16 bytes, and neighbouring threads
// read neighbouring loads. The threads' sums meet in local memory, in a fixed order.

#define ACROSS (COLUMNS / 4)
#define DOWN (THREADS / ACROSS)
#define FOR_EACH_SUM UNROLL for (int i = 0; i < ROWS; i++) UNROLL for (int p = 0; p < PRODUCTS; p++)

// Every thread gets the same bits. It takes THREADS + 16 words, and leaves them free.
INLINE float sum_of_group(float4 own, int thread, __local float *words) {
  words[thread] = own.s0 + own.s1 + own.s2 + own.s3;
  barrier(CLK_LOCAL_MEM_FENCE);
  float sum = 0;
  if (thread < 16) {
    for (int other = thread; other < THREADS; other += 16) sum += words[other];
    words[THREADS + thread] = sum;
  }
  barrier(CLK_LOCAL_MEM_FENCE);
  sum = 0;
  UNROLL for (int other = 0; other < 16; other++) sum += words[THREADS + other];
  barrier(CLK_LOCAL_MEM_FENCE);
  return sum;
}

#define LOCAL_MEMORY(ARRAY) ARRAY(float4, partial, [AT_ONCE * PRODUCTS][THREADS])
INLINE void run_group(PARAMETERS, size_t group_id, size_t groups, __local float4 (*partial)[THREADS]) {
  FIND_TILE(group_id);
  const int thread = get_local_id(0), across = thread % ACROSS, down = thread / ACROSS;
  const index_t n = n0 + across * 4;
  const bool is_whole = n < WHOLE_COLUMNS;
  float4 totals[ROWS][PRODUCTS], b[PRODUCTS];
  FOR_EACH_SUM totals[i][p] = 0;

  float row_sums[ROWS][ROW_SUMS + !ROW_SUMS] = {{0}};
#if ROW_SUMS
  UNROLL for (int i = 0; i < ROWS; i++)
    UNROLL for (int s = 0; s < ROW_SUMS; s++) {
      float4 sum = 0, terms[ROW_SUMS];
      for (index_t k = thread * 4; k < K; k += THREADS * 4) {
        load_terms(batch, m0 + i, k, row_sums[i], terms);
        sum += terms[s];
      }
      row_sums[i][s] = sum_of_group(sum, thread, (__local float *)partial);
    }
#endif

  if (is_whole) {
    // Unrolled, so that several loads are on their way at once.
    UNROLL_STEPS for (index_t step = down; step < WHOLE_STEPS; step += DOWN) {
      float4 sums[ROWS][PRODUCTS];
      FOR_EACH_SUM sums[i][p] = 0;
      UNROLL for (int term = 0; term < RUN; term += 4) {
        float4 a[ROWS];
        UNROLL for (int i = 0; i < ROWS; i++) load_a(batch, m0 + i, step * RUN + term, row_sums[i], a + i);
#define ADD_TERM(t) load_factors(batch, n, step, 0, term + t, b); FOR_EACH_SUM sums[i][p] += a[i].s##t * b[p];
        ADD_TERM(0) ADD_TERM(1) ADD_TERM(2) ADD_TERM(3)
      }
      load_scales(batch, n, step, b);
      FOR_EACH_SUM totals[i][p] += sums[i][p] * b[p];
    }
  }
  // What is left at the edges goes term by term.
  if (WHOLE_STEPS * RUN < K || WHOLE_COLUMNS < N)
    for (index_t k = (is_whole ? WHOLE_STEPS * RUN : 0) + down; k < K; k += DOWN) {
      load_edge(batch, n, k, b);
      float a[ROWS];
      UNROLL for (int i = 0; i < ROWS; i++) load_one(batch, m0 + i, k, row_sums[i], a + i);
      FOR_EACH_SUM totals[i][p] += a[i] * b[p];
    }

  UNROLL for (int top = 0; top < ROWS; top += AT_ONCE) {
    if (top) barrier(CLK_LOCAL_MEM_FENCE);
    FOR_EACH_SUM if (i >= top && i < top + AT_ONCE) partial[(i - top) * PRODUCTS + p][thread] = totals[i][p];
    barrier(CLK_LOCAL_MEM_FENCE);
    if (down < AT_ONCE && top + down < ROWS) {
      UNROLL for (int p = 0; p < PRODUCTS; p++) {
        b[p] = 0;
        for (int other = across; other < THREADS; other += ACROSS) b[p] += partial[down * PRODUCTS + p][other];
      }
      store(0, batch, m0 + top + down, n, b);
    }
  }
}
