// Multiplies a stage with wgmma, for NVIDIA's sm_90. Four warps own 64 whole rows of the tile at a
// time, and the tensor cores read local memory by themselves while the warps fetch the next stage.
//
// The driver compiles for a target that lacks wgmma, so these instructions are written as PTX
// comments, which the runtime uncovers when it retargets the PTX.

#define FRAGMENT_ROW(warp, i) (((warp) / 4 * FRAGMENT_ROWS + (i)) * 64 + (warp) % 4 * 16)
#define FIRST_COLUMN(warp) 0

INLINE void start_multiplying(uint a, uint b, total_t *totals) {
  const uint first_row = get_local_id(0) % TEAM_THREADS / 128 * FRAGMENT_ROWS * 64;
  PTX("//HOPPER wgmma.fence.sync.aligned;");
  UNROLL for (uint k = 0; k < 64; k += 16)
    UNROLL for (int i = 0; i < FRAGMENT_ROWS; i++)
      WGMMA((totals + i * FRAGMENT_COLUMNS * 4), describe(a + (first_row + i * 64) * 128, A_K_MAJOR, k),
            describe(b, B_K_MAJOR, k));
  PTX("//HOPPER wgmma.commit_group.sync.aligned;");
}

INLINE void finish_multiplying(uint stage, total_t *totals) {
  asm volatile("//HOPPER wgmma.wait_group.sync.aligned %0;" :: "n"(IN_FLIGHT) : "memory");
}

// Naming the registers keeps the compiler from reading them before the wait.
INLINE void drain(total_t *totals) {
  UNROLL for (int i = 0; i < FRAGMENT_ROWS; i++)
    asm volatile("//HOPPER wgmma.wait_group.sync.aligned 0;"
                 : REGISTERS((totals + i * FRAGMENT_COLUMNS * 4)) :: "memory");
}
