// The functions of roughness.py, from the two that the target's header has for single numbers.

#define ROUGH(type, part)                                                                          \
  INLINE type rough_exp2_##type(type x) { return (type)(rough_exp2_##part(x.lo), rough_exp2_##part(x.hi)); } \
  INLINE type rough_reciprocal_##type(type x) {                                                    \
    return (type)(rough_reciprocal_##part(x.lo), rough_reciprocal_##part(x.hi));                   \
  }                                                                                                \
  ERF_PLUS_ONE(rough_erf_plus_one, type, rough_exp2_##type)

ERF_PLUS_ONE(rough_erf_plus_one, float, rough_exp2_float)
ROUGH(float2, float)
ROUGH(float4, float2)
ROUGH(float8, float4)
