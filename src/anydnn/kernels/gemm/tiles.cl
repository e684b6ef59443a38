// Which part of the product a group computes. Groups that run together share rows of A.

#define TILES ((uint)BATCH * (uint)ROW_TILES * (uint)COLUMN_TILES)
#define FIND_TILE(group)                                                                           \
  const uint tile = (uint)(group) / SPLITS, split = (uint)(group) % SPLITS;                        \
  const index_t n0 = (index_t)(tile % (uint)COLUMN_TILES) * COLUMNS;                               \
  const uint row_tile = tile / (uint)COLUMN_TILES;                                                 \
  const index_t batch = BATCH == 1 ? 0 : row_tile / (uint)ROW_TILES;                               \
  const index_t m0 = (index_t)(row_tile - batch * ROW_TILES) * ROWS;                               \
  const index_t k0 = (index_t)split * SPLIT_STEPS * DEPTH;                                         \
  const int steps = SPLITS == 1 ? STEPS : min((int)SPLIT_STEPS, (int)STEPS - (int)(split * SPLIT_STEPS))
