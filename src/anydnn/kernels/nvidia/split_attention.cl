// Attention for up to 8 rows on NVIDIA's tensor cores, in one launch.
//
// Each warp takes 32 columns of a step, straight from global memory into its registers. A thread
// scores 8 neighbouring columns of one row. The warps' parts meet in local memory. Where groups
// share the columns out, the last to finish merges their parts in the same way, in a fixed order.

#define WARPS (THREADS / 32)
#define FOR_EACH(name, count) UNROLL for (int name = 0; name < (count); name++)
#define VECTORS (ROWS * FEATURES / 8)
// So many threads share the merging of one vector's splits.
#define SHARES (THREADS / VECTORS < WARPS ? THREADS / VECTORS : WARPS)

typedef struct { float8 total; float highest, sum; } part_t;
#define NO_PART ((part_t){(float8)0, -INFINITY, 0})

INLINE part_t merged(part_t a, part_t b) {
  const float highest = fmax(a.highest, b.highest);
  const float of_a = WEIGHT(exp(a.highest - ORIGIN(highest))), of_b = WEIGHT(exp(b.highest - ORIGIN(highest)));
  return (part_t){of_a * a.total + of_b * b.total, highest, of_a * a.sum + of_b * b.sum};
}

INLINE part_t merge_locally(int count, uint vector, __local float8 (*totals)[VECTORS], __local float2 (*both)[ROWS]) {
  const uint row = vector / (FEATURES / 8);
  part_t all = NO_PART;
  FOR_EACH(n, count) all.highest = fmax(all.highest, both[n][row].x);
  FOR_EACH(n, count) {
    const float decay = WEIGHT(exp(both[n][row].x - ORIGIN(all.highest)));
    all.total += decay * totals[n][vector], all.sum += decay * both[n][row].y;
  }
  return all;
}

// Four neighbouring threads share a row.
INLINE float across_row(bool is_sum, float8 own) {
  const float4 four = is_sum ? own.lo + own.hi : fmax(own.lo, own.hi);
  float x = is_sum ? four.x + four.y + four.z + four.w : fmax(fmax(four.x, four.y), fmax(four.z, four.w));
  FOR_EACH(bit, 2) {
    const float other = as_float(from_lane(as_int(x), 1 << bit));
    x = is_sum ? x + other : fmax(x, other);
  }
  return x;
}

// The instruction's lower 8 rows are left empty.
INLINE float2 multiplied(float2 total, uint2 a, uint2 b) {
  float four[4] = {total.x, total.y, 0, 0};
  multiply_fragment(four, (uint4)(a.x, 0, a.y, 0), b);
  return (float2)(four[0], four[1]);
}

// One feature of two columns.
INLINE uint paired(uint4 first, uint4 second, int feature) {
  const uint a[] = {first.x, first.y, first.z, first.w}, b[] = {second.x, second.y, second.z, second.w};
  return feature % 2 ? high_halves(a[feature / 2], b[feature / 2]) : low_halves(a[feature / 2], b[feature / 2]);
}

#define LOCAL_MEMORY(ARRAY) ARRAY(float8, parts, [WARPS][VECTORS]) ARRAY(float2, both, [WARPS][ROWS]) ARRAY(int, arrived, [1])
INLINE void run_group(PARAMETERS, size_t group_id, size_t groups,
                      __local float8 (*parts)[VECTORS], __local float2 (*both)[ROWS], __local int *arrived) {
  KEEP_RESIDENT(RESIDENT);
  const uint thread = get_local_id(0), warp = thread / 32, line = thread % 32 / 4, run = thread % 4;
  const uint split = (uint)group_id % (uint)SPLITS;
  group_id = (uint)group_id / (uint)SPLITS;
  FIND_ROWS;
  const index_t row = row0 + min(line, (uint)ROWS - 1), length = own_length(batch);
  uint4 left[DEPTH / 32];
  FOR_EACH(k, DEPTH / 32) left[k] = chunk_left0(batch, row, k * 32 + run * 8);
  float2 totals[FEATURES / 64][8];
  float highest = -INFINITY, sum = 0;
  FOR_EACH(block, FEATURES / 64) FOR_EACH(f, 8) totals[block][f] = 0;

  _Pragma("unroll 1") for (index_t start = (index_t)split * STEP; start < length; start += SPLITS * STEP) {
    const index_t first = start + warp * 32;
    uint4 right[4][DEPTH / 32], values[FEATURES / 64][8];
    FOR_EACH(j, 4) FOR_EACH(k, DEPTH / 32) right[j][k] = chunk_right0(batch, first + line / 2 * 8 + 2 * j + line % 2, k * 32 + run * 8);
    FOR_EACH(block, FEATURES / 64) FOR_EACH(j, 8) values[block][j] = chunk_values(batch, first + run * 8 + j, block * 64 + line * 8);
    float2 pairs[4];
    FOR_EACH(j, 4) {
      pairs[j] = 0;
      FOR_EACH(k, DEPTH / 32) pairs[j] = multiplied(multiplied(pairs[j], left[k].lo, right[j][k].lo), left[k].hi, right[j][k].hi);
    }
    float8 products = (float8)(pairs[0], pairs[1], pairs[2], pairs[3]), scores[2];
    score(batch, row, first + run * 8, &products, scores);
    const float next = fmax(highest, across_row(false, scores[0])), decay = WEIGHT(exp(highest - ORIGIN(next)));
    const float8 powers = exp(scores[0] - ORIGIN(next)), weights = HAS_FACTOR ? WEIGHT(powers) * scores[1] : WEIGHT(powers);
    highest = next, sum = sum * decay + across_row(true, powers);
    const uint4 narrow = NARROW(weights);
    FOR_EACH(block, FEATURES / 64) FOR_EACH(f, 8) {
#define PAIR(j) paired(values[block][j], values[block][j + 1], f)
      totals[block][f] = multiplied(totals[block][f] * decay, narrow.lo, (uint2)(PAIR(0), PAIR(2)));
      totals[block][f] = multiplied(totals[block][f], narrow.hi, (uint2)(PAIR(4), PAIR(6)));
    }
  }

  if (line < ROWS) {
    FOR_EACH(block, FEATURES / 64) {
#define VECTOR(t, s) (float8)(t[0].s, t[1].s, t[2].s, t[3].s, t[4].s, t[5].s, t[6].s, t[7].s)
      __local float8 *own = parts[warp] + line * (FEATURES / 8) + block * 8 + 2 * run;
      own[0] = VECTOR(totals[block], x), own[1] = VECTOR(totals[block], y);
    }
    if (run == 0) both[warp][line] = (float2)(highest, sum);
  }
  barrier(CLK_LOCAL_MEM_FENCE);
  const uint vector = thread % VECTORS, share = thread / VECTORS;
  part_t part = NO_PART;
  if (share == 0) part = merge_locally(WARPS, vector, parts, both);

#if MAY_SPLIT
  if (SPLITS > 1) {
    __global uint4 *aside = (__global uint4 *)ASIDE + (uint)group_id * (uint)SPLITS * 3 * VECTORS + vector;
#define SET_ASIDE(split, n) (aside + ((split) * 3 + (n)) * VECTORS)
    if (share == 0) {
      *SET_ASIDE(split, 0) = as_uint4(part.total.lo), *SET_ASIDE(split, 1) = as_uint4(part.total.hi);
      *SET_ASIDE(split, 2) = as_uint4((float4)(part.highest, part.sum, 0, 0));
      FENCE_DEVICE;
    }
    barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);
    if (thread == 0) *arrived = atomic_inc(COUNTERS + group_id);
    barrier(CLK_LOCAL_MEM_FENCE);
    if (*arrived != SPLITS - 1) return;
    FENCE_DEVICE;
    if (thread == 0) COUNTERS[group_id] = 0;
    if (share < SHARES) {
      part = NO_PART;
      _Pragma("unroll 4") for (uint other = share; other < SPLITS; other += SHARES) {
        float4 words[3];
        FOR_EACH(n, 3) words[n] = as_float4(load_past_cache(SET_ASIDE(other, n)));
        part = merged(part, (part_t){(float8)(words[0], words[1]), words[2].x, words[2].y});
      }
      parts[share][vector] = part.total;
      if (vector % (FEATURES / 8) == 0) both[share][vector / (FEATURES / 8)] = (float2)(part.highest, part.sum);
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    if (share == 0) part = merge_locally(SHARES, vector, parts, both);
  }
#endif
  if (share == 0) {
    const index_t own_row = row0 + vector / (FEATURES / 8), feature = vector % (FEATURES / 8) * 8;
    const float8 result = NORMALISED(part.total, part.sum);
    store(batch, own_row, feature, &result);
    if (feature == 0) store_statistics(batch, own_row, part.highest, part.sum);
  }
}
