// What every kernel may use. All of it is OpenCL C 1.2.

#ifdef cl_khr_fp64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#endif

#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("unroll")
#define ALIGNED(bytes) __attribute__((aligned(bytes)))

// Intel's CPU runtime spends up to half of a build on a second copy of the kernel that runs many
// threads in one vector, even for groups of one thread. A hint of 1 forbids that. Larger groups
// get an unknown attribute, which is ignored: a hint of 0, for "any", fails some of their builds.
#ifdef cl_intel_vec_len_hint
#pragma OPENCL EXTENSION cl_intel_vec_len_hint : enable
#define hint_for_1 intel_vec_len_hint(1)
#define HINT(threads) __attribute__((JOIN(hint_for_, threads)))
#else
#define HINT(threads)
#endif
#define KERNEL(threads) __kernel HINT(threads) __attribute__((reqd_work_group_size(threads, 1, 1))) void

// A name that no other kernel in the translation unit has.
#define OWN(name) JOIN(ENTRY, _##name)
#define JOIN(a, b) PASTE(a, b)
#define PASTE(a, b) a##b

// A thread's RUN vectors, of `count` in all. With a RUN of 1 no loop is left, which matters: Intel's
// CPU runtime 2026.2 miscompiles a loop that reads and writes one fixed address.
#define FOR_EACH_IN_RUN(vector, thread, run, count)                                                \
  for (index_t vector = (thread) * (run), taken = 0; taken < (run) && vector < (count); vector++, taken++)
#define FOR_EACH_OWN(vector, group, count)                                                         \
  FOR_EACH_IN_RUN(vector, (index_t)(group) * THREADS + (index_t)get_local_id(0), RUN, count)

// 16-bit floats cross memory as bits and are computed as float, which needs no extension. They are
// converted in registers, because a driver may split vload_half8 on global memory into eight loads.
#define HALF_CONVERSIONS(width, n)                                                                 \
  INLINE float##n from_half##width(ushort##n bits) {                                               \
    return vload_half##n(0, (const half *)&bits);                                                  \
  }                                                                                                \
  INLINE ushort##n to_half##width(float##n x) {                                                    \
    ushort##n bits;                                                                                \
    vstore_half##n##_rte(x, 0, (half *)&bits);                                                     \
    return bits;                                                                                   \
  }                                                                                                \
  INLINE float##n from_bfloat##width(ushort##n bits) {                                             \
    return as_float##n(convert_uint##n(bits) << 16);                                               \
  }                                                                                                \
  INLINE ushort##n to_bfloat##width(float##n x) {                                                  \
    const uint##n nearest_even = as_uint##n(x) + 0x7FFFu + (as_uint##n(x) >> 16 & 1u);             \
    return convert_ushort##n((x != x ? (uint##n)0x7FC00000u : nearest_even) >> 16);                \
  }

HALF_CONVERSIONS(1, )
HALF_CONVERSIONS(2, 2)
HALF_CONVERSIONS(4, 4)
HALF_CONVERSIONS(8, 8)
HALF_CONVERSIONS(16, 16)

// A field of a word, less a zero point, as the bits of a float. Under the right exponent the field
// is a whole number where it lies, so most fields cost one logical instruction and a subtraction.
#define FIELD(n)                                                                                   \
  INLINE uint##n field_uint##n(uint##n word, uint##n place, uint##n zero, uint bits) {             \
    const uint##n at = place * bits & 15u, exponent = (150u - at) << 23;                           \
    const uint##n field = word >> (place * bits & 16u) & (uint##n)((1u << bits) - 1) << at;        \
    return as_uint##n(as_float##n(field | exponent) - as_float##n(zero << at | exponent));         \
  }

FIELD()
FIELD(2)
FIELD(4)
FIELD(8)
FIELD(16)

// 1 + erf(x), the heart of GELU, to within 2e-7 and with no branch. The polynomial is a minimax fit
// of log2(erfc(t)) / t up to 4, beyond which the tail is lost in rounding.
#define ERF_PLUS_ONE(type)                                                                         \
  INLINE type log2_erfc_##type(type t) {                                                           \
    const type high = ((-2.7334705e-05f * t + 3.07144452e-4f) * t - 1.07603136e-3f) * t - 1.38886052e-3f; \
    return ((((high * t + 2.87339333e-2f) * t - 0.14867343f) * t - 0.91838181f) * t - 1.62791061f) * t; \
  }                                                                                                \
  INLINE type erf_plus_one_##type(type x) {                                                        \
    const type tail = fabs(x) > 4.0f ? (type)0 : exp2(log2_erfc_##type(fabs(x)));                  \
    return x > 0.0f ? 2.0f - tail : tail;                                                          \
  }

ERF_PLUS_ONE(float)
ERF_PLUS_ONE(float2)
ERF_PLUS_ONE(float4)
ERF_PLUS_ONE(float8)
ERF_PLUS_ONE(float16)
