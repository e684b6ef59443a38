// What the forms for a few rows share. So few rows cannot keep a device busy, so the columns are
// split among SPLITS groups. Each leaves its totals, its highest score and its sum, and a second
// launch combines those in order. With one split there is no second launch.

INLINE void conclude(PARAMETERS, index_t batch, index_t row, index_t feature, vector_t total, float highest, float sum) {
  const vector_t result = NORMALISED(total, sum);
  store(batch, row, feature, &result);
  if (feature == 0) store_statistics(batch, row, highest, sum);
}

#if COMBINES
// A group takes one row.
INLINE void run_group(PARAMETERS, size_t group_id, size_t groups) {
  const index_t batch = (uint)group_id / (uint)ALL_ROWS, row = (uint)group_id % (uint)ALL_ROWS;
  for (index_t feature = get_local_id(0) * WIDTH; feature < FEATURES; feature += THREADS * WIDTH) {
    float highest = -INFINITY, sum = 0;
    vector_t total = 0;
    for (index_t split = 0; split < SPLITS; split++) highest = fmax(highest, load_highest(batch, row, split));
    for (index_t split = 0; split < SPLITS; split++) {
      const float decay = WEIGHT(exp(load_highest(batch, row, split) - ORIGIN(highest)));
      sum += decay * load_sum(batch, row, split), total += decay * load_total(batch, row, split, feature);
    }
    conclude(ARGUMENTS, batch, row, feature, total, highest, sum);
  }
}
#else
// Each split is whole steps of its own sample's length.
#define FIND_SPLIT                                                                                 \
  const index_t split = (uint)group_id % (uint)SPLITS;                                             \
  group_id = (uint)group_id / (uint)SPLITS;                                                        \
  FIND_ROWS;                                                                                       \
  const index_t length = own_length(batch), steps = (length + STEP - 1) / STEP;                    \
  const index_t begin = (index_t)((long)steps * split / SPLITS) * STEP;                            \
  const index_t end = min((index_t)((long)steps * (split + 1) / SPLITS) * STEP, length)

INLINE void finish(PARAMETERS, index_t batch, index_t row, index_t split, index_t feature, vector_t total,
                   float highest, float sum) {
#if MAY_SPLIT
  if (SPLITS > 1) {
    const float both[] = {highest, sum};
    store_total(batch, row, split, feature, &total);
    if (feature == 0) store_both(batch, row, split, both);
    return;
  }
#endif
  conclude(ARGUMENTS, batch, row, feature, total, highest, sum);
}
#endif
