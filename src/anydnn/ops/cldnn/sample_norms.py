"""Normalisations within each sample. Their sums are float32 whatever the tensor's type."""

from __future__ import annotations

from anydnn.graph import compute
from anydnn.graph.compute import typed_like, widen
from anydnn.graph.node import Value
from anydnn.graph.primitive import primitive
from anydnn.ops import spatial
from anydnn.ops.channels import one_or_per_channel, other_axes
from anydnn.ops.choices import check_epsilon
from anydnn.ops.elementwise import rsqrt
from anydnn.ops.normalization import layer_norm


@primitive
def mvn(
    x: Value, across_channels: bool = False, normalize_variance: bool = True, epsilon: float = 1e-10
) -> Value:
    """(x - mean) / sqrt(variance + epsilon) over each feature map, or each whole sample.

    Without `normalize_variance` it is x - mean.
    """
    axes = [1, *other_axes(x)[1:]] if across_channels else range(2, 2 + spatial.spatial_rank(x))
    if normalize_variance:
        return layer_norm(x, axis=axes, epsilon=epsilon)
    wide = widen(x)
    return typed_like(wide - compute.mean(wide, axes), x)


@primitive
def normalize(
    x: Value, scale: Value | None = None, across_spatial: bool = True, epsilon: float = 1e-10
) -> Value:
    """scale * x / sqrt(sum(x²) + epsilon), summed over each sample, or over its features alone.

    `scale` has one element, or one for each feature.
    """
    check_epsilon(epsilon)
    places, wide = other_axes(x)[1:], widen(x)
    squares = compute.reduce("add", wide * wide, [1, *places] if across_spatial else [1])
    y = wide * rsqrt(squares + epsilon)
    return typed_like(y if scale is None else y * one_or_per_channel("scale", scale, x), x)
