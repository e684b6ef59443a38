"""Arithmetic, comparisons, activations and random numbers."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from anydnn import ops
from anydnn.expr.size import Size, same
from anydnn.graph import compute
from anydnn.graph.leaves import constant, single_number
from anydnn.graph.node import Value
from anydnn.ops.random import mixed
from anydnn.tensor import dtype as dtypes
from anydnn.tensor.dtype import DType
from anydnn.torch.converters.registry import converts, number

_UNARY = (
    "abs acos acosh asin asinh atan atanh ceil cos cosh erf exp expm1 floor log log1p log2 "
    "reciprocal relu round rsqrt sigmoid silu sin sinh sqrt tan tanh trunc"
)
_ARITHMETIC: dict[str, Callable[..., Value]] = {
    **{name: getattr(ops, name) for name in _UNARY.split()},
    "neg": ops.negative,
    "sign sgn": lambda x: ops.where(ops.isnan(x), 0, ops.sign(x)),
    "log10": lambda x: ops.log(x) / math.log(10),
    "exp2": lambda x: ops.power(2.0, x),
    "fmax": lambda a, b: ops.where((a > b) | ops.isnan(b), a, b),
    "fmin": lambda a, b: ops.where((a < b) | ops.isnan(b), a, b),
    "atan2": ops.atan2,
    "maximum": ops.maximum,
    "minimum": ops.minimum,
    "mul.Tensor mul.Scalar": ops.multiply,
    "div.Tensor div.Scalar": ops.divide,
    "fmod.Tensor fmod.Scalar": lambda a, b: ops.fmod(a, _divisor(b)),
    "remainder.Tensor remainder.Scalar": lambda a, b: a % _divisor(b),
    "pow.Tensor_Tensor pow.Scalar": ops.power,
    "bitwise_not": ops.invert,
    "bitwise_and.Tensor bitwise_and.Scalar": ops.bitwise_and,
    "bitwise_or.Tensor bitwise_or.Scalar": ops.bitwise_or,
    "bitwise_xor.Tensor bitwise_xor.Scalar": ops.bitwise_xor,
    "bitwise_left_shift.Tensor bitwise_left_shift.Tensor_Scalar": ops.left_shift,
    "bitwise_right_shift.Tensor bitwise_right_shift.Tensor_Scalar": ops.right_shift,
    "clamp clamp.Tensor hardtanh": ops.clip,
    "leaky_relu": ops.leaky_relu,
}
_COMPARISONS = {
    "eq": ops.equal,
    "ne": ops.not_equal,
    "lt": ops.less,
    "le": ops.less_equal,
    "gt": ops.greater,
    "ge": ops.greater_equal,
}
_PREDICATES = "isnan isinf logical_not logical_and logical_or logical_xor"


def _divisor(b: Value) -> Value:
    if dtypes.is_float(b.dtype) or single_number(b):
        return b
    return b + compute.require(b != 0, "an integer is divided by zero").astype(b.dtype)


for _names, _function in _ARITHMETIC.items():
    converts(*_names.split(), promotion="to result")(_function)
for _name, _function in _COMPARISONS.items():
    converts(f"{_name}.Tensor", f"{_name}.Scalar", promotion="to common")(_function)
for _name in _PREDICATES.split():
    converts(_name)(getattr(ops, _name))


def scaled(x: Value, factor: Any) -> Value:
    is_one = factor == 1 if isinstance(factor, float | bool) else same(factor, 1)
    return x if is_one else x * number(factor, dtypes.computed_as(x.dtype))


@converts("add.Tensor", "add.Scalar", promotion="to result")
def _add(a: Value, b: Value, factor: Value | None = None, *, alpha: Any = 1) -> Value:
    return a + (scaled(b, alpha) if factor is None else b * factor)


@converts("sub.Tensor", "sub.Scalar", promotion="to result")
def _subtract(a: Value, b: Value, factor: Value | None = None, *, alpha: Any = 1) -> Value:
    return a - (scaled(b, alpha) if factor is None else b * factor)


@converts("div.Tensor_mode", "div.Scalar_mode", promotion="to result")
def _divide(a: Value, b: Value, *, rounding_mode: str | None) -> Value:
    b = _divisor(b)
    if rounding_mode == "trunc":
        return ops.trunc(compute.elementwise("divide", a, b))
    return a // b if rounding_mode == "floor" else a / b


@converts("pow.Tensor_Scalar", promotion="to result")
def _power(x: Value, exponent: Value) -> Value:
    """PyTorch takes the root, which differs from the power at -0 and at minus infinity."""
    return ops.rsqrt(x) if single_number(exponent) == -0.5 else x**exponent


@converts("where.self")
def _where(condition: Value, chosen: Value, other: Value, *, dtype: DType) -> Value:
    return ops.where(condition, compute.cast(chosen, dtype), compute.cast(other, dtype))


@converts("gelu")
def _gelu(x: Value, *, approximate: Any) -> Value:
    return ops.gelu(x, approximate)


@converts("elu")
def _elu(x: Value, alpha: float, scale: float, input_scale: float) -> Value:
    return scaled(ops.where(x > 0, x, alpha * ops.expm1(x * input_scale)), scale)


@converts("native_dropout")
def _dropout(x: Value, rate: float, train: bool | None, *, key: Value) -> tuple[Value, Value]:
    if train is False:
        return x, ops.full(x.shape, True)
    is_kept = ops.uniform(key, x.shape) >= rate
    return scaled(x * is_kept, 0 if rate == 1 else 1 / (1 - rate)), is_kept


@converts("rand")
def _rand(shape: Sequence[Size], *, key: Value, dtype: DType) -> Value:
    numbers = ops.uniform(key, shape)
    if dtype not in dtypes.HALVES:
        return numbers
    steps = 2**11 if dtype == dtypes.float16 else 2**8  # Rounding to nearest could give 1.
    return ops.floor(numbers * steps) / steps


@converts("randn")
def _randn(shape: Sequence[Size], *, key: Value) -> Value:
    radius, angle = (ops.uniform(mixed(key, constant(part)), shape) for part in (0, 1))
    return ops.sqrt(-2 * ops.log(radius)) * ops.cos(2 * math.pi * angle)


@converts("rand_like")
def _rand_like(x: Value, *, key: Value, dtype: DType) -> Value:
    return _rand(x.shape, key=key, dtype=dtype)


@converts("randn_like")
def _randn_like(x: Value, *, key: Value) -> Value:
    return _randn(x.shape, key=key)


@converts("bernoulli", "bernoulli.p")
def _bernoulli(x: Value, chance: float | None = None, *, key: Value) -> Value:
    return ops.uniform(key, x.shape) < (x if chance is None else chance)
