// From the specification of cl_intel_subgroup_matrix_multiply_accumulate. Component m of a is this
// lane's share of row m, and the lanes' shares follow each other along k. b is the lane's column.

#define intel_sub_group_f16_f16_matrix_mad_k16 OWN(hh)
#define intel_sub_group_bf16_bf16_matrix_mad_k16 OWN(bb)
#define intel_sub_group_i8_i8_matrix_mad_k32 OWN(ss)
#define intel_sub_group_i8_u8_matrix_mad_k32 OWN(su)
#define intel_sub_group_u8_i8_matrix_mad_k32 OWN(us)
#define intel_sub_group_u8_u8_matrix_mad_k32 OWN(uu)

// THE REAL FILE

#define rows_by_column OWN(rows_by_column)
CALLED float8 rows_by_column(uint8 a, char a_type, uint8 b, char b_type) {
  uint rows[8], column[8];
  float sums[8];
  vstore8(a, 0, rows), vstore8(b, 0, column);
  LOOP (int m = 0; m < 8; m++) {
    sums[m] = 0;
    LOOP (int w = 0; w < 8; w++) {
      const uint word = get_sub_group_size() == 8 ? IN_LANE(rows[m], w)
                        : (IN_LANE(rows[m], 2 * w) & 0xFFFF) | IN_LANE(rows[m], 2 * w + 1) << 16;
      sums[m] += dot_of_words(word, a_type, column[w], b_type);
    }
  }
  return vload8(0, sums);
}

#define FUNCTION(name, a_vector, b_vector, result)                                                 \
  __attribute__((overloadable, always_inline)) result OWN(name)(a_vector a, b_vector b, result sum) { \
    return sum + convert_##result(rows_by_column(convert_uint8(a), #name[0], as_uint8(b), #name[1])); \
  }
#define FUNCTIONS(share)                                                                           \
  FUNCTION(hh, share, int8, float8) FUNCTION(bb, share, int8, float8)                              \
  FUNCTION(ss, share, int8, int8) FUNCTION(su, share, uint8, int8)                                 \
  FUNCTION(us, u##share, int8, int8) FUNCTION(uu, u##share, uint8, int8)
#if LANES == 8
FUNCTIONS(int8)
#else
FUNCTIONS(short8)
#endif
