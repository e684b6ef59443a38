"""Elementwise mathematics and logic, with NumPy's names, promotion and broadcasting."""

from __future__ import annotations

import math

from numpy.typing import DTypeLike

from anydnn.graph import compute
from anydnn.graph.leaves import as_value, constant, single_number
from anydnn.graph.node import Value
from anydnn.graph.operators import binary, unary
from anydnn.graph.primitive import primitive
from anydnn.tensor import dtype as dtypes

exp = unary("exp", "e ** x.")
expm1 = unary("expm1", "e ** x - 1, accurate near 0.")
log = unary("log", "The natural logarithm.")
log2 = unary("log2", "The logarithm to base 2.")
log1p = unary("log1p", "log(1 + x), accurate near 0.")
sqrt = unary("sqrt", "The square root.")
rsqrt = unary("rsqrt", "1 / sqrt(x).")
erf = unary("erf", "The error function.")
sin = unary("sin", "The sine.")
cos = unary("cos", "The cosine.")
tan = unary("tan", "The tangent.")
asin = unary("asin", "The inverse sine.")
acos = unary("acos", "The inverse cosine.")
atan = unary("atan", "The inverse tangent.")
sinh = unary("sinh", "The hyperbolic sine.")
cosh = unary("cosh", "The hyperbolic cosine.")
tanh = unary("tanh", "The hyperbolic tangent.")
asinh = unary("asinh", "The inverse hyperbolic sine.")
acosh = unary("acosh", "The inverse hyperbolic cosine.")
atanh = unary("atanh", "The inverse hyperbolic tangent.")
floor = unary("floor", "Rounds down.")
ceil = unary("ceil", "Rounds up.")
trunc = unary("trunc", "Rounds toward zero.")
round = unary("round", "Rounds to the nearest whole number, and halves to the even one.")
atan2 = binary("atan2", "The angle of the point whose y is a and whose x is b.")
fmod = binary("fmod", "The remainder of a / b, with the sign of a.")
maximum = binary("maximum", "The greater of a and b. A NaN wins.")
minimum = binary("minimum", "The lesser of a and b. A NaN wins.")


@primitive
def where(condition: Value, chosen: Value, other: Value) -> Value:
    """`chosen` where the condition is true, and `other` elsewhere."""
    return compute.select(condition, chosen, other)


@primitive
def clip(x: Value, min: Value | None = None, max: Value | None = None) -> Value:
    """x, raised to `min` and then lowered to `max`."""
    x = x if min is None else maximum(x, min)
    return x if max is None else minimum(x, max)


@clip.define_gradient
def _(
    grad: Value, result: Value, x: Value, min: Value | None, max: Value | None
) -> dict[str, Value]:
    # On a bound, PyTorch's clamp passes the gradient on, and its ReLU6 does not.
    is_kept = constant(True) if min is None else x >= min
    is_kept = is_kept if max is None else is_kept & (x <= max)
    if min is not None and max is not None and (single_number(min), single_number(max)) == (0, 6):
        is_kept = (result > 0) & (result < 6)
    rest = where(is_kept, 0, grad)
    if min is None or max is None:
        return {"x": where(is_kept, grad, 0), "min": rest, "max": rest}
    is_lowered = maximum(x, min) >= max
    bounds = {"min": where(is_lowered, 0, rest), "max": where(is_lowered, rest, 0)}
    return {"x": where(is_kept, grad, 0), **bounds}


@primitive
def square(x: Value) -> Value:
    """x * x."""
    return x * x


@primitive
def reciprocal(x: Value) -> Value:
    """1 / x."""
    return 1 / x


@primitive
def sign(x: Value) -> Value:
    """-1, 0 or 1. A NaN stays."""
    one = compute.cast(as_value(1), x.dtype)
    return where(x > 0, one, where(x < 0, -one, x * 0))


@primitive
def isnan(x: Value) -> Value:
    """Whether x is not a number."""
    return x != x


@primitive
def isinf(x: Value) -> Value:
    """Whether x is an infinity of either sign."""
    return abs(x) == math.inf


@primitive
def isfinite(x: Value) -> Value:
    """Whether x is neither an infinity nor a NaN."""
    return abs(x) < math.inf


@primitive
def logical_not(x: Value) -> Value:
    """Whether x is zero."""
    return ~compute.cast(x, dtypes.bool_)


@primitive
def logical_and(a: Value, b: Value) -> Value:
    """Whether neither a nor b is zero."""
    return compute.cast(a, dtypes.bool_) & compute.cast(b, dtypes.bool_)


@primitive
def logical_or(a: Value, b: Value) -> Value:
    """Whether a or b is not zero."""
    return compute.cast(a, dtypes.bool_) | compute.cast(b, dtypes.bool_)


@primitive
def logical_xor(a: Value, b: Value) -> Value:
    """Whether just one of a and b is zero."""
    return compute.cast(a, dtypes.bool_) ^ compute.cast(b, dtypes.bool_)


@primitive
def bitcast(x: Value, dtype: DTypeLike) -> Value:
    """The same bits as another type of the same width."""
    target = dtypes.as_dtype(dtype)
    return x if target == x.dtype else compute.Bitcast(x.dtype, target)(x)
