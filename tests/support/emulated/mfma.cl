// From the mappings that AMD's matrix instruction calculator prints for CDNA 2. A[i][k] and B[k][i]
// are in lane 16 * (k / 4) + i. Register r of lane l holds D[4 * (l / 16) + r][l % 16].

#define cdna OWN(cdna)
CALLED float4 cdna(uint2 a, uint2 b, char type) {
  float sums[4];
  LOOP (int r = 0; r < 4; r++) {
    sums[r] = 0;
    LOOP (int k = 0; k < 16; k += PER_WORD(type)) {
      const uint first = 16 * (k / 4), x = k % 4 ? a.y : a.x, y = k % 4 ? b.y : b.x;
      sums[r] += dot_of_words(IN_LANE(x, first + 4 * (LANE / 16) + r), type, IN_LANE(y, first + LANE % 16), type);
    }
  }
  return vload4(0, sums);
}

#define __builtin_amdgcn_mfma_f32_16x16x16f16(a, b, c, x, y, z) (c + cdna(as_uint2(a), as_uint2(b), 'h'))
#define __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(a, b, c, x, y, z) (c + cdna(as_uint2(a), as_uint2(b), 'b'))
#define __builtin_amdgcn_mfma_i32_16x16x16i8(a, b, c, x, y, z) (c + convert_int4(cdna((uint2)(a), (uint2)(b), 's')))

// THE REAL FILE
