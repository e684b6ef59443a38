"""The elementwise core ops in ONNX."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from anydnn.errors import UnsupportedError
from anydnn.graph.compute import elementwise
from anydnn.graph.leaves import constant, single_number
from anydnn.graph.node import Value
from anydnn.onnx.exporting.operators import converted, operator, retyped, working_type
from anydnn.ops import ceil, exp, floor, isnan, log, sqrt, where
from anydnn.tensor import dtype as dtypes
from anydnn.tensor.dtype import DType

_SAME_NAME = "abs acos acosh asin asinh atan atanh ceil cos cosh equal erf exp floor less log round"
_OPERATORS = {
    **{name: name.title() for name in f"{_SAME_NAME} sin sinh sqrt tan tanh add".split()},
    "subtract": "Sub",
    "multiply": "Mul",
    "divide": "Div",
    "power": "Pow",
    "negative": "Neg",
    "maximum": "Max",
    "minimum": "Min",
    "less_equal": "LessOrEqual",
    "fmod": "Mod",
    **{name: f"Bitwise{name.title()}" for name in ("and", "or", "xor", "not")},
}
_ON_BOOLS = {
    **{name: name.title() for name in ("and", "or", "xor", "not", "equal")},
    "add": "Or",
    "maximum": "Or",
    "multiply": "And",
    "minimum": "And",
}


def _expm1(x: Value) -> Value:
    """Kahan's way: the rounding of exp cancels between the two factors."""
    u = exp(x)
    return where(abs(x) < 1, where(u == 1, x, (u - 1) * x / log(u)), u - 1)


def _log1p(x: Value) -> Value:
    u = 1 + x
    return where(abs(x) < 1, where(u == 1, x, log(u) * x / (u - 1)), log(u))


def _has_minus_sign(x: Value) -> Value:
    return (x < 0) | (1 / x < 0)


def _atan2(a: Value, b: Value) -> Value:
    """The first quadrant's angle, mirrored. Two zeros give 0 there, and two infinities pi / 4."""
    slope = where(abs(a) == abs(b), (a != 0).astype(a.dtype), abs(a / b))
    angle = elementwise("atan", slope)
    angle = where(_has_minus_sign(b), math.pi - angle, angle)
    return where(_has_minus_sign(a), -angle, angle)


def _shifted(direction: str, a: Value, count: Value) -> Value:
    """BitShift takes unsigned types alone, and says nothing of counts beyond the width."""
    if direction == "RIGHT" and a.dtype.kind == "i":
        flip = where(a < 0, constant(-1, a.dtype), constant(0, a.dtype))
        unsigned = converted(a ^ flip, np.dtype(np.uint64))
        return converted(_shifted(direction, unsigned, count), a.dtype) ^ flip
    bits = [converted(x, np.dtype(np.uint64)) for x in (a, count)]
    moved = converted(operator("BitShift", bits, (a + count).shape, direction=direction), a.dtype)
    return where(bits[1] < 64, moved, constant(0, a.dtype))


_FORMULAS: dict[str, Callable[..., Value]] = {
    "not_equal": lambda a, b: ~(a == b),
    "rsqrt": lambda x: 1 / sqrt(x),
    "log2": lambda x: log(x) / math.log(2),
    "trunc": lambda x: where(x < 0, ceil(x), floor(x)),
    "expm1": _expm1,
    "log1p": _log1p,
    "atan2": _atan2,
    "shift_left": partial(_shifted, "LEFT"),
    "shift_right": partial(_shifted, "RIGHT"),
}


def _integer_division(function: str, y: Value, a: Value, b: Value) -> Value:
    """A zero divisor gives zero here, and would stop a runtime."""
    is_safe = single_number(b) not in (None, 0)
    a, b = (retyped(x, working_type(a)) for x in (a, b))
    quotient = operator("Div", [a, b if is_safe else where(b == 0, 1, b)], y.shape)
    result = quotient if function == "divide" else a - quotient * b
    return result if is_safe else where(b == 0, 0, result)


def mapped(function: str, y: Value, *operands: Value) -> Value:
    first = operands[0]
    if first.dtype == dtypes.bool_ and function in _ON_BOOLS:
        return operator(_ON_BOOLS[function], operands, y.shape)
    if not dtypes.is_float(first.dtype):
        if function in ("floor", "ceil", "trunc", "round"):
            return first
        if function in ("divide", "fmod"):
            return _integer_division(function, y, *operands)
        if function in ("negative", "abs") and first.dtype.kind == "u":
            return first if function == "abs" else 0 - first
    if function in _FORMULAS:
        return _FORMULAS[function](*(retyped(x, dtypes.computed_as(x.dtype)) for x in operands))
    inputs = [retyped(x, working_type(*operands)) for x in operands]
    dtype = dtypes.bool_ if function in ("equal", "less", "less_equal") else None
    return operator(_OPERATORS[function], inputs, y.shape, dtype, fmod=function == "fmod" or None)


def selected(y: Value, condition: Value, chosen: Value, other: Value) -> Value:
    dtype = dtypes.int64 if y.dtype == np.uint64 else working_type(chosen, other)
    branches = [retyped(branch, dtype) for branch in (chosen, other)]
    return operator("Where", [condition, *branches], y.shape, dtype)


def cast(x: Value, dtype: DType) -> Value:
    if dtypes.is_float(x.dtype) and dtypes.is_integer(dtype):
        # ONNX leaves NaNs and numbers out of range undefined.
        x, limits = retyped(x, dtypes.computed_as(x.dtype)), np.iinfo(dtype)
        is_high = x >= float(limits.max)
        inside = where(is_high | isnan(x), 0, elementwise("maximum", x, float(limits.min)))
        return where(is_high, constant(limits.max, dtype), converted(inside, dtype))
    return retyped(x, dtype) if dtype == dtypes.computed_as(x.dtype) else converted(x, dtype)


def reinterpreted(x: Value, dtype: DType) -> Value:
    if not (dtypes.is_integer(x.dtype) and dtypes.is_integer(dtype)):
        raise UnsupportedError(f"ONNX cannot read the bits of {x.dtype} as {dtype}")
    return converted(x, dtype)
