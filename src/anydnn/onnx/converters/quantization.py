"""Quantised tensors, and the products that take them."""

from __future__ import annotations

from typing import Any

import numpy as np

from anydnn import ops
from anydnn.expr.size import same
from anydnn.graph import movement
from anydnn.graph.compute import widen
from anydnn.graph.node import Value, normalize_axis
from anydnn.onnx.converters.casts import convert
from anydnn.onnx.converters.recurrent import layer, lstm
from anydnn.onnx.converters.spatial import conv
from anydnn.onnx.items import Tensor, carrier_of, limits_of, numbers_of, typed_as
from anydnn.onnx.registry import MICROSOFT, choose, converts
from anydnn.onnx.tensors import dtype_of
from anydnn.ops.shapes import along
from anydnn.tensor import dtype as dtypes

_FIELD_WIDTHS = {2: 2, 4: 4, 8: 8}


def _spread(parameter: Tensor, x: Value, axis: int, block_size: int = 0) -> Value:
    """A scale or zero point for the tensor, for each slice or for each block, fitted to x."""
    numbers = numbers_of(parameter)
    if same(numbers.size, 1):
        return numbers.reshape(())
    axis = normalize_axis(axis, x.ndim)
    if block_size:
        return movement.narrow(ops.repeat(numbers, block_size, axis), axis, 0, x.shape[axis])
    return along(numbers, axis, x.ndim) if numbers.ndim == 1 else numbers


def _centered(x: Value, zero_point: Tensor | None, axis: int, block_size: int = 0) -> Value:
    wide = dtypes.float32 if dtypes.is_float(x.dtype) else dtypes.int32
    if zero_point is None:
        return x.astype(wide)
    return x.astype(wide) - _spread(zero_point, x, axis, block_size).astype(wide)


def _rounded(x: Value, zero_point: Value | int, dtype: dtypes.DType) -> Value:
    limits = limits_of(dtype)
    return ops.clip(ops.round(widen(x)) + zero_point, int(limits.min), int(limits.max)).astype(
        carrier_of(dtype)
    )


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
    dtype = (
        dtype_of(output_dtype)
        if output_dtype
        else zero_point.dtype
        if zero_point is not None
        else np.dtype(np.uint8)
    )
    divisor = _spread(scale, x, axis, block_size)
    divided_as = dtype_of(precision) if precision else divisor.dtype
    quotient = (widen(x) / widen(divisor)).astype(
        divided_as if dtypes.is_float(divided_as) else "float32"
    )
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
    factor = _spread(scale, numbers, axis, block_size)
    y = widen(_centered(numbers, zero_point, axis, block_size)) * factor
    return y.astype(dtype_of(output_dtype) if output_dtype else factor.dtype)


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
    return _centered(a, a_zero_point, -2) @ _centered(b, b_zero_point, -1)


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
    y = widen(matmul_integer(numbers_of(a), numbers_of(b), a_zero_point, b_zero_point))
    y = y * (widen(_spread(a_scale, y, -2)) * widen(_spread(b_scale, y, -1)))
    return quantize_linear(y, widen(y_scale), y_zero_point, axis=-2)


@converts("MatMulIntegerToFloat", domain=MICROSOFT)
def matmul_integer_to_float(
    a: Value,
    b: Value,
    a_scale: Value,
    b_scale: Value,
    a_zero_point: Value | None = None,
    b_zero_point: Value | None = None,
    bias: Value | None = None,
) -> Value:
    y = widen(matmul_integer(a, b, a_zero_point, b_zero_point))
    y = y * (_spread(a_scale, y, -2) * _spread(b_scale, y, -1))
    return (y if bias is None else y + bias).astype(a_scale.dtype)


@converts("DynamicQuantizeMatMul", domain=MICROSOFT)
def dynamic_quantize_matmul(
    a: Value, b: Value, b_scale: Value, b_zero_point: Value | None = None, bias: Value | None = None
) -> Value:
    quantized, scale, zero_point = dynamic_quantize_linear(a)
    return matmul_integer_to_float(quantized, b, scale, b_scale, zero_point, b_zero_point, bias)


@converts("ConvInteger", forwards_to=conv)
def conv_integer(
    x: Value,
    weights: Value,
    x_zero_point: Value | None = None,
    w_zero_point: Value | None = None,
    **attributes: Any,
) -> Value:
    return conv(_centered(x, x_zero_point, 1), _centered(weights, w_zero_point, 0), **attributes)


@converts("QLinearConv", forwards_to=conv)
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
    y = conv(_centered(x, x_zero_point, 1), _centered(weights, w_zero_point, 0), bias, **attributes)
    return quantize_linear(widen(y) * (x_scale * _spread(w_scale, y, 1)), y_scale, y_zero_point)


def _unpacked(packed: Value, bits: int) -> Value:
    """The fields of each byte on the last axis, lowest first."""
    shifts = ops.arange(0, 8, bits, dtype=np.uint8)
    return ops.flatten((packed[..., None] >> shifts) & ((1 << bits) - 1), -2)


@converts("MatMulNBits", domain=MICROSOFT)
def matmul_n_bits(
    a: Value,
    packed: Value,
    scales: Value,
    zero_points: Value | None = None,
    groups: Value | None = None,
    bias: Value | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
) -> Value:
    """`accuracy_level` permits coarser arithmetic than a's, which is never used here."""
    bits = choose("bits", bits, _FIELD_WIDTHS)
    scales = widen(scales).reshape(N, -1)

    def per_element(per_block: Value) -> Value:
        if groups is None:
            return ops.repeat(per_block, block_size, 1)[:, :K]
        return ops.take(per_block, groups[:K], 1)

    middle: Value | int = 1 << (bits - 1)
    if zero_points is not None:
        rows = zero_points.reshape(N, -1)
        middle = per_element(widen(rows if dtypes.is_float(rows.dtype) else _unpacked(rows, bits)))
    weights = (widen(_unpacked(packed.reshape(N, -1), bits)[:, :K]) - middle) * per_element(scales)
    return ops.linear(a, weights.astype(a.dtype), bias)


@converts("GatherBlockQuantized", domain=MICROSOFT)
def gather_block_quantized(
    table: Tensor,
    indices: Value,
    scales: Value,
    zero_points: Tensor | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Value:
    numbers, middle = numbers_of(table), zero_points
    if isinstance(table, Value):  # bytes, which hold unsigned fields along the last axis
        bits = choose("bits", bits, _FIELD_WIDTHS)
        numbers, middle = _unpacked(table, bits), ops.full((), 1 << (bits - 1))
        if zero_points is not None:
            middle = _unpacked(numbers_of(zero_points), bits)[..., : scales.shape[-1]]
    weights = dequantize_linear(numbers, scales, middle, axis=quantize_axis, block_size=block_size)
    return ops.take(weights, indices, gather_axis)


@converts("DynamicQuantizeLSTM", domain=MICROSOFT, forwards_to=layer)
def dynamic_quantize_lstm(
    x: Value,
    weights: Value,
    recurrence: Value,
    bias: Value | None = None,
    lengths: Value | None = None,
    initial_h: Value | None = None,
    initial_c: Value | None = None,
    peepholes: Value | None = None,
    *quantization: Value,
    input_forget: int = 0,
    **attributes: Any,
) -> tuple[Value, ...]:
    """Only the weights are quantised: the activations keep their precision."""

    def decoded(codes: Value, scale: Value, zero_point: Value) -> Value:
        by_column = (p.reshape(codes.shape[0], 1, -1) for p in (scale, zero_point))
        return ops.swapaxes(dequantize_linear(codes, *by_column), 1, 2)

    matrices = decoded(weights, *quantization[:2]), decoded(recurrence, *quantization[2:])
    others = bias, lengths, initial_h, initial_c, peepholes
    return lstm(x, *matrices, *others, input_forget=input_forget, **attributes)
