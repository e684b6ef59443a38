// How PERSISTENT groups divide a product so that all end together.
//
// Whole tiles would leave some groups idle in the last round. So the steps of that round's tiles and
// of one more are laid end to end, and each group takes an equal share, which cuts a tile into about
// PIECES at most. It works through its share backwards, and then takes whole tiles. Whoever has a
// tile's last step adds the others' totals, in a fixed order. It waits only for lower groups' first
// pieces, which wait for nothing.

#define CUT_TILES (PIECES == 1 ? 0 : TILES < PERSISTENT ? TILES : TILES % PERSISTENT + PERSISTENT)
#define CUT_STEPS (CUT_TILES * (uint)STEPS)
#define SHARE max((CUT_STEPS + PERSISTENT - 1) / PERSISTENT, ((uint)STEPS + PIECES - 1) / PIECES)
#define SHARE_START (PIECES == 1 ? 0 : min((uint)group_id * SHARE, CUT_STEPS))
#define SHARE_END (PIECES == 1 ? 0 : min(SHARE_START + SHARE, CUT_STEPS))
#define SHARE_TOP ((SHARE_END - 1) / (uint)STEPS)
#define SHARE_TURNS (SHARE_START < SHARE_END ? SHARE_TOP - SHARE_START / (uint)STEPS + 1 : 0)
#define WHOLE_TILE(turn) (CUT_TILES + ((turn) - SHARE_TURNS) * PERSISTENT + (uint)group_id)
#define HAS_TURN(turn) ((turn) < SHARE_TURNS || WHOLE_TILE(turn) < TILES)

// The tile, its steps from `first` to `end`, and how many steps the group has taken before.
#define FIND_PIECE(turn)                                                                           \
  const bool is_shared = (turn) < SHARE_TURNS;                                                     \
  FIND_TILE(is_shared ? SHARE_TOP - (turn) : WHOLE_TILE(turn));                                    \
  const int first = is_shared ? max((int)(SHARE_START - tile * steps), 0) : 0;                     \
  const int end = is_shared ? min((int)(SHARE_END - tile * steps), steps) : steps;                 \
  const uint earlier_steps = SHARE_END - (is_shared ? tile * steps + end : SHARE_START - ((turn) - SHARE_TURNS) % (2 * STAGES) * steps)

#if PIECES > 1
// A warp needs only the totals of its like in another group, so each has its own counter.
#define PLACE_ASIDE(group) ((__global uint4 *)ASIDE + (group) * (ROWS * COLUMNS / 4) + warp * 32 + get_local_id(0) % 32)
#define COUNTER_OF(group) (COUNTERS + (group) * (TEAM_THREADS / 32) + warp)

INLINE void hand_over(PARAMETERS, uint group_id, uint warp, const total_t *totals) {
  set_aside(PLACE_ASIDE(group_id), totals);
  PTX("bar.warp.sync -1;");
  if (get_local_id(0) % 32 == 0) count_one(COUNTER_OF(group_id));
}

INLINE void take_over(PARAMETERS, uint group_id, uint warp, uint tile, total_t *totals) {
  _Pragma("unroll 1") for (uint other = tile * (uint)STEPS / SHARE; other < group_id; other++) {
    await_count(COUNTER_OF(other), 1);
    add_set_aside(PLACE_ASIDE(other), totals);
    PTX("bar.warp.sync -1;");
    if (get_local_id(0) % 32 == 0) *COUNTER_OF(other) = 0;
  }
}
#endif
