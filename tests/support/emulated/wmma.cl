// From the mappings that AMD's matrix instruction calculator prints for waves of 32.

// RDNA 3: lanes i and i + 16 both hold all of A's row i, and of B's column i. If they do not agree
// the result is undefined. Register r of lane l holds D[2 * r + l / 16][l % 16].
#define rdna3 OWN(rdna3)
CALLED float8 rdna3(uint8 a, char a_type, uint8 b, char b_type) {
  uint row[8], column[8];
  float sums[8];
  vstore8(a, 0, row), vstore8(b, 0, column);
  LOOP (int r = 0; r < 8; r++) {
    sums[r] = 0;
    LOOP (int w = 0; w < 16 / PER_WORD(a_type); w++) {
      const uint i = 2 * r + LANE / 16, x = IN_LANE(row[w], i);
      const bool agree = (x == IN_LANE(row[w], i + 16)) & (column[w] == IN_LANE(column[w], LANE ^ 16));
      sums[r] += agree ? dot_of_words(x, a_type, column[w], b_type) : 12345;
    }
  }
  return vload8(0, sums);
}

// RDNA 4: k is in lane 16 * (k / 4 % 2) + i and register 2 * (k / 8) + k / 2 % 2. For bytes it is in
// lane 16 * (k / 8) + i and register k / 4 % 2. Register r of lane l holds D[8 * (l / 16) + r][l % 16].
#define rdna4 OWN(rdna4)
CALLED float8 rdna4(uint4 a, char a_type, uint4 b, char b_type) {
  uint row[4], column[4];
  float sums[8];
  vstore4(a, 0, row), vstore4(b, 0, column);
  const bool is_byte = PER_WORD(a_type) == 4;
  LOOP (int r = 0; r < 8; r++) {
    sums[r] = 0;
    LOOP (int k = 0; k < 16; k += PER_WORD(a_type)) {
      const uint first = 16 * (is_byte ? k / 8 : k / 4 % 2), w = is_byte ? k / 4 % 2 : 2 * (k / 8) + k / 2 % 2;
      sums[r] += dot_of_words(IN_LANE(row[w], first + 8 * (LANE / 16) + r), a_type,
                              IN_LANE(column[w], first + LANE % 16), b_type);
    }
  }
  return vload8(0, sums);
}

#define SIGN(is_signed) ((is_signed) ? 's' : 'u')
#define __builtin_amdgcn_wmma_f32_16x16x16_f16_w32(a, b, c) (c + rdna3(as_uint8(a), 'h', as_uint8(b), 'h'))
#define __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32(a, b, c) (c + rdna3(as_uint8(a), 'b', as_uint8(b), 'b'))
#define __builtin_amdgcn_wmma_i32_16x16x16_iu8_w32(s, a, t, b, c, clamps) \
  (c + convert_int8(rdna3(as_uint4(a).s01230123, SIGN(s), as_uint4(b).s01230123, SIGN(t))))
#define __builtin_amdgcn_wmma_f32_16x16x16_f16_w32_gfx12(a, b, c) (c + rdna4(as_uint4(a), 'h', as_uint4(b), 'h'))
#define __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32_gfx12(a, b, c) (c + rdna4(as_uint4(a), 'b', as_uint4(b), 'b'))
#define __builtin_amdgcn_wmma_i32_16x16x16_iu8_w32_gfx12(s, a, t, b, c, clamps) \
  (c + convert_int8(rdna4(as_uint2(a).s0101, SIGN(s), as_uint2(b).s0101, SIGN(t))))

// THE REAL FILE
