"""The operators that onnxruntime's quantisers leave in files."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from anydnn import ops
from anydnn.errors import ShapeError, UnsupportedError
from anydnn.expr.size import Size, ceil_divide, count
from anydnn.graph.compute import widen
from anydnn.graph.node import Value, normalize_axis
from anydnn.onnx.importing.converters import activations, spatial
from anydnn.onnx.importing.converters.attention import attend_to_projections
from anydnn.onnx.importing.converters.microsoft import embed_layer_normalization
from anydnn.onnx.importing.converters.quantization import (
    decoded,
    dynamic_quantize_linear,
    kept_packed,
    quantize_linear,
    scaled_product,
)
from anydnn.onnx.importing.converters.recurrent import layer, lstm
from anydnn.onnx.importing.fields import FIELD_WIDTHS, from_cutlass_order
from anydnn.onnx.importing.items import Tensor, looked_up, numbers_of
from anydnn.onnx.registry import MICROSOFT, choose, converts, require_defaults
from anydnn.ops.packed import dequantized
from anydnn.tensor import dtype as dtypes

# What the 4-bit codes of bitsandbytes stand for: small floats, or quantiles of the normal law.
_FP4 = np.outer([1, -1], [0, 0.0625, 8, 12, 4, 6, 2, 3]).ravel() / 12
_NF4 = np.ravel(
    [
        [-1.0, -0.69619280, -0.52507305, -0.39491749, -0.28444138, -0.18477343, -0.09105004, 0.0],
        [0.07958030, 0.16093020, 0.24611230, 0.33791524, 0.44070983, 0.56261700, 0.72295684, 1.0],
    ]
)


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
    y = scaled_product(a, a_scale, a_zero_point, b, b_scale, b_zero_point)
    return (y if bias is None else y + bias).astype(a_scale.dtype)


@converts("DynamicQuantizeMatMul", domain=MICROSOFT)
def dynamic_quantize_matmul(
    a: Value, b: Value, b_scale: Value, b_zero_point: Value | None = None, bias: Value | None = None
) -> Value:
    quantized, scale, zero_point = dynamic_quantize_linear(a)
    return matmul_integer_to_float(quantized, b, scale, b_scale, zero_point, b_zero_point, bias)


@converts("QAttention", domain=MICROSOFT, forwards_to=attend_to_projections)
def quantized_attention(
    x: Value,
    weights: Value,
    bias: Value,
    x_scale: Value,
    w_scale: Value,
    mask: Value | None = None,
    x_zero_point: Value | None = None,
    w_zero_point: Value | None = None,
    past: Value | None = None,
    **attributes: Any,
) -> tuple[Value, ...]:
    y = matmul_integer_to_float(x, weights, x_scale, w_scale, x_zero_point, w_zero_point, bias)
    return attend_to_projections(y, mask, past, None, **attributes)


@converts("QEmbedLayerNormalization", domain=MICROSOFT)
def quantized_embed_layer_normalization(
    tokens: Value, segments: Value | None = None, *given: Value | None, epsilon: float = 1e-12
) -> tuple[Value, ...]:
    """After five tables and the mask come the tables' scales, and then their zero points."""
    tables = [
        None if codes is None or scale is None else decoded(kept_packed(codes, -1), scale, zero)
        for codes, scale, zero in zip(given[:5], given[6:11], given[11:], strict=True)
    ]
    return embed_layer_normalization(tokens, segments, *tables, given[5], epsilon=epsilon)


@converts("QGemm", domain=MICROSOFT)
def quantized_gemm(
    a: Value,
    a_scale: Value,
    a_zero_point: Value,
    b: Value,
    b_scale: Value,
    b_zero_point: Value,
    c: Value | None = None,
    y_scale: Value | None = None,
    y_zero_point: Value | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    a, b = a.T if transA else a, b.T if transB else b
    sums = ops.integer_matmul(a, b, a_zero_point, b_zero_point)
    y = widen(sums if c is None else sums + c) * (a_scale * b_scale * alpha)
    return y if y_scale is None else quantize_linear(y, y_scale, y_zero_point)


def _in_rows(x: Value, name: str, rows: Size, length: Size) -> Value:
    if x.size != rows * length:
        raise ShapeError(f"{name} {x.shape} must hold {rows} rows of {length}")
    return x.reshape(rows, length)


def _by_block(
    scales: Value, zero_points: Tensor | None, rows: Size, blocks: Size, bits: int
) -> tuple[Value, Value | int]:
    """Both in rows, whatever shape the file gives them."""
    scales = _in_rows(scales, "the scales", rows, blocks)
    if zero_points is None:
        return scales, 1 << (bits - 1)
    zeros = numbers_of(zero_points)
    length = blocks if dtypes.is_float(zeros.dtype) else ceil_divide(blocks * bits, 8)
    return scales, _in_rows(zeros, "the zero points", rows, length)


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
    weight_prepacked: int = 0,
) -> Value:
    """`accuracy_level` permits coarser arithmetic than a's, which is never used here."""
    bits, blocks = choose("bits", bits, FIELD_WIDTHS, UnsupportedError), ceil_divide(K, block_size)
    codes = _in_rows(packed, "the weights", N, blocks * block_size * bits // 8)
    if choose("weight_prepacked", weight_prepacked, {0: False, 1: True, 2: True}, UnsupportedError):
        codes = from_cutlass_order(codes, N, K, bits, interleaved=weight_prepacked == 1)[0]
    grouping = block_size if groups is None else groups[:K]
    scales, zeros = _by_block(scales, zero_points, N, blocks, bits)
    y = a @ dequantized(codes, scales, zeros, bits, grouping, K, a.dtype).T
    return y if bias is None else y + bias


@converts("MatMulBnb4", domain=MICROSOFT)
def matmul_bnb4(
    a: Value,
    packed: Value,
    scales: Value,
    *,
    K: int,
    N: int,
    block_size: int,
    quant_type: int,
    training_mode: int = 0,
    transB: int = 1,
) -> Value:
    """The blocks run on from row to row, and a byte holds its first code in its upper half."""
    require_defaults(transB=(transB, 1))
    codes = ops.flatten(ops.stack([packed >> 4, packed & 15], -1))[: N * K].reshape(N, K)
    table = choose("quant_type", quant_type, {0: _FP4, 1: _NF4})
    factors = ops.repeat(ops.flatten(scales), block_size, 0)[: N * K].reshape(N, K).T
    return a @ (looked_up(table, ops.keep_packed(codes.T, 4)) * factors).astype(a.dtype)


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
    if isinstance(table, Value):  # bytes, which hold unsigned fields along the last axis
        bits = choose("bits", bits, FIELD_WIDTHS, UnsupportedError)
        *outer, length = table.shape
        length, rows = length * 8 // bits, count(outer)
        if normalize_axis(quantize_axis, table.ndim) != len(outer):
            raise UnsupportedError(
                f"bytes are quantised along their last axis, not {quantize_axis}"
            )
        given = _by_block(scales, zero_points, rows, ceil_divide(length, block_size), bits)
        codes = table.reshape(rows, -1)
        weights = dequantized(codes, *given, bits, block_size, length, scales.dtype)
        weights = weights.reshape(*outer, length)
    else:
        weights = decoded(kept_packed(table, -1), scales, zero_points, quantize_axis, block_size)
    return ops.take(weights, indices, gather_axis).astype(scales.dtype)


@converts("DynamicQuantizeLSTM", domain=MICROSOFT, forwards_to=layer)
def dynamic_quantize_lstm(
    x: Value, w: Value, r: Value, *rest: Value, input_forget: int = 0, **attributes: Any
) -> tuple[Value, ...]:
    """Only the weights are quantised: the activations keep their precision."""

    def matrix(codes: Value, scale: Value, zero_point: Value) -> Value:
        scale, zero_point = (p.reshape(codes.shape[0], 1, -1) for p in (scale, zero_point))
        return ops.swapaxes(decoded(kept_packed(codes, -1), scale, zero_point), 1, 2)

    matrices = matrix(w, *rest[5:7]), matrix(r, *rest[7:])
    return lstm(x, *matrices, *rest[:5], input_forget=input_forget, **attributes)


def _on_real_numbers(op: Callable[..., Value], operands: int, given: tuple[Any, ...]) -> Tensor:
    """`given` has each operand with its scale and zero point, and then those of the result."""
    y = op(*(decoded(*given[3 * n : 3 * n + 3]) for n in range(operands)))
    scale, zero_point = given[3 * operands], (*given, None)[3 * operands + 1]
    zero_point = ops.zeros((), given[0].dtype) if zero_point is None else zero_point
    return quantize_linear(y, scale, zero_point)


@converts("QLinearAdd", domain=MICROSOFT)
def qlinear_add(*given: Value | None) -> Tensor:
    return _on_real_numbers(ops.add, 2, given)


@converts("QLinearMul", domain=MICROSOFT)
def qlinear_mul(*given: Value | None) -> Tensor:
    return _on_real_numbers(ops.multiply, 2, given)


@converts("QLinearSigmoid", domain=MICROSOFT)
def qlinear_sigmoid(*given: Value | None) -> Tensor:
    return _on_real_numbers(ops.sigmoid, 1, given)


@converts("QLinearLeakyRelu", domain=MICROSOFT)
def qlinear_leaky_relu(*given: Value | None, alpha: float = 0.01) -> Tensor:
    return _on_real_numbers(lambda x: ops.leaky_relu(x, alpha), 1, given)


@converts("QLinearSoftmax", domain=MICROSOFT)
def qlinear_softmax(*given: Value | None, axis: int = -1, opset: int) -> Tensor:
    """`opset` is an attribute here: that of the Softmax which it stands for."""
    return _on_real_numbers(lambda x: activations.softmax(x, axis=axis, opset=opset), 1, given)


@converts("QLinearWhere", domain=MICROSOFT)
def qlinear_where(condition: Value, *given: Value | None) -> Tensor:
    return _on_real_numbers(lambda a, b: ops.where(condition, a, b), 2, given)


@converts("QLinearConcat", domain=MICROSOFT)
def qlinear_concat(scale: Value, zero_point: Value, *given: Value | None, axis: int) -> Tensor:
    operands = (*given, scale, zero_point)
    return _on_real_numbers(lambda *parts: ops.concatenate(parts, axis), len(given) // 3, operands)


def _pooled(pool: Callable[[Value], Value], channels_last: int, given: tuple[Any, ...]) -> Tensor:
    axis = -1 if channels_last else 1
    return _on_real_numbers(
        lambda x: ops.moveaxis(pool(ops.moveaxis(x, axis, 1)), 1, axis), 1, given
    )


@converts("QLinearGlobalAveragePool", domain=MICROSOFT)
def qlinear_global_average_pool(*given: Value | None, channels_last: int = 0) -> Tensor:
    return _pooled(spatial.global_average_pool, channels_last, given)


@converts("QLinearAveragePool", domain=MICROSOFT, forwards_to=spatial.pool_geometry)
def qlinear_average_pool(
    *given: Value | None, channels_last: int = 0, count_include_pad: int = 0, **attributes: Any
) -> Tensor:
    pool = partial(spatial.average_pool, count_include_pad=count_include_pad, **attributes)
    return _pooled(pool, channels_last, given)
