// Vectors of the two functions that the target's header has for single numbers.

INLINE float2 rough_exp2_float2(float2 x) { return (float2)(rough_exp2_float(x.lo), rough_exp2_float(x.hi)); }
INLINE float4 rough_exp2_float4(float4 x) { return (float4)(rough_exp2_float2(x.lo), rough_exp2_float2(x.hi)); }
INLINE float8 rough_exp2_float8(float8 x) { return (float8)(rough_exp2_float4(x.lo), rough_exp2_float4(x.hi)); }
INLINE float2 rough_reciprocal_float2(float2 x) { return (float2)(rough_reciprocal_float(x.lo), rough_reciprocal_float(x.hi)); }
INLINE float4 rough_reciprocal_float4(float4 x) { return (float4)(rough_reciprocal_float2(x.lo), rough_reciprocal_float2(x.hi)); }
INLINE float8 rough_reciprocal_float8(float8 x) { return (float8)(rough_reciprocal_float4(x.lo), rough_reciprocal_float4(x.hi)); }
