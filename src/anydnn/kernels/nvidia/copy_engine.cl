// The pipeline of wgmma for operands that are plain matrices, which sm_90's copy engine fetches.
//
// A group takes tile after tile. Its first 256 threads multiply, and one of the other 128 keeps the
// ring of stages filled. Each stage has two gates, `full` and `empty`, whose phase flips on each lap.
// With two TEAMS the tiles alternate between them, so one stores while the other multiplies.

#define MULTIPLYING (TEAMS * TEAM_THREADS)
#define MAP_BYTES 128
#ifdef SEAM  // From this k on, the left operand is another matrix.
#define MAP_COUNT 3
#else
#define MAP_COUNT 2
#endif
// Behind the stages lie the drafts of the maps, the gates, and each team's sums.
#define DRAFTS(base) ((base) + STAGES * STAGE_BYTES)
#define FULL(base) (DRAFTS(base) + MAP_COUNT * MAP_BYTES)
#define EMPTY(base) (FULL(base) + 8 * STAGES)
#define SUMS_AT (EMPTY(0) + 8 * STAGES)

#define REPLACE(field, bits) "//HOPPER tensormap.replace.tile." field ".shared::cta.b1024.b" #bits " [%0], "
#define SET(field, value) asm volatile(REPLACE(field, 32) #value ";" :: "r"(draft) : "memory")
#define SET_AXIS(axis, extent, box)                                                                \
  asm volatile(REPLACE("global_dim", 32) #axis ", %1;\n" REPLACE("box_dim", 32) #axis ", %2;\n"    \
               REPLACE("element_stride", 32) #axis ", 1;" :: "r"(draft), "r"((uint)(extent)), "r"((uint)(box)) : "memory")
#define SET_STRIDE(before, bytes) asm volatile(REPLACE("global_stride", 64) #before ", %1;" :: "r"(draft), "l"(bytes) : "memory")

// OpenCL has no call that describes a matrix to the copy engine, so one warp does it here. A copy
// takes 128 bytes of `box` lines, swizzled as a stage is, with zeros beyond the matrix's edges.
INLINE void make_map(__global uchar *map, uint draft, __global const void *start, uint length, uint lines, ulong pitch,
                     uint box, bool is_dealt) {
  asm volatile("st.shared.b32 [%0], 0;" :: "r"(draft + 4 * (uint)(get_local_id(0) % 32)) : "memory");
  PTX("bar.warp.sync -1;");
  if (get_local_id(0) % 32 == 0) {
    asm volatile(REPLACE("global_address", 64) "%1;" :: "r"(draft), "l"(start) : "memory");
    if (DEPTH == 64) SET("elemtype", 1);
    if (DEPTH == 32) SET("elemtype", 11);  // It rounds float32 to TF32.
    SET("swizzle_mode", 3);
    SET_AXIS(0, length, DEPTH);
    SET_STRIDE(0, pitch);
    if (is_dealt) {  // COLUMN_OF_LINE, as four axes
      SET("rank", 4);
      SET_AXIS(1, 2, 2);
      SET_AXIS(2, 4, 4);
      SET_AXIS(3, DEAL / 2, DEAL / 2);
      SET_AXIS(4, lines / (4 * DEAL), box / (4 * DEAL));
      SET_STRIDE(1, DEAL * pitch);
      SET_STRIDE(2, 2 * pitch);
      SET_STRIDE(3, 4 * DEAL * pitch);
    } else {
      SET("rank", 1);
      SET_AXIS(1, lines, box);
    }
  }
  PTX("bar.warp.sync -1;");
  asm volatile("//HOPPER tensormap.cp_fenceproxy.global.shared::cta.tensormap::generic.release.gpu.sync.aligned [%0], [%1], 128;"
               :: "l"(map), "r"(draft) : "memory");
  asm volatile("//HOPPER fence.proxy.tensormap::generic.acquire.gpu [%0], 128;" :: "l"(map) : "memory");
  // Some assemblers leave out the wait that belongs to that fence.
  PTX("//HOPPER cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;");
}

#define COPY_BOX(rank, at)                                                                         \
  "//HOPPER cp.async.bulk.tensor." rank ".shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {" at "}], [%2];"

INLINE void request(uint to, __global uchar *map, uint gate, int extent, bool k_major, bool is_dealt, int outer, int k) {
  if (is_dealt)
    asm volatile(COPY_BOX("5d", "%3, %5, %5, %5, %4") :: "r"(to), "l"(map), "r"(gate), "r"(k), "r"(outer / (4 * DEAL)), "r"(0) : "memory");
  else if (k_major)
    asm volatile(COPY_BOX("2d", "%3, %4") :: "r"(to), "l"(map), "r"(gate), "r"(k), "r"(outer) : "memory");
  else
    UNROLL for (int line = 0; line < extent; line += 64)
      asm volatile(COPY_BOX("2d", "%3, %4") :: "r"(to + line * 128), "l"(map), "r"(gate), "r"(outer + line), "r"(k) : "memory");
}

// A place in the ring is a stage, plus STAGES on odd laps.
#define STAGE(place) ((place) - ((place) < STAGES ? 0 : STAGES))
#define NEXT(place) ((place) + 1 == 2 * STAGES ? 0 : (place) + 1)
#define GATE(gates, place) ((gates) + 8 * STAGE(place))

// Written in C, the loop would look divergent, and the assembler would then serialise wgmma.
INLINE void await_gate(uint gates, uint place) {
  asm volatile("//HOPPER { .reg .pred open; shut: mbarrier.try_wait.parity.shared::cta.b64 open, [%0], %1; @!open bra shut; }"
               :: "r"(GATE(gates, place)), "r"((uint)(place >= STAGES)) : "memory");
}

INLINE void keep_filling(PARAMETERS, size_t group_id, uint base) {
  __global uchar *a = MAPS + group_id * MAP_COUNT * MAP_BYTES, *b = a + MAP_BYTES;
  make_map(a, DRAFTS(base), A_START, A_LENGTH, A_LINES, A_PITCH, A_K_MAJOR ? ROWS : DEPTH, false);
  make_map(b, DRAFTS(base) + MAP_BYTES, B_START, B_LENGTH, B_LINES, B_PITCH, B_K_MAJOR ? COLUMNS : DEPTH, DEALT);
#ifdef SEAM
  __global uchar *beyond = b + MAP_BYTES;
  make_map(beyond, DRAFTS(base) + 2 * MAP_BYTES, BEYOND_START, BEYOND_LENGTH, BEYOND_LINES, BEYOND_PITCH,
           A_K_MAJOR ? ROWS : DEPTH, false);
#endif
  if (get_local_id(0) != MULTIPLYING) return;
  uint place = STAGES;  // A new gate counts as having finished an odd lap.
  _Pragma("unroll 1") for (uint group = group_id; group < TILES; group += PERSISTENT) {
    FIND_TILE(group);
    _Pragma("unroll 1") for (int slice = 0; slice < steps; slice++, place = NEXT(place)) {
      const uint stage = base + STAGE(place) * STAGE_BYTES, gate = GATE(FULL(base), place);
      await_gate(EMPTY(base), place);
      asm volatile("//HOPPER mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" :: "r"(gate), "n"(STAGE_BYTES) : "memory");
#ifdef SEAM
      if (slice * DEPTH >= SEAM) request(stage, beyond, gate, ROWS, A_K_MAJOR, false, m0, slice * DEPTH - SEAM);
      else
#endif
      request(stage, a, gate, ROWS, A_K_MAJOR, false, m0, slice * DEPTH);
      request(stage + ROWS * 128, b, gate, COLUMNS, B_K_MAJOR, DEALT, n0, slice * DEPTH);
    }
  }
}

INLINE void give_back(uint base, uint place) {
  if (get_local_id(0) % 32 == 0)
    asm volatile("//HOPPER mbarrier.arrive.shared::cta.b64 _, [%0];" :: "r"(GATE(EMPTY(base), place)) : "memory");
}

// The group's tile number `turn`. A gate tells only odd laps from even, so a team waits for its turn.
INLINE void compute_tile(PARAMETERS, size_t group_id, __local int *stages, uint warp, uint turn) {
  const uint group = group_id + turn * PERSISTENT, base = LOCAL_ADDRESS(stages);
  FIND_TILE(group);
  total_t totals[TOTALS];
  UNROLL for (int i = 0; i < TOTALS; i++) totals[i] = 0;

  uint place = turn % (2 * STAGES) * steps % (2 * STAGES), before = 0;
  if (TEAMS > 1 && turn > 0) asm volatile("//HOPPER bar.sync %0, %1;" :: "r"(1 + turn % 2), "n"(MULTIPLYING) : "memory");
  _Pragma("unroll 1") for (int slice = 0; slice < steps; slice++, before = place, place = NEXT(place)) {
    await_gate(FULL(base), place);
    start_multiplying(base + STAGE(place) * STAGE_BYTES, totals);
    finish_multiplying(base + STAGE(place) * STAGE_BYTES, totals);
    if (slice > 0) give_back(base, before);
  }
  if (TEAMS > 1 && group + PERSISTENT < TILES)
    asm volatile("//HOPPER bar.arrive %0, %1;" :: "r"(2 - turn % 2), "n"(MULTIPLYING) : "memory");
  drain(totals);
  give_back(base, before);

  __local float *fragment_sums = (__local float *)stages + SUMS_AT / 4 + turn % TEAMS * SUMS * ROWS / 16 * COLUMNS;
  store_tile(ARGUMENTS, group, warp, totals, fragment_sums, turn % TEAMS);
}

INLINE void run_group(PARAMETERS, size_t group_id, size_t groups, __local int *stages) {
  KEEP_RESIDENT(1);
  const uint base = LOCAL_ADDRESS(stages), thread = get_local_id(0);
  if (thread < STAGES) {
    asm volatile("//HOPPER mbarrier.init.shared::cta.b64 [%0], 1;" :: "r"(GATE(FULL(base), thread)) : "memory");
    asm volatile("//HOPPER mbarrier.init.shared::cta.b64 [%0], %1;" :: "r"(GATE(EMPTY(base), thread)), "n"(TEAM_THREADS / 32) : "memory");
    PTX("//HOPPER fence.proxy.async;");
  }
  barrier(CLK_LOCAL_MEM_FENCE);

  uint warp = thread / 32;  // The shuffle shows the assembler that no warp diverges on it.
  asm volatile("shfl.sync.idx.b32 %0, %0, 0, 31, -1;" : "+r"(warp));
  if (warp >= MULTIPLYING / 32) {
    PTX("//HOPPER setmaxnreg.dec.sync.aligned.u32 40;");
    if (warp == MULTIPLYING / 32) keep_filling(ARGUMENTS, group_id, base);
  } else {
    PTX("//HOPPER setmaxnreg.inc.sync.aligned.u32 232;");
    _Pragma("unroll 1") for (uint turn = warp / (TEAM_THREADS / 32); group_id + turn * PERSISTENT < TILES; turn += TEAMS)
      compute_tile(ARGUMENTS, group_id, stages, warp % (TEAM_THREADS / 32), turn);
  }
}
