// From a team's fragments to memory. A team is the threads that share a tile, often the whole group.

// Eight neighbours from the upper or lower rows of the fragments (i, j) to (i, j + 3).
INLINE run_t run_in(const total_t *totals, int i, int j, int lower) {
  const run_t run = NEIGHBOURS(run_t, totals + (i * FRAGMENT_COLUMNS + j) * 4 + lower * 2);
  return DEALT ? run : AS_RUN(trade_pairs(as_int8(run)));
}

// How totals pass between groups. Each thread of a team has its own `place`, beside its neighbour's.
INLINE void set_aside(__global uint4 *place, const total_t *totals) {
  UNROLL for (int i = 0; i < TOTALS / 4; i++)
    place[i * TEAM_THREADS] = as_uint4((total4_t)(totals[4 * i], totals[4 * i + 1], totals[4 * i + 2], totals[4 * i + 3]));
}

INLINE void add_set_aside(__global const uint4 *place, total_t *totals) {
  UNROLL for (int i = 0; i < TOTALS / 4; i++) {
    const total4_t x = AS_TOTAL4(load_past_cache(place + i * TEAM_THREADS));
    totals[4 * i] += x.s0, totals[4 * i + 1] += x.s1, totals[4 * i + 2] += x.s2, totals[4 * i + 3] += x.s3;
  }
}

INLINE void await_team(uint team) {
#if TEAM_THREADS == THREADS
  barrier(CLK_LOCAL_MEM_FENCE);
#else
  asm volatile("bar.sync %0, %1;" :: "r"(3 + team), "n"(TEAM_THREADS) : "memory");  // 1 and 2 give turns.
#endif
}

// `fragment_sums` has room for each sum over each fragment's 16 rows.
INLINE void store_tile(PARAMETERS, uint group, uint warp, const total_t *totals, __local float *fragment_sums, uint team) {
  FIND_TILE(group);
  const uint lane = get_local_id(0) % 32;
  if (SUMS) await_team(team);
#ifdef LAST_ROW  // All loads come before the stores, which overwrite what they read.
  run_t results[FRAGMENT_ROWS][FRAGMENT_COLUMNS / 4][2];
  UNROLL for (int i = 0; i < FRAGMENT_ROWS; i++)
    UNROLL for (int j = 0; j < FRAGMENT_COLUMNS; j += 4)
      UNROLL for (int lower = 0; lower < 2; lower++) {
        const run_t run = run_in(totals, i, j, lower);
        const index_t row = min((index_t)ROW_OF(m0 + FRAGMENT_ROW(warp, i) + lower * 8 + lane / 4), (index_t)LAST_ROW);
        load_results(batch, row, n0 + FIRST_COLUMN(warp) + j * 8 + lane % 4 * 8, &run, results[i][j / 4] + lower);
      }
#define RUN_TO_STORE(i, j, lower) results[i][(j) / 4][lower]
#else
#define RUN_TO_STORE(i, j, lower) run_in(totals, i, j, lower)
#endif
  UNROLL for (int i = 0; i < FRAGMENT_ROWS; i++)
    UNROLL for (int j = 0; j < FRAGMENT_COLUMNS; j += 4) {
      const uint row = FRAGMENT_ROW(warp, i), column = FIRST_COLUMN(warp) + j * 8 + lane % 4 * DEAL;
      const run_t runs[2] = {RUN_TO_STORE(i, j, 0), RUN_TO_STORE(i, j, 1)};
#if SUMS
      float8 terms[2][SUMS];
      UNROLL for (int lower = 0; lower < 2; lower++)
        load_terms(batch, m0 + row + lower * 8 + lane / 4, n0 + column, runs + lower, terms[lower]);
#endif
      UNROLL for (int lower = 0; lower < 2; lower++) {
#if DEAL == 8
        store(split, batch, ROW_OF(m0 + row + lower * 8 + lane / 4), n0 + column, runs + lower);
#else
        const total4_t halves[2] = {runs[lower].lo, runs[lower].hi};
        UNROLL for (int far = 0; far < 2; far++)
          store(split, batch, ROW_OF(m0 + row + lower * 8 + lane / 4), n0 + column + far * 16, halves + far);
#endif
      }
#if SUMS
      UNROLL for (int s = 0; s < SUMS; s++)
        fragment_sums[(row / 16 * SUMS + s) * COLUMNS + column + lane / 4] = down_columns(terms[0][s] + terms[1][s]);
#endif
    }

#if SUMS
  await_team(team);
  for (uint place = warp * 32 + lane; place < ROWS / BLOCK_ROWS * COLUMNS; place += TEAM_THREADS) {
    const uint row = place / COLUMNS * BLOCK_ROWS, column = place % COLUMNS;
    float sums[SUMS];
    UNROLL for (int s = 0; s < SUMS; s++) {
      sums[s] = 0;
      UNROLL for (int i = 0; i < BLOCK_ROWS / 16; i++) sums[s] += fragment_sums[((row / 16 + i) * SUMS + s) * COLUMNS + column];
    }
    store_sums(m0 + row, n0 + column, sums);
  }
#endif
}
