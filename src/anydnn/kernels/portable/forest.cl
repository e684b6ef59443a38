// A group takes ROWS rows through one grove, ROUND trees at a time. First its threads descend, and
// note the leaves that they reach. Then they combine those in the order of the trees, so that a
// tie between classes falls alike on every device and in every batch.
//
// A descent is a chain of dependent loads, so each thread keeps ABREAST of them going. Neighbouring
// threads take neighbouring rows down the same trees, whose upper nodes they read together.

#if STAGED
#define KEY(row, column) keys[(column) * ROWS + (row)]
#else
#define KEY(row, column) load_key(first_row + (row), column)
#endif

#define LOCAL_MEMORY(ARRAY)                                                                        \
  ARRAY(key_t, keys, [STAGED ? STAGED * ROWS : 1])                                                 \
  ARRAY(int, reached, [ROUND * ROWS]) ARRAY(term_t, totals, [WIDTH * ROWS])
INLINE void run_group(PARAMETERS, size_t group_id, size_t groups, __local key_t *keys,
                      __local int *reached, __local term_t *totals) {
  const int thread = get_local_id(0);
  const index_t grove = group_id % GROVES, first_row = group_id / GROVES * ROWS;
  const int rows = min((index_t)ROWS, (index_t)ALL_ROWS - first_row);

#if STAGED
  for (int i = thread; i < rows * STAGED; i += THREADS)
    KEY(i / STAGED, i % STAGED) = load_key(first_row + i / STAGED, i % STAGED);
#endif
  for (int cell = thread; cell < rows * WIDTH; cell += THREADS) totals[cell] = identity(0);
  barrier(CLK_LOCAL_MEM_FENCE);

  for (index_t first = 0; first < TREES; first += ROUND) {
    const int trees = min((index_t)ROUND, (index_t)TREES - first);
    for (int row = thread % ROW_THREADS; row < rows; row += ROW_THREADS) {
      const int tree = thread / ROW_THREADS * ABREAST;
      int at[ABREAST], all_ended = -1;
      UNROLL for (int i = 0; i < ABREAST; i++) {
        at[i] = tree + i < trees ? load_root(grove, first + tree + i) : -1;
        all_ended &= at[i];
      }
      while (all_ended >= 0) {
        all_ended = -1;
        // One that has ended reads the first node in vain, which is cheaper than a branch.
        UNROLL for (int i = 0; i < ABREAST; i++) {
          const int ended = at[i] >> 31;
          const node_t node = load_node(at[i] & ~ended, 0);
          const int low = -(KEY(row, (int)node.s0) <= node.s1);
          at[i] = bitselect(bitselect((int)node.s3, (int)node.s2, low), at[i], ended);
          all_ended &= at[i];
        }
      }
      UNROLL for (int i = 0; i < ABREAST; i++) reached[(tree + i) * ROWS + row] = ~at[i];
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    for (int cell = thread; cell < rows * WIDTH; cell += THREADS) {
      term_t total = totals[cell];
      _Pragma("unroll 8") for (int tree = 0; tree < trees; tree++)
        total = combine(0, total, load_leaf(reached[tree * ROWS + cell / WIDTH], cell % WIDTH));
      totals[cell] = total;
    }
    // Here, and not at the loop's head, or PoCL fails to cut the kernel at its barriers.
    barrier(CLK_LOCAL_MEM_FENCE);
  }

  for (int cell = thread; cell < rows * WIDTH; cell += THREADS) {
    const term_t total = totals[cell];
    store(first_row + cell / WIDTH, grove * WIDTH + cell % WIDTH, &total);
  }
}
