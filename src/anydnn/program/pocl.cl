// In some of PoCL's functions of vectors, one lane spoils the others. Beside an angle beyond 2^23,
// sin, cos and tan are 0.01 off. In 64 bits, pow is wrong beside a zero, and fmod may never return.
// Its functions of single numbers are right, so such vectors are taken apart.

#ifdef POCL_DEVICE_ADDRESS_BITS

#define OVERLOADED static inline __attribute__((overloadable))
#define EACH_LANE(x) _Pragma("unroll 1") for (int lane = 0; lane < vec_step(x); lane++)

#define OF_ONE(name, type) OVERLOADED type apart_##name(type x) { return _cl_##name(x); }
#define OF_TWO(name, type) OVERLOADED type apart_##name(type x, type y) { return _cl_##name(x, y); }
#define OF_ONE_APART(name, type)                                                                   \
  OVERLOADED type apart_##name(type x) {                                                           \
    if (all(fabs(x) < 0x1p23f)) return _cl_##name(x);                                              \
    EACH_LANE(x) x[lane] = _cl_##name(x[lane]);                                                    \
    return x;                                                                                      \
  }
#define OF_TWO_APART(name, type)                                                                   \
  OVERLOADED type apart_##name(type x, type y) {                                                   \
    EACH_LANE(x) x[lane] = _cl_##name(x[lane], y[lane]);                                           \
    return x;                                                                                      \
  }
#define MENDED(type, periodic, of_two)                                                             \
  OF_ONE(sin, type) OF_ONE(cos, type) OF_ONE(tan, type) OF_TWO(pow, type) OF_TWO(fmod, type)       \
  MENDED_VECTOR(type##2, periodic, of_two) MENDED_VECTOR(type##3, periodic, of_two)                \
  MENDED_VECTOR(type##4, periodic, of_two) MENDED_VECTOR(type##8, periodic, of_two)                \
  MENDED_VECTOR(type##16, periodic, of_two)
#define MENDED_VECTOR(type, periodic, of_two)                                                      \
  periodic(sin, type) periodic(cos, type) periodic(tan, type) of_two(pow, type) of_two(fmod, type)

#undef sin
#undef cos
#undef tan
#undef pow
#undef fmod

MENDED(float, OF_ONE_APART, OF_TWO)
#ifdef cl_khr_fp64
MENDED(double, OF_ONE, OF_TWO_APART)
#endif

#define sin apart_sin
#define cos apart_cos
#define tan apart_tan
#define pow apart_pow
#define fmod apart_fmod

#endif
