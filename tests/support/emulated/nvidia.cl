// instructions.cl for a CPU driver, written from the PTX manual's tables of which thread holds what.
// Local memory and the warps' exchanges lie in host memory at HOST_ADDRESS, a region for each group.

#define REGION ((__global uchar *)(HOST_ADDRESS + get_global_id(0) / THREADS * REGION_BYTES))
#define LANE (get_local_id(0) % 32)
#define SLOT(lane) ((__global uint *)(REGION + REGION_BYTES / 2) + (get_local_id(0) / 32 * 32 + (lane)) * 8)
#define SYNCHRONIZE barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE)
#define PTX(text)
#define KEEP_RESIDENT(groups)
#define SUBGROUP_SIZE 32
#define PLACE_IN_GROUP get_local_id(0)
#define LOCAL_ADDRESS(array) 0u

INLINE void publish(uint8 words) {
  SYNCHRONIZE;
  vstore8(words, 0, SLOT(LANE));
  SYNCHRONIZE;
}

INLINE int from_lane(int x, int distance) {
  publish((uint8)(as_uint(x)));
  return as_int(SLOT(LANE ^ distance)[0]);
}

INLINE uint multiply_add_pair(bool is_bfloat, uint a, uint b, uint c) {
#define IN(type) as_uint(to_##type##2(fma(from_##type##2(as_ushort2(a)), from_##type##2(as_ushort2(b)), from_##type##2(as_ushort2(c)))))
  return is_bfloat ? IN(bfloat) : IN(half);
}
INLINE uint masked(uint x, uint kept, uint added) { return (x & kept) | added; }
INLINE uint picked_bytes(uint first, uint second, uint places) {
  uint result = 0;
  for (int i = 0; i < 4; i++) result |= (uint)(upsample(second, first) >> 8 * (places >> 4 * i & 7) & 255) << 8 * i;
  return result;
}

INLINE float greater(float a, float b) { return isnan(a) || isnan(b) ? NAN : fmax(a, b); }
INLINE float rough_exp2_float(float x) { return exp2(x); }
INLINE float rough_reciprocal_float(float x) { return 1 / x; }
// A CPU driver's own may round differently in a chain than outside it, and tests compare the bits.
#define rsqrt(x) (1 / sqrt(x))
INLINE void prefetch_line(__global const void *line) {}
INLINE void count_one(__global int *counter) { atomic_inc(counter); }
INLINE void await_count(__global int *counter, int wanted) {
  while (atomic_add(counter, 0) < wanted) {}
}

#ifdef MMA_TYPES
INLINE void copy_chunk(uint to, __global const void *from, int count, int aligned_bytes) {
  const uchar spoilt = (size_t)from % aligned_bytes ? 0xFF : 0;  // where a GPU would fault
  for (int i = 0; i < 16; i++) REGION[to + i] = spoilt | (i < count ? ((__global const uchar *)from)[i] : 0);
}
#define COMMIT_COPIES
#define AWAIT_COPIES(spared) SYNCHRONIZE

INLINE void put_chunk(uint to, uint4 bits) { vstore4(bits, 0, (__global uint *)(REGION + to)); }

INLINE uint4 load_blocks(uint line, bool transposed) {
  publish((uint8)(line));
  ushort numbers[8];
  for (int i = 0; i < 8; i++) {
    const uint across = LANE % 4 * 2 + i % 2, down = LANE / 4;
    const uint start = SLOT(i / 2 * 8 + (transposed ? across : down))[0];
    numbers[i] = ((__global ushort *)(REGION + start))[transposed ? down : across];
  }
  return as_uint4(vload8(0, numbers));
}

INLINE total_t number_in(uint word, int place, __constant char *type) {
  if (type[0] == 't') return as_float(word & 0xFFFFE000u);
  if (type[0] == 'f') return from_half1((ushort)(word >> 16 * place));
  if (type[0] == 'b') return from_bfloat1((ushort)(word >> 16 * place));
  return type[0] == 's' ? (int)(char)(word >> 8 * place) : (int)(uchar)(word >> 8 * place);
}

INLINE void multiply_fragment(total_t *total, uint4 a, uint2 b) {
  publish((uint8)(a, b, 0, 0));
  const int in_word = MMA_DEPTH[0] == '8' ? 1 : MMA_DEPTH[0] == '1' ? 2 : 4;
  for (int i = 0; i < 4; i++)
    for (int word = 0; word < 8; word++) {
      const uint x = SLOT(LANE / 4 * 4 + word % 4)[i / 2 + word / 4 * 2];
      const uint y = SLOT((LANE % 4 * 2 + i % 2) * 4 + word % 4)[4 + word / 4];
      for (int place = 0; place < in_word; place++)
        total[i] += number_in(x, place, MMA_TYPES) * number_in(y, place, MMA_TYPES + sizeof(MMA_TYPES) / 2);
    }
}

#define FENCE_DEVICE mem_fence(CLK_GLOBAL_MEM_FENCE)
INLINE uint4 load_past_cache(__global const uint4 *from) { return *from; }
#endif
