// A thread for each element of the tile, and a slice of each operand in local memory.

#define LOCAL_MEMORY(ARRAY) ARRAY(float, a, [ROWS * DEPTH]) ARRAY(float, b, [COLUMNS * DEPTH])
INLINE void run_group(PARAMETERS, size_t group_id, size_t groups, __local float *a, __local float *b) {
  FIND_TILE(group_id);
  const int thread = get_local_id(0), row = thread / COLUMNS, column = thread % COLUMNS;
  float total = ERROR;
  for (int slice = 0; slice < steps; slice++) {
    const index_t k = k0 + slice * DEPTH + thread % DEPTH;
    barrier(CLK_LOCAL_MEM_FENCE);
    a[thread] = load_a(batch, m0 + thread / DEPTH, k);
    if (thread < COLUMNS * DEPTH) b[thread] = load_b(batch, n0 + thread / DEPTH, k);
    barrier(CLK_LOCAL_MEM_FENCE);
    for (int i = 0; i < DEPTH; i++) total += a[row * DEPTH + i] * b[column * DEPTH + i];
  }
  store(split, batch, m0 + row, n0 + column, &total);
}
