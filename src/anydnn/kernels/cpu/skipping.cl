// Most steps that are not hidden show it in their first row.
INLINE bool is_hidden(PARAMETERS, index_t batch, index_t row0, index_t first, const float *highest) {
#if HAS_MASK
  vector_t room = MOST_ROOM;
  _Pragma("unroll 1") for (int row = 0; row < ROWS; row++) {
    UNROLL for (int column = 0; column < STEP; column += WIDTH) {
      const vector_t own = room_of_run(ARGUMENTS, batch, row0 + row, first + column, highest[row]);
      room = own < room ? own : room;
    }
    if (row % 16 == 0 && any(room == 0)) return false;
  }
  return is_skipped(ARGUMENTS, batch, row0, first, room, 0);
#else
  return false;
#endif
}
