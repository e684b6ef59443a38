// Which part of the product a group computes. Tiles are taken a BAND of rows at a time, column by
// column, so that the groups that run together find each other's operands in the cache.

#define TILES ((uint)BATCH * (uint)ROW_TILES * (uint)COLUMN_TILES)
#define FIND_TILE(group)                                                                           \
  const uint tile = (uint)(group) / SPLITS, split = (uint)(group) % SPLITS;                        \
  const uint top = tile / ((uint)COLUMN_TILES * BAND) * BAND, in_band = tile - top * (uint)COLUMN_TILES; \
  const uint height = BAND == 1 ? 1 : min((uint)BAND, (uint)BATCH * (uint)ROW_TILES - top);        \
  const uint row_tile = top + in_band % height;                                                    \
  const index_t n0 = N_START((index_t)(in_band / height) * COLUMNS);                               \
  const index_t batch = BATCH == 1 ? 0 : row_tile / (uint)ROW_TILES;                               \
  const index_t m0 = M_START((index_t)(row_tile - batch * ROW_TILES) * ROWS);                      \
  const index_t k0 = (index_t)split * SPLIT_STEPS * DEPTH;                                         \
  const int steps = SPLITS == 1 ? STEPS : min((int)SPLIT_STEPS, (int)STEPS - (int)(split * SPLIT_STEPS))
