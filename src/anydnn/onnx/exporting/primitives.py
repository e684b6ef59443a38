"""The primitives that have an ONNX operator of their own.

A rule gets the primitive's first result and its arguments, with float operands in one type. It
returns None where the operator does not cover them, or where runtimes are known not to.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from anydnn import ops
from anydnn.expr.size import has_symbols
from anydnn.graph.leaves import constant
from anydnn.graph.node import Node, Value, normalize_axis
from anydnn.graph.primitive import Call, Primitive, values_in
from anydnn.onnx.exporting.core import best_positions
from anydnn.onnx.exporting.operators import (
    operator,
    operators,
    retyped,
    sides,
    vector,
    working_type,
)
from anydnn.onnx.exporting.recurrent import lstm
from anydnn.ops import spatial
from anydnn.ops.convolution import correlate
from anydnn.ops.shapes import normalize_axes
from anydnn.tensor import dtype as dtypes

Rule = Callable[..., Any]

_RULES: dict[Primitive[Any], Rule] = {ops.lstm: lstm}
_TAKE_SYMBOLS: set[Primitive[Any]] = {ops.interpolate, ops.top_k}


def _translates(*primitives: Primitive[Any]) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        _RULES.update(dict.fromkeys(primitives, rule))
        return rule

    return register


def translate_primitive(node: Node, op: Call) -> list[Value] | None:
    primitive, y = op.primitive, node.results[0]
    if primitive not in _RULES or (has_symbols(op.parameters) and primitive not in _TAKE_SYMBOLS):
        return None
    lengths = op.arguments(node.operands).get("lengths")
    tensors = [y, *(x for x in node.operands if x is not lengths)]
    # onnxruntime has most of these operators for float32 and float16 alone.
    if not all(dtypes.computed_as(x.dtype) == dtypes.float32 for x in tensors):
        return None
    dtype = working_type(*tensors)
    operands = [x if x is lengths else retyped(x, dtype) for x in node.operands]
    results = _RULES[primitive](y, **op.arguments(operands))
    return None if results is None else list(values_in(results))


def _activation(type: str, **renamed: str) -> Rule:
    def rule(y: Value, x: Value, **parameters: Any) -> Value:
        attributes = {renamed.get(name, name): value for name, value in parameters.items()}
        attributes = {k: v if isinstance(v, str) else float(v) for k, v in attributes.items()}
        return operator(type, [x], y.shape, **attributes)

    return rule


_RULES |= {
    ops.relu: _activation("Relu"),
    ops.leaky_relu: _activation("LeakyRelu", negative_slope="alpha"),
    ops.sigmoid: _activation("Sigmoid"),
    ops.gelu: _activation("Gelu"),
    ops.elu: _activation("Elu"),
    ops.selu: _activation("Selu", scale="gamma"),
    ops.softplus: _activation("Softplus"),
    ops.softsign: _activation("Softsign"),
    ops.hard_sigmoid: _activation("HardSigmoid"),
    ops.hard_swish: _activation("HardSwish"),
}


@_translates(ops.activation)
def _(y: Value, x: Value, function: str, a: Any, b: Any) -> Value | None:
    type = {"relu_negative_slope": "LeakyRelu", "elu": "Elu", "softrelu": "Softplus"}.get(function)
    if type is None or not isinstance(a, int | float | None):
        return None
    return operator(type, [x], y.shape, alpha=None if a is None else float(a))


def _flat(x: Value | None) -> Value | None:
    return None if x is None else ops.flatten(x)


def _windows(windows: spatial.Geometry) -> dict[str, Any]:
    return {
        "strides": windows.stride,
        "pads": sides(windows.padding),
        "dilations": windows.dilation,
    }


@_translates(ops.convolution, correlate)
def _(
    y: Value, x: Value, weights: Value, groups: int, bias: Value | None = None, **placement: Any
) -> Value | None:
    if placement.pop("output_size", None) is not None:
        return None
    windows = _windows(spatial.geometry(x.ndim - 2, **placement))
    return operator("Conv", [x, weights, _flat(bias)], y.shape, group=groups, **windows)


@_translates(ops.deconvolution)
def _(
    y: Value,
    x: Value,
    weights: Value,
    bias: Value | None,
    groups: int,
    output_padding: Any,
    output_size: Any,
    **placement: Any,
) -> Value | None:
    windows = spatial.geometry(x.ndim - 2, **placement)
    extras = [extra for extra, _ in spatial.padding_per_axis(output_padding, x.ndim - 2)]
    if output_size is not None or any(e >= s for e, s in zip(extras, windows.stride, strict=True)):
        return None
    attributes: dict[str, Any] = _windows(windows) | {"group": groups, "output_padding": extras}
    return operator("ConvTranspose", [x, weights, _flat(bias)], y.shape, **attributes)


@_translates(ops.pooling)
def _(
    y: Value,
    x: Value,
    mode: str,
    size: Any,
    stride: Any,
    ceil_mode: bool,
    output_size: Any,
    **rest: Any,
) -> Any:
    kind = "Max" if mode.startswith("max") else "Average"
    if size is None and mode != "max_with_argmax":
        return operator(f"Global{kind}Pool", [x], y.shape)
    if size is None or output_size is not None or x.ndim > 5:
        return None
    taps = spatial.per_axis("size", size, x.ndim - 2)
    windows = spatial.geometry(x.ndim - 2, size if stride is None else stride, **rest)
    for k, s, (lower, upper), d in zip(taps, *windows, strict=True):
        # Runtimes disagree on a last window that would start beyond the data.
        if max(lower, upper) >= k or (ceil_mode and upper + s > spatial.span(k, d)):
            return None
    attributes = _windows(windows)
    attributes |= {"kernel_shape": taps, "ceil_mode": bool(ceil_mode)}
    if kind == "Average":
        if mode == "average" and ceil_mode and any(sides(windows.padding)):
            return None  # and on whether the overhang counts as padding
        counts = mode == "average" and not ceil_mode
        return operator("AveragePool", [x], y.shape, count_include_pad=counts, **attributes)
    results = [(y.shape, x.dtype), (y.shape, dtypes.int64)]
    return operators("MaxPool", [x], results[: 1 if mode == "max" else 2], **attributes)


@_translates(ops.lrn)
def _(y: Value, x: Value, size: int, k: float, alpha: float, beta: float, region: str) -> Any:
    if region != "across_channel" or size % 2 == 0 or x.ndim != 4 or min(alpha, beta) <= 0:
        return None
    return operator(
        "LRN", [x], y.shape, size=size, bias=float(k), alpha=float(alpha), beta=float(beta)
    )


def _or_filled(given: Value | None, shape: Sequence[Any], fill: float, x: Value) -> Value:
    if given is not None:
        return given
    if has_symbols(shape):
        return ops.full(shape, fill, x.dtype)
    return constant(np.full(shape, fill, x.dtype))


@_translates(ops.batch_norm)
def _(y: Value, x: Value, epsilon: float, **given: Value | None) -> Value:
    fills = {"scale": 1, "shift": 0, "mean": 0, "variance": 1}
    vectors = [_or_filled(_flat(given[name]), x.shape[1:2], n, x) for name, n in fills.items()]
    return operator("BatchNormalization", [x, *vectors], y.shape, epsilon=float(epsilon))


@_translates(ops.layer_norm)
def _(
    y: Value, x: Value, scale: Value | None, shift: Value | None, axis: Any, epsilon: float
) -> Value | None:
    axes = sorted(normalize_axes(axis, x.ndim))
    first = x.ndim - len(axes)
    if not axes or axes[0] != first:
        return None
    if any(given is not None and given.shape != x.shape[first:] for given in (scale, shift)):
        return None
    inputs = [x, _or_filled(scale, x.shape[first:], 1, x), shift]
    return operator("LayerNormalization", inputs, y.shape, axis=first, epsilon=float(epsilon))


def _softmax(type: str) -> Rule:
    def rule(y: Value, x: Value, axis: Any) -> Value | None:
        axes = normalize_axes(axis, x.ndim)
        return operator(type, [x], y.shape, axis=axes[0]) if len(axes) == 1 else None

    return rule


_RULES |= {ops.softmax: _softmax("Softmax"), ops.log_softmax: _softmax("LogSoftmax")}


@_translates(ops.matmul)
def _(y: Value, a: Value, b: Value) -> Value:
    return operator("MatMul", [a, b], y.shape)


@_translates(ops.fully_connected)
def _(y: Value, x: Value, weights: Value, bias: Value | None) -> Value:
    inputs = [ops.flatten(x, 1), ops.flatten(weights, 1), _flat(bias)]
    return operator("Gemm", inputs, y.shape, transB=1)


@_translates(ops.linear)
def _(y: Value, x: Value, weights: Value, bias: Value | None) -> Value:
    if x.ndim == 2:
        return operator("Gemm", [x, weights, bias], y.shape, transB=1)
    product = operator("MatMul", [x, weights.T], y.shape)
    return product if bias is None else product + bias


@_translates(ops.gemm)
def _(
    y: Value,
    a: Value,
    b: Value,
    c: Value | None,
    alpha: float,
    beta: float,
    transpose_a: bool,
    transpose_b: bool,
) -> Value | None:
    if (a.ndim, b.ndim) != (2, 2):
        return None
    flags = {"transA": bool(transpose_a), "transB": bool(transpose_b)}
    inputs = [a, b, None if beta == 0 else c]
    return operator("Gemm", inputs, y.shape, None, alpha=float(alpha), beta=float(beta), **flags)


@_translates(ops.top_k)
def _(y: Value, x: Value, k: Any, axis: int, largest: bool) -> tuple[Value, Value]:
    axis = normalize_axis(axis, x.ndim)
    indices = best_positions(x, k, axis, bool(largest))
    return operator("GatherElements", [x, indices], y.shape, axis=axis), indices


@_translates(ops.interpolate)
def _(y: Value, x: Value, size: Any, mode: str, align_corners: bool) -> Value | None:
    # A runtime picks the nearest pixel in floats, and so may pick another one.
    if mode == "nearest" or x.ndim != 4:
        return None
    places = "align_corners" if align_corners else "half_pixel"
    inputs = [x, None, None, vector(y.shape)]
    return operator("Resize", inputs, y.shape, mode=mode, coordinate_transformation_mode=places)


@_translates(ops.upsampling)
def _(y: Value, x: Value, scale: Any, mode: str) -> Value | None:
    if mode != "nearest":
        return None
    scales = constant([1, 1, *spatial.per_axis("scale", scale, x.ndim - 2)], dtypes.float32)
    return operator("Resize", [x, None, scales], y.shape)


@_translates(ops.grid_sample)
def _(y: Value, x: Value, grid: Value, mode: str, padding_mode: str, align_corners: bool) -> Any:
    if x.ndim != 4 or x.dtype != dtypes.float32 or mode != "linear":
        return None
    attributes = {"padding_mode": padding_mode, "align_corners": bool(align_corners)}
    return operator("GridSample", [x, grid], y.shape, None, **attributes)
