// The PTX instructions that NVIDIA's GPUs have from sm_80. Local memory is addressed in bytes.

#define PTX(text) asm volatile(text ::: "memory")
#define LOCAL_ADDRESS(array) ((uint)(size_t)(array))

// Asks that so many groups fit a multiprocessor. The runtime turns the comment into a directive.
#define KEEP_RESIDENT(groups) PTX("//RESIDENT " QUOTED(groups))
#define QUOTED(x) #x

#define SUBGROUP_SIZE 32
#define PLACE_IN_GROUP get_local_id(0)

// What the thread of this warp whose lane differs by `distance` holds.
INLINE int from_lane(int x, int distance) {
  int other;
  asm volatile("shfl.sync.bfly.b32 %0, %1, %2, 31, -1;" : "=r"(other) : "r"(x), "r"(distance));
  return other;
}

// One instruction rounds two numbers.
#define ROUND_PAIR(type, bits, low, high) asm("cvt.rn." type "x2.f32 %0, %2, %1;" : "=r"(bits) : "f"(low), "f"(high))
INLINE uint round_pair(bool is_bfloat, float2 x) {
  uint bits;
  if (is_bfloat) ROUND_PAIR("bf16", bits, x.s0, x.s1);
  else ROUND_PAIR("f16", bits, x.s0, x.s1);
  return bits;
}
INLINE ushort8 round_vector(bool is_bfloat, float8 x) {
  return as_ushort8((uint4)(round_pair(is_bfloat, x.s01), round_pair(is_bfloat, x.s23),
                            round_pair(is_bfloat, x.s45), round_pair(is_bfloat, x.s67)));
}
#define to_half8(x) round_vector(false, x)
#define to_bfloat8(x) round_vector(true, x)

// Taken as four words, eight such numbers are one load. The compiler would otherwise make it two.
INLINE float2 widen_pair(bool is_bfloat, uint bits) {
  float low = as_float(bits << 16), high = as_float(bits & 0xFFFF0000u);
  if (!is_bfloat)
    asm("{ .reg .b16 l, h; mov.b32 {l, h}, %2; cvt.f32.f16 %0, l; cvt.f32.f16 %1, h; }" : "=f"(low), "=f"(high) : "r"(bits));
  return (float2)(low, high);
}
INLINE float8 widen_vector(bool is_bfloat, uint4 bits) {
  return (float8)(widen_pair(is_bfloat, bits.x), widen_pair(is_bfloat, bits.y),
                  widen_pair(is_bfloat, bits.z), widen_pair(is_bfloat, bits.w));
}
#define from_half8(bits) widen_vector(false, as_uint4(bits))
#define from_bfloat8(bits) widen_vector(true, as_uint4(bits))

INLINE uint multiply_add_pair(bool is_bfloat, uint a, uint b, uint c) {
  uint result;
  if (is_bfloat) asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  else asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  return result;
}

// x & kept | added. With two constants, the compiler would make it two instructions.
INLINE uint masked(uint x, uint kept, uint added) {
  uint result;
  asm("lop3.b32 %0, %1, %2, %3, 0xEA;" : "=r"(result) : "r"(x), "r"(kept), "r"(added));
  return result;
}

// Each hexadecimal digit of `places` picks one of the two words' eight bytes.
INLINE uint picked_bytes(uint first, uint second, uint places) {
  uint result;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(first), "r"(second), "r"(places));
  return result;
}

INLINE float greater(float a, float b) {
  float result;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b));
  return result;
}

// The hardware's own, which are off by two steps of a float and know no subnormal numbers.
INLINE float rough_reciprocal_float(float x) {
  float reciprocal;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(reciprocal) : "f"(x));
  return reciprocal;
}
INLINE float rough_exp2_float(float x) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x));
  return power;
}

INLINE void prefetch_line(__global const void *line) { asm volatile("prefetch.global.L2 [%0];" :: "l"(line)); }

// What a group wrote before it counted can be read by any that has seen the count.
INLINE void count_one(__global int *counter) {
  asm volatile("red.release.gpu.global.add.s32 [%0], 1;" :: "l"(counter) : "memory");
}
INLINE void await_count(__global int *counter, int wanted) {
  for (int count = -1; count < wanted;)
    asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(count) : "l"(counter) : "memory");
}

#ifdef MMA_TYPES
// Starts to copy `count` bytes, which zeros fill up to 16. Only whole chunks can go past the first cache.
#define COPY_PIECE(cache, bytes, at, count)                                                                     \
  asm volatile("cp.async." cache ".shared.global [%0], [%1], " #bytes ", %2;"                                   \
               :: "r"(to + at), "l"((__global const uchar *)from + at), "r"(count) : "memory")
INLINE void copy_chunk(uint to, __global const void *from, int count, int aligned_bytes) {
  if (aligned_bytes == 16) COPY_PIECE("cg", 16, 0, count);
  else if (aligned_bytes == 8) UNROLL for (int at = 0; at < 16; at += 8) COPY_PIECE("ca", 8, at, clamp(count - at, 0, 8));
  else UNROLL for (int at = 0; at < 16; at += 4) COPY_PIECE("ca", 4, at, clamp(count - at, 0, 4));
}
#define COMMIT_COPIES PTX("cp.async.commit_group;")
#define AWAIT_COPIES(spared) asm volatile("cp.async.wait_group %0;" :: "n"(spared) : "memory")

INLINE void put_chunk(uint to, uint4 bits) {
  asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};"
               :: "r"(to), "r"(bits.x), "r"(bits.y), "r"(bits.z), "r"(bits.w) : "memory");
}

INLINE uint4 get_chunk(uint from) {
  uint a, b, c, d;
  asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];" : "=r"(a), "=r"(b), "=r"(c), "=r"(d) : "r"(from) : "memory");
  return (uint4)(a, b, c, d);
}

// Four blocks of 8 lines of 16 bytes. Each thread points at one line, and gets 4 bytes of each block.
INLINE uint4 load_blocks(uint line, bool transposed) {
  uint a, b, c, d;
  if (transposed)
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(a), "=r"(b), "=r"(c), "=r"(d) : "r"(line) : "memory");
  else
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(a), "=r"(b), "=r"(c), "=r"(d) : "r"(line) : "memory");
  return (uint4)(a, b, c, d);
}

// Adds the product of 16 and 8 lines of 32 bytes to a warp's 16 x 8 totals.
INLINE void multiply_fragment(total_t *total, uint4 a, uint2 b) {
  asm("mma.sync.aligned.m16n8k" MMA_DEPTH ".row.col." MMA_TOTAL "." MMA_TYPES "." MMA_TOTAL
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : TOTAL(total[0]), TOTAL(total[1]), TOTAL(total[2]), TOTAL(total[3])
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y));
}

// These two let one group read what another has written.
#define FENCE_DEVICE PTX("fence.acq_rel.gpu;")
INLINE uint4 load_past_cache(__global const uint4 *from) {
  uint a, b, c, d;
  asm volatile("ld.global.cg.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(a), "=r"(b), "=r"(c), "=r"(d) : "l"(from) : "memory");
  return (uint4)(a, b, c, d);
}
#endif
