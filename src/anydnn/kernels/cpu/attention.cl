// Attention for CPU drivers. A group is one thread.
//
// Its vectors run across the rows, so a softmax needs no work within a vector, and both products
// multiply whole vectors by single numbers of the right operand or the values, as those lie.
// A stored mask lies along the rows, so where there is one, products are turned to meet it.

#define STRIP 4
#define FOR_EACH_SUM UNROLL for (int i = 0; i < STRIP; i++) UNROLL for (int j = 0; j < VECTORS; j++)

// sums[i] is the sum over k of numbers[i * across + k * along] * lines[k].
INLINE void multiply(vector_t sums[STRIP][VECTORS], const float *numbers, int across, int along,
                     const vector_t lines[][VECTORS], int count) {
  FOR_EACH_SUM sums[i][j] = 0;
  _Pragma("unroll 2") for (long k = 0; k < count; k++)
    FOR_EACH_SUM sums[i][j] += numbers[i * across + k * along] * lines[k][j];
}

#if TURNS
#define COLUMNS_AT_ONCE WIDTH
// Transposes a square whose vectors lie `from_pitch` apart.
INLINE void turn(vector_t *to, int to_pitch, const vector_t *from, int from_pitch) {
  vector_t x[WIDTH], y[WIDTH];
  UNROLL for (int i = 0; i < WIDTH; i++) x[i] = from[i * from_pitch];
  UNROLL for (int n = 1; n < WIDTH; n *= 2) {
    UNROLL for (int i = 0; i < WIDTH / 2; i++) {
      y[i] = (vector_t)(x[2 * i].even, x[2 * i + 1].even);
      y[WIDTH / 2 + i] = (vector_t)(x[2 * i].odd, x[2 * i + 1].odd);
    }
    UNROLL for (int i = 0; i < WIDTH; i++) x[i] = y[i];
  }
  UNROLL for (int i = 0; i < WIDTH; i++) to[i * to_pitch] = x[i];
}
#else
#define COLUMNS_AT_ONCE STRIP
#endif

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
    _Pragma("unroll 1") for (int row = 0; row < ROWS; row++)
      for (int depth = 0; depth < DEPTH; depth += WIDTH) {
        const vector_t run = load_left(p, batch, row0 + row, depth);
        UNROLL for (int k = 0; k < WIDTH; k++) NUMBERS(left[p][depth + k])[row] = NUMBERS(&run)[k];
      }

  const index_t length = own_length(batch);
  for (index_t first = 0; first < length; first += STEP) {
    const int count = min((index_t)STEP, length - first);
    if (count == STEP && is_hidden(ARGUMENTS, batch, row0, first, NUMBERS(highest))) continue;
    for (int column = 0; column < count; column += COLUMNS_AT_ONCE) {
      vector_t products[COLUMNS_AT_ONCE][VECTORS][PRODUCTS];
      _Pragma("unroll 1") for (int strip = 0; strip < COLUMNS_AT_ONCE; strip += STRIP)
        UNROLL for (int p = 0; p < PRODUCTS; p++) {
          for (int i = 0; i < STRIP; i++)
            for (int k = 0; k < DEPTH / WIDTH; k++) right[i][k] = load_right(p, batch, first + column + strip + i, k * WIDTH);
          multiply(block, NUMBERS(right), DEPTH, 1, left[p], DEPTH);
          FOR_EACH_SUM products[strip + i][j][p] = block[i][j];
        }
#if TURNS
      _Pragma("unroll 1") for (int j = 0; j < VECTORS; j++) {
        vector_t given[WIDTH][PRODUCTS], scores[WIDTH][2];
        for (int p = 0; p < PRODUCTS; p++) turn(given[0] + p, PRODUCTS, products[0][j] + p, VECTORS * PRODUCTS);
        _Pragma("unroll 1") for (int i = 0; i < WIDTH; i++) score(batch, row0 + j * WIDTH + i, first + column, given[i], scores[i]);
        turn(weights[column] + j, VECTORS, scores[0], 2);
        if (HAS_FACTOR) turn(factors[column] + j, VECTORS, scores[0] + 1, 2);
      }
#else
      _Pragma("unroll 1") for (int i = 0; i < STRIP; i++)
        _Pragma("unroll 1") for (int j = 0; j < VECTORS; j++) {
          vector_t scores[2];
          score(batch, row0 + j * WIDTH, first + column + i, products[i][j], scores);
          weights[column + i][j] = scores[0];
          if (HAS_FACTOR) factors[column + i][j] = scores[1];
        }
#endif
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

  _Pragma("unroll 1") for (int row = 0; row < ROWS; row++) {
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
