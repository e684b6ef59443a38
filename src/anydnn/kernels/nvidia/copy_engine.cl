// The pipeline of wgmma in which sm_90's copy engine fetches the operands that are plain matrices.
//
// A group takes piece after piece. Its first threads multiply, and the last 128 keep the ring
// of stages filled: one of them instructs the engine, and if A is no plain matrix, as a convolution's
// windows are not, all of them gather it. Each stage has two gates, `full` and `empty`, whose phase
// flips on each lap. With two TEAMS the pieces alternate, so one stores while the other multiplies.
// With several TAPS, a stage serves as many steps of k from one run of A's lines; see overlaps.py.

#define MULTIPLYING (TEAMS * TEAM_THREADS)
#define FILLING (THREADS - MULTIPLYING)
#define FILLING_REGISTERS (GATHERS ? 88 : THREADS > 384 ? 32 : 40)
#define MULTIPLYING_REGISTERS ((65536 / THREADS / 8 * 8 * THREADS - FILLING_REGISTERS * FILLING) / MULTIPLYING)
#define MAP_BYTES 128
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
    if (DEPTH == 32 && PARTS == 1) SET("elemtype", 11);  // It rounds float32 to TF32.
    if (PARTS > 1) SET("elemtype", 2);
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

// The third map is of what A has from k = SEAM on, or of the second parts of B.
#define MAP(n) (MAPS + (group_id * MAP_COUNT + (n)) * MAP_BYTES)
#define MAKE_MAP(n, matrix, box, is_dealt)                                                         \
  make_map(MAP(n), DRAFTS(base) + (n) * MAP_BYTES, matrix##_START, matrix##_LENGTH, matrix##_LINES, matrix##_PITCH, box, is_dealt)

// Each waits long for its fences, so each has a warp.
INLINE void make_maps(PARAMETERS, size_t group_id, uint base, uint warp) {
#if !GATHERS
  if (warp == 1) MAKE_MAP(0, A, A_K_MAJOR ? ROWS : DEPTH, false);
#endif
  if (warp == 2) MAKE_MAP(1, B, B_K_MAJOR ? COLUMNS : DEPTH, DEALT);
#if SEAM
  if (warp == 3) MAKE_MAP(2, BEYOND, A_K_MAJOR ? ROWS : DEPTH, false);
#elif PARTS > 1
  if (warp == 3) MAKE_MAP(2, RESTS, COLUMNS, DEALT);
#endif
}

#define SLICE_OF_B(stage, n) ((stage) + BYTES_OF_A + (n) * COLUMNS * 128)
#if TAPS > 1
#define K_OF_TAP(k, tap) ((k) + ((k) / FEATURES * (TAPS - 1) + (tap)) * FEATURES)
#else
#define K_OF_TAP(k, tap) (k)
#endif

INLINE void request_stage(PARAMETERS, size_t group_id, uint stage, uint gate, int m0, int n0, int k) {
  asm volatile("//HOPPER mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
               :: "r"(gate), "n"(STAGE_BYTES - GATHERS * BYTES_OF_A) : "memory");
  if (SEAM && k >= SEAM) request(stage, MAP(2), gate, ROWS, A_K_MAJOR, false, m0, k - SEAM);
  else if (!GATHERS) request(stage, MAP(0), gate, ROWS, A_K_MAJOR, false, m0, k);
  UNROLL for (int part = 0; part < PARTS; part++)
    UNROLL for (int tap = 0; tap < TAPS; tap++)
      request(SLICE_OF_B(stage, part + tap), MAP(1 + part), gate, COLUMNS, B_K_MAJOR, DEALT, n0, K_OF_TAP(k, tap));
}

INLINE void keep_filling(PARAMETERS, size_t group_id, uint base) {
  const uint thread = get_local_id(0) % FILLING;
  uint place = STAGES;  // A new gate counts as having finished an odd lap.
  _Pragma("unroll 1") for (uint turn = 0; HAS_TURN(turn); turn++) {
    FIND_PIECE(turn);
    _Pragma("unroll 1") for (int slice = first; slice < end; slice++, place = NEXT(place)) {
      const uint stage = base + STAGE(place) * STAGE_BYTES, gate = GATE(FULL(base), place);
      await_gate(EMPTY(base), place);
      if (thread == 0) request_stage(ARGUMENTS, group_id, stage, gate, m0, n0, slice * DEPTH);
#if GATHERS
      UNROLL for (uint line = 0; line < ROWS + TAPS - 1; line += FILLING / 8)
        if (line < ROWS || thread / 8 < TAPS - 1)
          fetch_a(stage + line * 128 + CHUNK(thread / 8, thread % 8), batch, m0 + line + thread / 8,
                  (index_t)slice * DEPTH + thread % 8 * (DEPTH / 8));
      asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" :: "r"(gate) : "memory");
#endif
    }
  }
  if (GATHERS) PTX("cp.async.wait_all;");
}

INLINE void give_back(uint base, uint place) {
  if (get_local_id(0) % 32 == 0)
    asm volatile("//HOPPER mbarrier.arrive.shared::cta.b64 _, [%0];" :: "r"(GATE(EMPTY(base), place)) : "memory");
}

// A gate tells only odd laps from even, so a team waits for its turn.
INLINE void compute_piece(PARAMETERS, size_t group_id, __local int *stages, uint warp, uint turn) {
  const uint base = LOCAL_ADDRESS(stages);
  FIND_PIECE(turn);
  total_t totals[PARTS * TOTALS];
  UNROLL for (int i = 0; i < PARTS * TOTALS; i++) totals[i] = 0;

  uint place = earlier_steps % (2 * STAGES), before = 0;
  if (TEAMS > 1 && turn > 0) asm volatile("//HOPPER bar.sync %0, %1;" :: "r"(1 + turn % 2), "n"(MULTIPLYING) : "memory");
  _Pragma("unroll 1") for (int slice = first; slice < end; slice++, before = place, place = NEXT(place)) {
    await_gate(FULL(base), place);
    if (GATHERS && PARTS == 1) publish_stage();
    const uint stage = base + STAGE(place) * STAGE_BYTES;
    UNROLL for (int tap = 0; tap < TAPS; tap++) {  // The swizzle goes by address, so A may start on any line.
      start_multiplying(stage + tap * 128, SLICE_OF_B(stage, tap), totals);
      finish_multiplying(stage, totals);
      if (tap == 0 && (!IN_FLIGHT || slice > first)) give_back(base, IN_FLIGHT ? before : place);
    }
  }
  if (TEAMS > 1 && HAS_TURN(turn + 1))
    asm volatile("//HOPPER bar.arrive %0, %1;" :: "r"(2 - turn % 2), "n"(MULTIPLYING) : "memory");
  drain(totals);
  if (IN_FLIGHT) give_back(base, before);

#if PIECES > 1
  if (end < steps) return hand_over(ARGUMENTS, group_id, warp, totals);
  if (first > 0) take_over(ARGUMENTS, group_id, warp, tile, totals);
#endif
#if PARTS > 1
  scale_back(ARGUMENTS, batch, m0, n0, 0, steps, warp, totals);
#endif
  __local float *fragment_sums = (__local float *)stages + SUMS_AT / 4 + turn % TEAMS * SUMS * ROWS / 16 * COLUMNS;
  store_tile(ARGUMENTS, tile, warp, totals, fragment_sums, turn % TEAMS);
}

INLINE void run_group(PARAMETERS, size_t group_id, size_t groups, __local int *stages) {
  KEEP_RESIDENT(1);
  const uint base = LOCAL_ADDRESS(stages), thread = get_local_id(0);
  if (thread < STAGES) {
    asm volatile("//HOPPER mbarrier.init.shared::cta.b64 [%0], %1;" :: "r"(GATE(FULL(base), thread)), "n"(1 + GATHERS * FILLING) : "memory");
    asm volatile("//HOPPER mbarrier.init.shared::cta.b64 [%0], %1;" :: "r"(GATE(EMPTY(base), thread)), "n"(TEAM_THREADS / 32) : "memory");
    PTX("//HOPPER fence.proxy.async;");
  }
  uint warp = thread / 32;  // The shuffle shows the assembler that no warp diverges on it.
  asm volatile("shfl.sync.idx.b32 %0, %0, 0, 31, -1;" : "+r"(warp));
  make_maps(ARGUMENTS, group_id, base, warp);
  barrier(CLK_LOCAL_MEM_FENCE);

  if (warp >= MULTIPLYING / 32) {
    asm volatile("//HOPPER setmaxnreg.dec.sync.aligned.u32 %0;" :: "n"(FILLING_REGISTERS) : "memory");
    if (GATHERS || thread == MULTIPLYING) keep_filling(ARGUMENTS, group_id, base);
  } else {
    asm volatile("//HOPPER setmaxnreg.inc.sync.aligned.u32 %0;" :: "n"(MULTIPLYING_REGISTERS) : "memory");
    _Pragma("unroll 1") for (uint turn = warp / (TEAM_THREADS / 32); HAS_TURN(turn); turn += TEAMS)
      compute_piece(ARGUMENTS, group_id, stages, warp % (TEAM_THREADS / 32), turn);
  }
}
