// Reduces a small window for each output: pooling, depthwise convolution, LRN.
//
// Vectors run across the outputs' fastest axis. A thread computes a strip of outputs along the axis
// on which the window slides, and loads each input that the strip's windows share only once.

KERNEL(THREADS) ENTRY(PARAMETERS) {
  FOR_EACH_OWN(vector, get_group_id(0), VECTORS) {
    term_t totals[STRIP], terms[STRIP * TAPS];
    UNROLL for (int s = 0; s < STRIP; s++) totals[s] = identity(0);
    UNROLL_LINES for (int line = 0; line < LINES; line++) {
      load_line(vector * WIDTH, line, terms);
      UNROLL for (int s = 0; s < STRIP; s++)
        UNROLL for (int tap = 0; tap < TAPS; tap++) totals[s] = combine(0, totals[s], terms[s * TAPS + tap]);
    }
    UNROLL for (int s = 0; s < STRIP; s++) store(vector * WIDTH, s, totals + s);
  }
}
