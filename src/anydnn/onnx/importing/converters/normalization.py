"""Normalisations. Statistics are float32 or better, whatever `stash_type` would settle for."""

from __future__ import annotations

import math

from anydnn import ops
from anydnn.graph.compute import typed_like, widen
from anydnn.graph.node import Value, normalize_axis
from anydnn.onnx.importing.parameters import Ints
from anydnn.onnx.reading.tensors import dtype_of
from anydnn.onnx.registry import choose, converts
from anydnn.ops.channels import per_channel
from anydnn.ops.normalization import running_averages


@converts("BatchNormalization")
def batch_normalization(
    x: Value,
    scale: Value,
    shift: Value,
    mean: Value,
    variance: Value,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
    outputs: int,
    opset: int,
) -> tuple[Value, ...]:
    features = x if spatial and x.ndim > 1 else ops.flatten(x[..., None], 1)
    scale, shift, given_mean, given_variance = map(ops.flatten, (scale, shift, mean, variance))
    if not (training_mode if opset >= 14 else outputs > 1):
        y = ops.batch_norm(features, given_mean, given_variance, scale, shift, epsilon)
        return (y.reshape(x.shape),)
    batch = ops.batch_norm_training(features, scale, shift, epsilon)
    running = running_averages(batch, mean, variance, 1 - momentum, unbiased=False)
    saved = (statistic.astype(x.dtype) for statistic in (batch.mean, batch.variance))
    return batch.output.reshape(x.shape), *running, *saved


def _from_axis(x: Value, axis: int) -> list[int]:
    return list(range(normalize_axis(axis, x.ndim), x.ndim))


@converts("LayerNormalization")
def layer_normalization(
    x: Value,
    scale: Value,
    shift: Value | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
    outputs: int,
) -> tuple[Value, ...]:
    axes = _from_axis(x, axis)
    y = ops.layer_norm(x, scale, shift, axes, epsilon)
    if outputs == 1:
        return (y,)
    statistics = ops.mean(widen(x), axes, True), ops.rsqrt(ops.var(widen(x), axes, True) + epsilon)
    return y, *(statistic.astype(dtype_of(stash_type)) for statistic in statistics)


@converts("RMSNormalization", "SimplifiedLayerNormalization")
def rms_normalization(
    x: Value, scale: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Value:
    return ops.rms_norm(x, scale, _from_axis(x, axis), epsilon).astype(scale.dtype)


@converts("InstanceNormalization")
def instance_normalization(x: Value, scale: Value, shift: Value, *, epsilon: float = 1e-5) -> Value:
    affine = per_channel("scale", scale, x), per_channel("bias", shift, x)
    return ops.layer_norm(x, *affine, _from_axis(x, 2), epsilon)


@converts("GroupNormalization")
def group_normalization(
    x: Value,
    scale: Value,
    shift: Value,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
    opset: int,
) -> Value:
    batch, features, *rest = x.shape
    grouped = x.reshape(batch, num_groups, features // num_groups, *rest)
    # Before opset 21 there is one scale for each group, not each feature.
    shape = (num_groups, features // num_groups if opset >= 21 else 1, *[1] * len(rest))
    affine = scale.reshape(shape), shift.reshape(shape)
    return ops.layer_norm(grouped, *affine, _from_axis(grouped, 2), epsilon).reshape(x.shape)


@converts("MeanVarianceNormalization")
def mean_variance_normalization(
    x: Value, *, axes: Ints | None = None, epsilon: float = 1e-9
) -> Value:
    wide, axes = widen(x), [0, 2, 3] if axes is None else axes
    centered = wide - ops.mean(wide, axes, True)
    return typed_like(centered / (ops.std(wide, axes, True) + epsilon), x)


@converts("LpNormalization")
def lp_normalization(x: Value, *, axis: int = -1, p: int = 2) -> Value:
    wide = widen(x)
    total = ops.sum(choose("p", p, {1: abs, 2: ops.square})(wide), axis, True)
    norm = ops.where(total == 0, math.inf, ops.where(total == 0, 1, total) ** (1 / p))
    return typed_like(wide / norm, x)


@converts("LRN")
def lrn(
    x: Value, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Value:
    return ops.lrn(x, size, bias, alpha, beta)
