"""Quantised tensors, and the products that take them."""

from __future__ import annotations

from typing import Any

import numpy as np

from anydnn import ops
from anydnn.errors import ShapeError
from anydnn.expr.size import ceil_divide, same
from anydnn.graph import movement
from anydnn.graph.compute import widen
from anydnn.graph.leaves import MOST_LITERAL_ELEMENTS, Constant, constant
from anydnn.graph.node import Value, normalize_axis, with_axis
from anydnn.onnx.importing.converters.casts import convert
from anydnn.onnx.importing.converters.spatial import conv_geometry
from anydnn.onnx.importing.fields import joined_fields
from anydnn.onnx.importing.items import (
    Narrow,
    Tensor,
    carrier_of,
    from_codes,
    limits_of,
    numbers_of,
    typed_as,
)
from anydnn.onnx.reading.tensors import dtype_of
from anydnn.onnx.registry import MICROSOFT, converts
from anydnn.ops.channels import per_channel
from anydnn.ops.packed import dequantized
from anydnn.ops.quantized import decoded_from
from anydnn.ops.shapes import along
from anydnn.tensor import dtype as dtypes


def _spread(parameter: Tensor, x: Value, axis: int, block_size: int = 0) -> Value:
    """A scale or zero point for the tensor, for each slice or for each block, fitted to x."""
    numbers = numbers_of(parameter)
    if same(numbers.size, 1):
        return numbers.reshape(())
    axis = normalize_axis(axis, x.ndim)
    if block_size:
        blocks = with_axis(x.shape, axis, ceil_divide(x.shape[axis], block_size))
        if numbers.shape != blocks:
            raise ShapeError(
                f"blocks of {block_size} need parameters {blocks}, got {numbers.shape}"
            )
        return movement.narrow(ops.repeat(numbers, block_size, axis), axis, 0, x.shape[axis])
    return along(numbers, axis, x.ndim) if numbers.ndim == 1 else numbers


def _centered(x: Value, zero_point: Tensor | None, axis: int, block_size: int = 0) -> Value:
    wide = dtypes.float32 if dtypes.is_float(x.dtype) else dtypes.int32
    if zero_point is None:
        return x.astype(wide)
    return x.astype(wide) - _spread(zero_point, x, axis, block_size).astype(wide)


def decoded(
    codes: Value, scale: Tensor, zero_point: Tensor | None, axis: int = 1, block_size: int = 0
) -> Value:
    centered = widen(_centered(codes, zero_point, axis, block_size))
    return centered * _spread(scale, codes, axis, block_size)


def kept_packed(x: Tensor, outputs_axis: int) -> Value:
    """The numbers of x. If they are weights, the device holds them as narrow as the file does."""
    codes = x.codes if isinstance(x, Narrow) and x.codes is not None else numbers_of(x)
    if not isinstance(codes.op, Constant) or codes.ndim < 2 or codes.dtype not in dtypes.BYTES:
        return numbers_of(x)
    bits = next(width for width in (2, 4, 8) if width >= limits_of(x.dtype).bits)
    order = [*range(codes.ndim)] if outputs_axis else [*range(2, codes.ndim), 1, 0]
    packed = ops.keep_packed(codes.transpose(order), bits).transpose(np.argsort(order).tolist())
    return packed if codes is numbers_of(x) else from_codes(packed, x.dtype)


def _decoded_matrix(
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None,
    axis: int,
    block_size: int,
    outputs_axis: int,
    dtype: dtypes.DType,
) -> Value:
    """As `decoded`, for integer weights, which then lie as MatMulNBits' do."""
    codes, limits = numbers_of(x), limits_of(x.dtype)

    def by_output(y: Value) -> Value:
        return y.T if outputs_axis else y

    def by_block(parameter: Tensor) -> Value:
        spread = _spread(parameter, codes, axis, block_size)
        spread = spread.reshape(*[1] * (2 - spread.ndim), *spread.shape)
        rows = by_output(numbers_of(parameter) if block_size and spread.size > 1 else spread)
        return movement.broadcast(rows, (outputs, rows.shape[1]))

    def unsigned(y: Value) -> Value:
        return joined_fields(y.astype(np.uint8) + -limits.min & (1 << limits.bits) - 1, limits.bits)

    outputs, length = by_output(codes).shape
    scales = by_block(scale)
    zeros = -limits.min if zero_point is None else by_block(zero_point)
    if isinstance(zeros, Value):
        zeros = unsigned(movement.broadcast(zeros, scales.shape))
    packed = unsigned(by_output(codes))
    rows = dequantized(packed, scales, zeros, limits.bits, block_size or 1, length, dtype)
    return by_output(rows)


def _rounded(x: Value, zero_point: Value | int, dtype: dtypes.DType) -> Value:
    limits = limits_of(dtype)
    codes = ops.clip(ops.round(widen(x)) + zero_point, int(limits.min), int(limits.max))
    return codes.astype(carrier_of(dtype))


@converts("QuantizeLinear")
@converts("QuantizeLinear", domain=MICROSOFT)
def quantize_linear(
    x: Value,
    scale: Tensor,
    zero_point: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Tensor:
    usual = np.dtype(np.uint8) if zero_point is None else zero_point.dtype
    dtype = dtype_of(output_dtype) if output_dtype else usual
    divisor = _spread(scale, x, axis, block_size)
    divided_as = dtype_of(precision) if precision else divisor.dtype
    quotient = widen(x) / widen(divisor)
    quotient = quotient.astype(divided_as if dtypes.is_float(divided_as) else "float32")
    offset = 0 if zero_point is None else _spread(zero_point, x, axis, block_size)
    if dtypes.is_float(carrier_of(dtype)):
        return convert(quotient if zero_point is None else quotient + offset, dtype, bool(saturate))
    return typed_as(_rounded(quotient, offset, dtype), dtype)


@converts("DequantizeLinear")
@converts("DequantizeLinear", domain=MICROSOFT)
def dequantize_linear(
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Value:
    numbers = numbers_of(x)
    # Convolutions have their outputs first, and so has a matrix with a scale for each row.
    is_by_row = numbers_of(scale).ndim > 0 and axis in (0, -2) and not block_size
    is_along_rows = block_size > 0 and axis in (1, -1)
    outputs_axis = 0 if numbers.ndim > 2 or is_by_row or is_along_rows else -1
    dtype = dtype_of(output_dtype) if output_dtype else numbers_of(scale).dtype
    is_matrix = isinstance(numbers.op, Constant) and numbers.ndim == 2
    if is_matrix and numbers.dtype in dtypes.BYTES and numbers.size > MOST_LITERAL_ELEMENTS:
        y = _decoded_matrix(x, scale, zero_point, axis, block_size, outputs_axis, dtype)
    else:
        y = decoded(kept_packed(x, outputs_axis), scale, zero_point, axis, block_size).astype(dtype)
    if block_size or x.dtype not in dtypes.BYTES:
        return y
    zero = constant(0, x.dtype) if zero_point is None else zero_point
    parameters = (_spread(parameter, numbers, axis) for parameter in (scale, zero))
    ranked = (p.reshape([1] * (y.ndim - p.ndim) + [*p.shape]) for p in parameters)
    return decoded_from(y, numbers, *ranked)


@converts("DynamicQuantizeLinear")
def dynamic_quantize_linear(x: Value) -> tuple[Value, Value, Value]:
    low, high, byte = ops.minimum(ops.min(x), 0), ops.maximum(ops.max(x), 0), np.dtype(np.uint8)
    scale = ops.where(high == low, 1, (high - low) / 255)
    zero_point = _rounded(-low / scale, 0, byte)
    return _rounded(x / scale, zero_point, byte), scale, zero_point


@converts("MatMulInteger")
def matmul_integer(
    a: Value, b: Value, a_zero_point: Tensor | None = None, b_zero_point: Tensor | None = None
) -> Value:
    if dtypes.is_float(a.dtype) or dtypes.is_float(b.dtype):
        return _centered(a, a_zero_point, -2) @ _centered(b, b_zero_point, -1)
    a_zero = None if a_zero_point is None else _spread(a_zero_point, a, -2)
    b_zero = None if b_zero_point is None else _spread(b_zero_point, b, -1)
    return ops.integer_matmul(a, b, a_zero, b_zero)


def scaled_product(
    a: Value,
    a_scale: Value,
    a_zero_point: Tensor | None,
    b: Value,
    b_scale: Value,
    b_zero_point: Tensor | None,
) -> Value:
    y = widen(matmul_integer(a, b, a_zero_point, b_zero_point))
    return y * (widen(_spread(a_scale, y, -2)) * widen(_spread(b_scale, y, -1)))


@converts("QLinearMatMul")
def qlinear_matmul(
    a: Tensor,
    a_scale: Value,
    a_zero_point: Tensor,
    b: Tensor,
    b_scale: Value,
    b_zero_point: Tensor,
    y_scale: Value,
    y_zero_point: Tensor,
) -> Tensor:
    y = scaled_product(numbers_of(a), a_scale, a_zero_point, numbers_of(b), b_scale, b_zero_point)
    return quantize_linear(y, widen(y_scale), y_zero_point, axis=-2)


@converts("ConvInteger", forwards_to=conv_geometry)
def conv_integer(
    x: Value,
    weights: Value,
    x_zero_point: Value | None = None,
    w_zero_point: Value | None = None,
    **attributes: Any,
) -> Value:
    layout = conv_geometry(x, weights, **attributes)
    return ops.integer_convolution(x, weights, x_zero_point, w_zero_point, *layout)


@converts("QLinearConv", forwards_to=conv_geometry)
def qlinear_conv(
    x: Value,
    x_scale: Value,
    x_zero_point: Value,
    weights: Value,
    w_scale: Value,
    w_zero_point: Value,
    y_scale: Value,
    y_zero_point: Value,
    bias: Value | None = None,
    **attributes: Any,
) -> Tensor:
    y = conv_integer(x, weights, x_zero_point, w_zero_point, **attributes)
    y = y if bias is None else y + per_channel("bias", bias, y)
    return quantize_linear(widen(y) * (x_scale * _spread(w_scale, y, 1)), y_scale, y_zero_point)
