// Attention for CPU drivers. A group is one thread.
//
// Its vectors run across the rows, so a softmax needs no work within a vector, and both products
// multiply whole vectors by single numbers of the right operand or the values, as those lie.

#define STRIP 4
#define NUMBERS(array) ((float *)(array))
#define FOR_EACH_SUM UNROLL for (int i = 0; i < STRIP; i++) UNROLL for (int j = 0; j < VECTORS; j++)

// sums[i] is the sum over k of numbers[i * across + k * along] * lines[k].
INLINE void multiply(vector_t sums[STRIP][VECTORS], const float *numbers, int across, int along,
                     const vector_t lines[][VECTORS], int count) {
  FOR_EACH_SUM sums[i][j] = 0;
  _Pragma("unroll 2") for (long k = 0; k < count; k++)
    FOR_EACH_SUM sums[i][j] += numbers[i * across + k * along] * lines[k][j];
}

INLINE void run_group(PARAMETERS, size_t group_id, size_t groups) {
  FIND_ROWS;
  vector_t left[PRODUCTS][DEPTH][VECTORS], totals[FEATURES][VECTORS], highest[VECTORS], sums[VECTORS];
  vector_t weights[STEP][VECTORS], factors[HAS_FACTOR ? STEP : 1][VECTORS], block[STRIP][VECTORS];
  vector_t right[STRIP][DEPTH / WIDTH], values[STEP][FEATURES / WIDTH];
  for (int j = 0; j < VECTORS; j++) {
    highest[j] = -INFINITY, sums[j] = 0;
    for (int feature = 0; feature < FEATURES; feature++) totals[feature][j] = 0;
  }
  UNROLL for (int p = 0; p < PRODUCTS; p++)
    for (int row = 0; row < ROWS; row++)
      for (int depth = 0; depth < DEPTH; depth += WIDTH) {
        const vector_t run = load_left(p, batch, row0 + row, depth);
        UNROLL for (int k = 0; k < WIDTH; k++) NUMBERS(left[p][depth + k])[row] = NUMBERS(&run)[k];
      }

  for (index_t first = 0; first < COLUMNS; first += STEP) {
    const int count = min((index_t)STEP, COLUMNS - first);
    for (int column = 0; column < count; column += STRIP) {
      vector_t products[STRIP][VECTORS][PRODUCTS], scores[2];
      UNROLL for (int p = 0; p < PRODUCTS; p++) {
        for (int i = 0; i < STRIP; i++)
          for (int k = 0; k < DEPTH / WIDTH; k++) right[i][k] = load_right(p, batch, first + column + i, k * WIDTH);
        multiply(block, NUMBERS(right), DEPTH, 1, left[p], DEPTH);
        FOR_EACH_SUM products[i][j][p] = block[i][j];
      }
      _Pragma("unroll 1") for (int i = 0; i < STRIP; i++)
        _Pragma("unroll 1") for (int j = 0; j < VECTORS; j++) {
          score(batch, row0 + j * WIDTH, first + column + i, products[i][j], scores);
          weights[column + i][j] = scores[0];
          if (HAS_FACTOR) factors[column + i][j] = scores[1];
        }
    }

    vector_t decay[VECTORS];
    for (int j = 0; j < VECTORS; j++) {
      decay[j] = 1;
#if SOFTMAX
      vector_t next = highest[j], sum = 0;
      for (int column = 0; column < count; column++) next = weights[column][j] > next ? weights[column][j] : next;
      for (int column = 0; column < count; column++) {
        const vector_t powers = exp(weights[column][j] - ORIGIN(next));
        sum += powers, weights[column][j] = HAS_FACTOR ? WEIGHT(powers) * factors[column][j] : WEIGHT(powers);
      }
      decay[j] = WEIGHT(exp(highest[j] - ORIGIN(next)));
      highest[j] = next, sums[j] = sums[j] * decay[j] + sum;
#endif
    }

    for (int column = 0; column < count; column++)
      for (int k = 0; k < FEATURES / WIDTH; k++) values[column][k] = load_values(batch, first + column, k * WIDTH);
    for (int feature = 0; feature < FEATURES; feature += STRIP) {
      multiply(block, NUMBERS(values) + feature, 1, FEATURES, weights, count);
      FOR_EACH_SUM totals[feature + i][j] = totals[feature + i][j] * decay[j] + block[i][j];
    }
  }

  for (int row = 0; row < ROWS; row++) {
    const float sum = NUMBERS(sums)[row];
    store_statistics(batch, row0 + row, NUMBERS(highest)[row], sum);
    for (int feature = 0; feature < FEATURES; feature += WIDTH) {
      vector_t result;
      UNROLL for (int k = 0; k < WIDTH; k++) NUMBERS(&result)[k] = NUMBERS(totals[feature + k])[row];
      result = NORMALISED(result, sum);
      store(batch, row0 + row, feature, &result);
    }
  }
}
