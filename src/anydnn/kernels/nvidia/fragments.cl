// How the tensor cores' fragments map to an accessor's vectors.
//
// A thread's totals are pairs of columns, 8 apart. Where each column has a line of its own, the lines
// are dealt so that four such pairs are 8 neighbours, which an accessor takes as one vector. Or they
// are twice 4, where those fill a store: then four threads write whole sectors of the cache.
#ifndef DEAL
#define DEAL 8
#endif
#define COLUMN_OF_LINE(line) ((line) / (4 * DEAL) * (4 * DEAL) + (line) % 8 / 2 * DEAL + (line) % (4 * DEAL) / 8 * 2 + (line) % 2)
#define NEIGHBOURS(type, t) (type)((t)[0], (t)[1], (t)[4], (t)[5], (t)[8], (t)[9], (t)[12], (t)[13])

// Of two numbers, a thread whose lane has this bit keeps the second, and trades the first for the
// second of the thread that lacks the bit.
INLINE int2 trade(int2 x, int bit) {
  const bool is_high = get_local_id(0) & bit;
  const int other = from_lane(is_high ? x.s0 : x.s1, bit);
  return is_high ? (int2)(other, x.s1) : (int2)(x.s0, other);
}

// The same 8 neighbours where the lines could not be dealt so: four threads trade their pairs.
INLINE int8 trade_pairs(int8 x) {
  x.s02 = trade(x.s02, 1), x.s13 = trade(x.s13, 1), x.s46 = trade(x.s46, 1), x.s57 = trade(x.s57, 1);
  x.s04 = trade(x.s04, 2), x.s15 = trade(x.s15, 2), x.s26 = trade(x.s26, 2), x.s37 = trade(x.s37, 2);
  return x;
}

INLINE float traded_sum(float2 x, int bit) {
  x = as_float2(trade(as_int2(x), bit));
  return x.s0 + x.s1;
}

// Sums 8 neighbours over the 8 threads that hold those columns. That of row r gets column r.
INLINE float down_columns(float8 x) {
  const float4 y = (float4)(traded_sum(x.s04, 16), traded_sum(x.s15, 16), traded_sum(x.s26, 16), traded_sum(x.s37, 16));
  return traded_sum((float2)(traded_sum(y.s02, 8), traded_sum(y.s13, 8)), 4);
}
