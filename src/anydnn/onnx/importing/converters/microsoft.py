"""The fused operators that onnxruntime's optimisers leave in files, attention apart."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from anydnn import ops
from anydnn.errors import ModelError, UnsupportedError
from anydnn.graph.compute import widen
from anydnn.graph.node import Value
from anydnn.onnx.importing.converters import activations
from anydnn.onnx.importing.converters.spatial import conv, conv_geometry
from anydnn.onnx.importing.parameters import Floats
from anydnn.onnx.registry import MICROSOFT, choose, converts
from anydnn.tensor import dtype as dtypes

_ACTIVATIONS: dict[str, Callable[..., Value]] = {
    "": lambda x: x,
    "Relu": ops.relu,
    "Tanh": ops.tanh,
    "Sigmoid": ops.sigmoid,
    "Softplus": ops.softplus,
    "Softsign": ops.softsign,
    "Celu": activations.celu,
    "Elu": activations.elu,
    "HardSigmoid": activations.hard_sigmoid,
    "HardSwish": ops.hard_swish,
    "LeakyRelu": activations.leaky_relu,
    "Selu": activations.selu,
    "ThresholdedRelu": activations.thresholded_relu,
    "Clip": lambda x, *, alpha, beta: ops.clip(x, alpha, beta),
    "ParametricSoftplus": lambda x, *, alpha, beta: ops.softplus(x * beta) * alpha,
    "ScaledTanh": lambda x, *, alpha, beta: ops.tanh(x * beta) * alpha,
}


def _activated(x: Value, activation: str, given: Mapping[str, float | None]) -> Value:
    """A parameter that the activation does not have counts for nothing."""
    activate = choose("activation", activation, _ACTIVATIONS, UnsupportedError)
    taken = inspect.signature(activate).parameters
    y: Value = activate(x, **{n: given[n] for n in taken if given.get(n) is not None})
    return y


def _plus(x: Value, bias: Value | None) -> Value:
    return x if bias is None else x + bias


@converts("Gelu", "BiasGelu", domain=MICROSOFT)
def gelu(x: Value, bias: Value | None = None) -> Value:
    return ops.gelu(_plus(x, bias))


@converts("FastGelu", domain=MICROSOFT)
def fast_gelu(x: Value, bias: Value | None = None) -> Value:
    return ops.gelu(_plus(x, bias), "tanh")


@converts("QuickGelu", domain=MICROSOFT)
def quick_gelu(x: Value, *, alpha: float = 1.702) -> Value:
    return x * ops.sigmoid(x * alpha)


@converts("FusedMatMul", domain=MICROSOFT)
def fused_matmul(
    a: Value,
    b: Value,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Value:
    a = ops.moveaxis(a, 0, -2) if transBatchA else a
    b = ops.moveaxis(b, 0, -2) if transBatchB else b
    return ops.gemm(a, b, None, alpha, 0, bool(transA) and a.ndim > 1, bool(transB) and b.ndim > 1)


@converts("FusedGemm", domain=MICROSOFT)
def fused_gemm(
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    given = {"alpha": activation_alpha, "beta": activation_beta, "gamma": activation_gamma}
    return _activated(ops.gemm(a, b, c, alpha, beta, bool(transA), bool(transB)), activation, given)


@converts("FusedConv", domain=MICROSOFT, forwards_to=conv_geometry)
def fused_conv(
    x: Value,
    weights: Value,
    bias: Value | None = None,
    residual: Value | None = None,
    *,
    activation: str = "",
    activation_params: Floats | None = None,
    **attributes: Any,
) -> Value:
    given = dict(zip(("alpha", "beta"), activation_params or (), strict=False))
    return _activated(_plus(conv(x, weights, bias, **attributes), residual), activation, given)


@converts("SkipLayerNormalization", domain=MICROSOFT)
def skip_layer_normalization(
    x: Value,
    skip: Value,
    scale: Value,
    shift: Value | None = None,
    bias: Value | None = None,
    *,
    epsilon: float = 1e-12,
) -> tuple[Value, ...]:
    total = _plus(x + skip, bias)
    inverse_deviation = ops.rsqrt(ops.var(widen(total), -1, True) + epsilon)
    y = ops.layer_norm(total, scale, shift, -1, epsilon)
    return y, ops.mean(widen(total), -1, True), inverse_deviation, total


@converts("SkipSimplifiedLayerNormalization", domain=MICROSOFT)
def skip_simplified_layer_normalization(
    x: Value, skip: Value, scale: Value, bias: Value | None = None, *, epsilon: float = 1e-12
) -> tuple[Value, ...]:
    total = _plus(x + skip, bias)
    inverse_root = ops.rsqrt(ops.mean(ops.square(widen(total)), -1, True) + epsilon)
    y = ops.rms_norm(total, scale, -1, epsilon)
    return y, ops.zeros(inverse_root.shape), inverse_root, total


@converts("EmbedLayerNormalization", domain=MICROSOFT)
def embed_layer_normalization(
    tokens: Value,
    segments: Value | None = None,
    *tables: Value | None,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> tuple[Value, ...]:
    words, places, kinds, scale, shift, mask, place_ids = (*tables, None, None)[:7]
    if words is None or places is None:
        raise ModelError("it needs tables of words and of positions")
    total = words[tokens] + places[ops.arange(tokens.shape[1]) if place_ids is None else place_ids]
    total = total if segments is None or kinds is None else total + kinds[segments]
    lengths = ops.zeros(tokens.shape[:1]) if mask is None else ops.sum(mask == 1, 1)
    return ops.layer_norm(total, scale, shift, -1, epsilon), lengths.astype(dtypes.int32), total
