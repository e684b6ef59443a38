// Reduces a small window for each output: pooling, depthwise convolution, LRN.
//
// Vectors run across the outputs' fastest axis. A thread computes a strip of outputs along the axis
// on which the window slides, and loads each input that the strip's windows share only once.

INLINE void run_group(PARAMETERS, size_t group_id, size_t groups) {
  FOR_EACH_OWN(vector, group_id, VECTORS) {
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
