"""Mixtures of experts: onnxruntime's MoE and QMoE, and the standard's GroupedMatMul."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from anydnn import ops
from anydnn.errors import ShapeError, UnsupportedError
from anydnn.expr.size import ceil_divide
from anydnn.graph.compute import check_index, widen
from anydnn.graph.node import Value
from anydnn.onnx.importing.fields import (
    FIELD_WIDTHS,
    from_cutlass_order,
    joined_fields,
    split_fields,
)
from anydnn.onnx.importing.items import Tensor, numbers_of
from anydnn.onnx.registry import MICROSOFT, choose, converts
from anydnn.ops.experts import by_experts, expert_product
from anydnn.ops.packed import dequantized, from_float4, in_panels
from anydnn.records import record
from anydnn.tensor.dtype import DType, bfloat16

_FLOAT4_BLOCKS = {"int": None, "fp4": 32, "nvfp4": 16}
_GATED = ("swiglu", "geglu")
_ACTIVATIONS: dict[str, Callable[[Value], Value]] = {
    "identity": lambda x: x,
    "relu": ops.relu,
    "relu2": lambda x: ops.square(ops.relu(x)),
    "silu": ops.silu,
    **dict.fromkeys(("gelu", "geglu"), partial(ops.gelu, approximate="tanh")),
}
_SPARSE_MIXER_MARGIN = 0.02


@record
class _Projection:
    matrices: Callable[[int, int], Value]
    """From the counts of outputs and inputs to weights of the shape (experts, outputs, inputs)."""
    bias: Value | None
    size: int
    """The number of weights, in all."""


def _sparsely_mixed(logits: Value, best: Value, is_taken: Value) -> Value:
    """Phi-3.5's weight for a choice: a softmax over the remaining experts that score near it."""
    is_far = (best - logits) / ops.maximum(abs(logits), best) > _SPARSE_MIXER_MARGIN
    return 1 / ops.sum(ops.where(is_far | is_taken, 0, ops.exp(logits - best)), -1)


def _routed(
    logits: Value, given: Value | None, k: int, normalises: int, mixes_sparsely: int
) -> tuple[Value, Value]:
    """Each token's experts and their weights. Of two that score alike, the later one wins."""
    best, from_end = ops.top_k(ops.flip(logits, 1), k)
    chosen = logits.shape[1] - 1 - from_end
    if mixes_sparsely:
        is_taken = ops.cumsum(ops.one_hot(chosen, logits.shape[1], dtype="int32"), 1)
        is_taken = ops.pad(is_taken[:, :-1], [0, (1, 0), 0]) > 0
        return chosen, _sparsely_mixed(logits[:, None], best[..., None], is_taken)
    if given is not None:
        weights = widen(ops.take_along_axis(given, chosen, 1))
        return chosen, weights / ops.sum(weights, 1, True) if normalises else weights
    if normalises:
        return chosen, ops.softmax(best)
    return chosen, ops.take_along_axis(ops.softmax(logits), chosen, 1)


def mixture(
    x: Value,
    logits: Value,
    routing_weights: Value | None,
    projections: Sequence[_Projection | None],
    *,
    activation_alpha: float = 1.0,
    activation_beta: float = 0.0,
    activation_type: str = "relu",
    k: int = 1,
    normalize_routing_weights: int = 0,
    swiglu_fusion: int = 0,
    swiglu_limit: float = math.inf,
    swiglu_limit_after_activation: int = 0,
    use_sparse_mixer: int = 0,
) -> Value:
    """The second projection of the activated first one, which a third may multiply."""
    first, second, third = projections
    assert first is not None and second is not None
    tokens = x.reshape(-1, x.shape[-1])
    if logits.ndim != 2 or logits.shape[0] != tokens.shape[0] or k < 1:
        raise ShapeError(f"it cannot choose {k} experts for {x.shape} by scores of {logits.shape}")
    count, width = int(logits.shape[1]), int(x.shape[-1])
    inner = second.size // (count * width)
    is_fused = activation_type in _GATED and third is None
    shapes = ((1 + is_fused) * inner, width), (width, inner), (inner, width)
    for number, (projection, shape) in enumerate(zip(projections, shapes, strict=True), 1):
        if projection is not None and projection.size != count * math.prod(shape):
            raise ShapeError(f"fc{number} must hold {count} matrices of {shape}")

    def limited(y: Value, least: float = -math.inf) -> Value:
        return y if swiglu_limit == math.inf else ops.clip(y, least, swiglu_limit)

    def swish(y: Value) -> Value:
        return y * ops.sigmoid(y * activation_alpha)

    def limited_swish(y: Value) -> Value:
        return limited(swish(y)) if swiglu_limit_after_activation else swish(limited(y))

    known = _ACTIVATIONS | {"swiglu": limited_swish}
    activate = choose("activation_type", activation_type, known, UnsupportedError)
    is_in_halves = choose("swiglu_fusion", swiglu_fusion, {0: False, 1: False, 2: True})

    def layer(rows: Value, experts: Value) -> Value:
        def projected(y: Value, by: _Projection, shape: tuple[int, int]) -> Value:
            return expert_product(y, experts, by.matrices(*shape), by.bias)

        gate = projected(rows, first, shapes[0])
        factor = None if third is None else projected(rows, third, shapes[2])
        if is_fused:
            gate, factor = (
                ops.split(gate, 2, 2) if is_in_halves else (gate[..., ::2], gate[..., 1::2])
            )
        if factor is not None and activation_type == "swiglu":
            factor = limited(factor, -swiglu_limit) + activation_beta
        hidden = activate(gate) if factor is None else activate(gate) * factor
        return projected(hidden, second, shapes[1])

    chosen, weights = _routed(
        widen(logits), routing_weights, k, normalize_routing_weights, use_sparse_mixer
    )
    y = ops.sum(widen(by_experts(tokens, chosen, count, layer)) * weights[..., None], 1)
    return y.astype(x.dtype).reshape(x.shape)


@converts("MoE", domain=MICROSOFT, forwards_to=mixture)
def moe(
    x: Value,
    logits: Value,
    weights1: Value,
    bias1: Value | None = None,
    weights2: Value | None = None,
    bias2: Value | None = None,
    weights3: Value | None = None,
    bias3: Value | None = None,
    **attributes: Any,
) -> Value:
    def plain(weights: Value | None, bias: Value | None) -> _Projection | None:
        if weights is None:
            return None
        # Older files declare the last two axes the other way round, over the same bytes.
        return _Projection(
            lambda *shape: in_panels(weights.reshape(-1, *shape)), bias, int(weights.size)
        )

    if weights2 is None:
        raise ShapeError("it needs fc2_experts_weights")
    projections = plain(weights1, bias1), plain(weights2, bias2), plain(weights3, bias3)
    return mixture(x, logits, None, projections, **attributes)


def _from_integers(
    codes: Value,
    scales: Value,
    zero_points: Value | None,
    bits: int,
    block_size: int,
    is_shuffled: bool,
    dtype: DType,
    rows: int,
    depth: int,
) -> Value:
    count = codes.shape[0]
    if is_shuffled:
        codes = from_cutlass_order(codes, rows, depth, bits)
    blocks = int(scales.size // (count * rows))
    block_size = block_size if block_size > 0 and scales.ndim == 3 else depth // max(blocks, 1)
    if scales.size != count * rows * ceil_divide(depth, block_size):
        raise ShapeError(f"the scales {scales.shape} do not fit {count} matrices of {rows, depth}")
    middle: Value | int = 1 << (bits - 1)
    if zero_points is not None and zero_points.ndim == 2:  # neighbouring rows share a byte
        middle = split_fields(zero_points, bits)[:, :rows, None]
    elif zero_points is not None:
        middle = zero_points.reshape(count, rows, ceil_divide(blocks * bits, 8))
    codes, scales = codes.reshape(count, rows, -1), scales.reshape(count, rows, blocks)
    return dequantized(codes, scales, middle, bits, block_size, depth, dtype)


def _from_small_floats(
    codes: Value,
    scales: Tensor,
    factors: Value | None,
    block_size: int,
    is_by_row: bool,
    dtype: DType,
    rows: int,
    depth: int,
) -> Value:
    """Weights of 4-bit floats, with an 8-bit float for each block and a factor for each expert."""
    count = codes.shape[0]
    if factors is None or numbers_of(scales).shape != (count, rows, depth // block_size):
        raise ShapeError(f"4-bit floats need a scale for each {block_size}, and a global scale")
    if not is_by_row:
        fields = split_fields(codes, 4).reshape(count, depth, rows)
        codes = joined_fields(ops.swapaxes(fields, 1, 2), 4)
    exact_scales = numbers_of(scales).astype(bfloat16)
    return from_float4(codes.reshape(count, rows, depth // 2), exact_scales, factors, dtype)


@converts("QMoE", domain=MICROSOFT, forwards_to=mixture)
def quantized_moe(
    x: Value,
    logits: Value,
    *given: Tensor | None,
    accuracy_level: int = 0,
    block_size: int = 0,
    expert_weight_bits: int = 4,
    fc1_expert_weight_bits: int = 0,
    fc2_expert_weight_bits: int = 0,
    fc3_expert_weight_bits: int = 0,
    quant_type: str = "int",
    weights_prepacked: int = -1,
    **attributes: Any,
) -> Value:
    """`given` has each projection's weights, scales and bias; then their zero points, the routing
    weights, two global scales, and scales of activations. `accuracy_level` permits coarser
    arithmetic than x's, which is never used here.
    """
    inputs: list[Any] = [*given, *[None] * (19 - len(given))]
    zero_points, routing_weights, factors = inputs[9:12], inputs[12], [*inputs[13:15], None]
    if any(scale is not None for scale in inputs[15:]):
        raise UnsupportedError("scales of activations are not implemented")
    float_block = choose("quant_type", quant_type, _FLOAT4_BLOCKS, UnsupportedError)
    if any(inputs[place] is None for place in (0, 1, 3, 4)):
        raise ShapeError("it needs the weights and scales of fc1 and fc2")
    widths = fc1_expert_weight_bits, fc2_expert_weight_bits, fc3_expert_weight_bits
    bits = [
        choose("expert_weight_bits", n or expert_weight_bits, FIELD_WIDTHS, UnsupportedError)
        for n in widths
    ]
    # Files for CUDA leave weights_prepacked out as others do, but have (experts, inputs, outputs).
    is_by_column = (
        inputs[0].shape[2] * 8 != x.shape[-1] * bits[0] or inputs[3].shape[1] != x.shape[-1]
    )
    is_shuffled = weights_prepacked == 1 or (weights_prepacked == -1 and is_by_column)

    def projection(n: int) -> _Projection | None:
        codes, scales, bias = inputs[3 * n : 3 * n + 3]
        if codes is None:
            return None
        if float_block:
            is_by_row = quant_type == "nvfp4" and weights_prepacked == 1
            matrices = partial(
                _from_small_floats, codes, scales, factors[n], float_block, is_by_row
            )
        else:
            matrices = partial(
                _from_integers, codes, scales, zero_points[n], bits[n], block_size, is_shuffled
            )
        return _Projection(partial(matrices, x.dtype), bias, int(codes.size) * 8 // bits[n])

    return mixture(x, logits, routing_weights, [*map(projection, range(3))], **attributes)


@converts("GroupedMatMul")
def grouped_matmul(
    x: Value, weights: Value, groups: Value, bias: Value | None = None, *, transB: int = 0
) -> Value:
    if (x.ndim, weights.ndim, groups.ndim) != (2, 3, 2) or groups.shape[0] != x.shape[0]:
        shapes = f"{x.shape}, {weights.shape} and {groups.shape}"
        raise ShapeError(f"it takes rows, a stack of matrices and each row's groups, got {shapes}")
    matrices = in_panels(weights if transB else ops.swapaxes(weights, 1, 2))
    layer = partial(expert_product, weights=matrices, bias=bias)
    return by_experts(x, check_index(groups, weights.shape[0]), weights.shape[0], layer)
