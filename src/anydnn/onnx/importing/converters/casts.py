"""Changes of type, including those to the types that devices lack."""

from __future__ import annotations

import math

import numpy as np

from anydnn import ops
from anydnn.errors import ModelError, UnsupportedError
from anydnn.graph.node import Value
from anydnn.onnx.importing.items import (
    STRING,
    Item,
    Narrow,
    Tensor,
    carrier_of,
    limits_of,
    numbers_of,
)
from anydnn.onnx.reading.tensors import dtype_of
from anydnn.onnx.registry import choose, converts
from anydnn.tensor import dtype as dtypes
from anydnn.tensor.dtype import DType

_NOT_ON_HOST = "strings are cast only in the main graph, and where the types can be inferred"
_MANTISSA_BITS = 23
_EXPONENT_MASK = 0x7F800000
# For each rounding mode, what carries a float32's mantissa into its exponent.
_CARRIES = {"down": 0, "nearest": 1 << (_MANTISSA_BITS - 1), "up": (1 << _MANTISSA_BITS) - 1}


def _power_of_two(x: Value, carry: int = 0) -> Value:
    """|x| with its mantissa rounded away."""
    bits = ops.bitcast(abs(x), dtypes.int32) + carry
    return ops.bitcast(bits & _EXPONENT_MASK, dtypes.float32)


def _to_exponent_only(x: Value, dtype: DType, saturate: bool, round_mode: str) -> Value:
    limits = limits_of(dtype)
    least, greatest = float(limits.smallest_normal), float(limits.max)
    rounded = _power_of_two(x, choose("round_mode", round_mode, _CARRIES))
    # The least power is a subnormal float32, so what lies below it shows as a zero exponent.
    rounded = ops.where(ops.isnan(x), x, ops.where(rounded == 0, least, rounded))
    if saturate:
        return ops.minimum(rounded, greatest)
    return ops.where((rounded > greatest) | (x == 0), math.nan, rounded)


def _to_small_float(x: Value, dtype: DType, saturate: bool) -> Value:
    limits = limits_of(dtype)
    greatest = float(limits.max)
    binade = ops.clip(_power_of_two(x), float(limits.smallest_normal), 2 * greatest)
    spacing = _power_of_two(binade) * 2.0**-limits.nmant
    # The reciprocal of a power of two is exact when taken on its bits; a division need not be.
    inverse_bits = (254 << _MANTISSA_BITS) - ops.bitcast(spacing, dtypes.int32)
    rounded = ops.round(x * ops.bitcast(inverse_bits, dtypes.float32)) * spacing
    overflow = float(np.asarray(math.inf, np.float32).astype(dtype))
    if saturate or math.isfinite(overflow):
        return ops.clip(rounded, -greatest, greatest)
    return ops.where(abs(rounded) > greatest, x * overflow, rounded)


def _to_small_integer(x: Value, dtype: DType) -> Value:
    limits = limits_of(dtype)
    # The standard leaves a float out of range open. It converts as it does in NumPy, where some
    # releases of ml_dtypes wrap it and others give 0.
    if dtypes.is_float(x.dtype) and not np.float32(limits.min - 1).astype(dtype):
        x = ops.where((x > limits.min - 1) & (x < limits.max + 1), x, 0)
    low, high = int(limits.min), int(limits.max)
    wrapped = ((x.astype(dtypes.int32) - low) & (high - low)) + low
    return wrapped.astype(carrier_of(dtype))


def convert(x: Value, dtype: DType, saturate: bool = True, round_mode: str = "up") -> Tensor:
    if dtype == STRING:
        raise UnsupportedError(_NOT_ON_HOST)
    if dtype in dtypes.ALL:
        if dtypes.is_float(x.dtype) and dtypes.is_integer(dtype) and dtype.itemsize < 4:
            x = x.astype(dtypes.int32)  # so that it wraps, as in other runtimes
        return x.astype(dtype)
    if carrier_of(dtype) != dtypes.float32:
        return Narrow(_to_small_integer(x, dtype), dtype)
    x = x.astype(dtypes.float32)
    if limits_of(dtype).nmant == 0:
        return Narrow(_to_exponent_only(x, dtype, saturate, round_mode), dtype)
    return Narrow(_to_small_float(x, dtype, saturate), dtype)


def _cast(x: Item, dtype: DType, saturate: int, round_mode: str) -> Tensor:
    if not isinstance(x, Value | Narrow):
        raise ModelError("its input must be a tensor")
    if x.dtype == STRING and dtype != STRING:
        raise UnsupportedError(_NOT_ON_HOST)
    return x if x.dtype == STRING else convert(numbers_of(x), dtype, bool(saturate), round_mode)


@converts("Cast")
def cast(x: Item, *, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return _cast(x, dtype_of(to), saturate, round_mode)


@converts("CastLike")
def cast_like(x: Item, like: Item, *, saturate: int = 1, round_mode: str = "up") -> Tensor:
    if not isinstance(like, Value | Narrow):
        raise ModelError("its second input must be a tensor")
    return _cast(x, like.dtype, saturate, round_mode)


@converts("BitCast")
def bit_cast(x: Value, *, to: int) -> Value:
    if x.dtype == dtypes.bool_:
        x = x.astype(np.uint8)
    if dtype_of(to) == dtypes.bool_:
        return ops.bitcast(x, np.uint8) != 0
    return ops.bitcast(x, dtype_of(to))
