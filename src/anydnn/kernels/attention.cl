// What the forms of attention share. A group takes ROWS rows, and the columns STEP at a time. It
// computes their inner products, turns those into weights, and adds the weighted values to its totals.
//
// A softmax keeps each row's highest score so far, and scales its totals down when that grows.

#define FIND_ROWS                                                                                  \
  const index_t batch = (uint)group_id / (uint)ROW_TILES;                                          \
  const index_t row0 = (index_t)((uint)group_id % (uint)ROW_TILES) * ROWS

// What scores are measured from. While a row is all minus infinity, its weights are zeros.
#define ORIGIN(highest) ((highest) == -INFINITY ? 0.0f : (highest))

// A row's softmax is all NaN or has none: its sum is NaN, or zero because every score was masked.
// Where zeros replace such a row, its totals are kept free of those NaNs. Times zero, they are then
// NaN just where a value is not finite, as the product with the zeros would be.
#define WEIGHT(power) (ZEROES_NAN_ROWS ? fmax(power, 0.0f) : (power))
#define NORMALISED(total, sum) (!SOFTMAX ? (total) : (total) * (ZEROES_NAN_ROWS && !((sum) > 0) ? 0.0f : 1 / (sum)))
