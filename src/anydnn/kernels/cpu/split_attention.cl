// Attention for a few rows, for CPU drivers. A group is one thread.
//
// Keys and values stream from memory once for all the rows, and vectors run along them as they
// lie. WIDTH keys leave a vector of partial sums each, and folding those gives a vector of scores.
// While it works on keys it asks for their values, and on those, for the next keys.

#define FOR_EACH_ROW UNROLL for (int row = 0; row < ROWS; row++)
#define FOR_EACH_SUM FOR_EACH_ROW UNROLL for (int k = 0; k < BLOCK; k++)

// Lane i of the result is the sum of vector i.
INLINE vector_t folded(vector_t *x) {
  UNROLL for (int n = WIDTH / 2; n > 0; n /= 2)
    UNROLL for (int i = 0; i < n; i++)
      x[i] = (vector_t)(x[2 * i].even, x[2 * i + 1].even) + (vector_t)(x[2 * i].odd, x[2 * i + 1].odd);
  return x[0];
}

INLINE void run_group(PARAMETERS, size_t group_id, size_t groups) {
  FIND_SPLIT;
  vector_t left[ROWS][DEPTH / WIDTH], totals[ROWS][FEATURES / WIDTH], sums[ROWS];
  vector_t weights[ROWS][STEP / WIDTH], factors[ROWS][STEP / WIDTH];
  float highest[ROWS], decay[ROWS];
  _Pragma("unroll 1") for (int row = 0; row < ROWS; row++) {
    highest[row] = -INFINITY, sums[row] = 0;
    _Pragma("unroll 1") for (int k = 0; k < DEPTH / WIDTH; k++) left[row][k] = load_left(0, batch, row0 + row, k * WIDTH);
    for (int k = 0; k < FEATURES / WIDTH; k++) totals[row][k] = 0;
  }

  for (index_t first = begin; first < end; first += STEP) {
    const int count = min((index_t)STEP, end - first), runs = (count + WIDTH - 1) / WIDTH;
    if (count == STEP && is_hidden(ARGUMENTS, batch, row0, first, highest)) continue;
    _Pragma("unroll 1") for (int run = 0; run < runs; run++) {
      vector_t parts[ROWS][WIDTH];
      _Pragma("unroll 1") for (int i = 0; i < WIDTH; i++) {
        prefetch_values(batch, first + run * WIDTH + i);
        vector_t part[ROWS];
        FOR_EACH_ROW part[row] = 0;
        UNROLL for (int k = 0; k < DEPTH / WIDTH; k++) {
          const vector_t right = load_right(0, batch, first + run * WIDTH + i, k * WIDTH);
          FOR_EACH_ROW part[row] += left[row][k] * right;
        }
        FOR_EACH_ROW parts[row][i] = part[row];
      }
      _Pragma("unroll 1") for (int row = 0; row < ROWS; row++) {
        vector_t products = folded(parts[row]), scores[2];
        score(batch, row0 + row, first + run * WIDTH, &products, scores);
        weights[row][run] = scores[0];
        if (HAS_FACTOR) factors[row][run] = scores[1];
      }
    }

    _Pragma("unroll 1") for (int row = 0; row < ROWS; row++) {
      vector_t tops = highest[row], sum = 0;
      for (int run = 0; run < runs; run++) tops = weights[row][run] > tops ? weights[row][run] : tops;
      const float next = any(tops > highest[row]) ? across_lanes(false, tops) : highest[row];
      _Pragma("unroll 1") for (int run = 0; run < runs; run++) {
        const vector_t powers = exp(weights[row][run] - ORIGIN(next));
        sum += powers, weights[row][run] = HAS_FACTOR ? WEIGHT(powers) * factors[row][run] : WEIGHT(powers);
      }
      decay[row] = next == highest[row] ? 1 : WEIGHT(exp(highest[row] - next));
      highest[row] = next, sums[row] = sums[row] * decay[row] + sum;
    }

    _Pragma("unroll 1") for (int block = 0; block < FEATURES / WIDTH; block += BLOCK) {
      vector_t added[ROWS][BLOCK];
      FOR_EACH_SUM added[row][k] = 0;
      _Pragma("unroll 1") for (int column = 0; column < count; column++) {
        if (block == 0) prefetch_right(batch, first + STEP + column);
        UNROLL for (int k = 0; k < BLOCK; k++) {
          const vector_t values = load_values(batch, first + column, (block + k) * WIDTH);
          FOR_EACH_ROW added[row][k] += NUMBERS(weights[row])[column] * values;
        }
      }
      FOR_EACH_SUM totals[row][block + k] = totals[row][block + k] * decay[row] + added[row][k];
    }
  }

  _Pragma("unroll 1") for (int row = 0; row < ROWS; row++) {
    const float sum = across_lanes(true, sums[row]);
    _Pragma("unroll 1") for (int k = 0; k < FEATURES / WIDTH; k++)
      finish(ARGUMENTS, batch, row0 + row, split, k * WIDTH, totals[row][k], highest[row], sum);
  }
}
