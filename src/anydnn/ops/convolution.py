"""Convolution. It is a matrix product whose left operand is a view of the input's windows."""

from __future__ import annotations

from anydnn.errors import ShapeError
from anydnn.expr.size import Shape, count
from anydnn.graph import compute, movement
from anydnn.graph.node import Value
from anydnn.graph.primitive import primitive, whole_primitive
from anydnn.ops import spatial
from anydnn.ops.channels import per_channel
from anydnn.ops.spatial import PerAxis, SpatialPadding
from anydnn.tensor.layout import Format, Padding


@primitive
def convolution(
    x: Value,
    weights: Value,
    bias: Value | None = None,
    stride: PerAxis = 1,
    padding: SpatialPadding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> Value:
    """Cross-correlates x (batch, features, spatial...) with weights (out, features/groups, taps...).

    `padding` is one size, or for each spatial axis a size or a (lower, upper) pair.
    """
    rank = spatial.spatial_rank(x)
    if weights.ndim != x.ndim:
        raise ShapeError(f"the weights {weights.shape} must have the rank of the input {x.shape}")
    if groups < 1 or x.shape[1] != weights.shape[1] * groups or weights.shape[0] % groups != 0:
        raise ShapeError(
            f"with {groups} group(s), an input {x.shape} needs weights (a multiple of {groups}, "
            f"{x.shape[1]}/{groups}, ...), got {weights.shape}"
        )
    dtype = compute.common_dtype(x, weights)
    y = correlate(
        compute.cast(x, dtype),
        compute.cast(weights, dtype),
        spatial.per_axis("stride", stride, rank),
        spatial.padding_per_axis(padding, rank),
        spatial.per_axis("dilation", dilation, rank),
        groups,
    )
    return y if bias is None else y + per_channel("bias", bias, y)


@whole_primitive
def correlate(
    x: Value, weights: Value, stride: Shape, padding: Padding, dilation: Shape, groups: int
) -> Value:
    """Convolution without a bias, on checked parameters."""
    rank, (features, depth, *taps) = x.ndim - 2, weights.shape
    patches = spatial.windows(spatial.channels_last(x), taps, stride, dilation, padding)
    batch, positions = x.shape[0], patches.shape[2 : 2 + rank]
    if groups > 1 and depth == 1:
        return spatial.channels_last(_depthwise(patches, weights, rank))
    y = compute.Matmul(x.dtype)(patch_matrix(patches, groups), _weight_matrix(weights, groups))
    return from_pixel_matrix(y, (batch, features, *positions))


def patch_matrix(patches: Value, groups: int) -> Value:
    """Windows as (group, batch * positions, taps * features), the features innermost."""
    batch, features, *rest = patches.shape
    rank = len(rest) // 2
    grouped = patches.reshape(batch, groups, features // groups, *rest)
    ordered = movement.permute(grouped, [1, 0, *range(3, grouped.ndim), 2])
    columns = count(rest[rank:]) * (features // groups)
    return ordered.reshape(groups, batch * count(rest[:rank]), columns)


def _weight_matrix(weights: Value, groups: int) -> Value:
    features, depth, *taps = weights.shape
    grouped = weights.reshape(groups, features // groups, depth, count(taps))
    return grouped.transpose(0, 3, 2, 1).reshape(groups, count(taps) * depth, features // groups)


def from_pixel_matrix(y: Value, shape: Shape) -> Value:
    """(group, batch * positions, features) as `shape`, which is (batch, features, positions...)."""
    batch, features, *positions = shape
    pixels = y.transpose(1, 0, 2).reshape(batch, *positions, features)
    return spatial.channels_last(movement.move_axis(pixels, pixels.ndim - 1, 1))


def _depthwise(patches: Value, weights: Value, rank: int) -> Value:
    """With one input feature for each output there is no product of matrices to speak of."""
    batch, groups, *rest = patches.shape
    features, _, *taps = weights.shape
    copies = (batch, groups, features // groups, *rest)
    patches = movement.broadcast(patches.reshape(batch, groups, 1, *rest), copies)
    by_tap = movement.move_axis(weights.reshape(features, count(taps)), 0, 1)
    by_tap = movement.Arrange(Format.row_major(2), required=True)(by_tap)
    products = patches.reshape(batch, features, *rest) * by_tap.T.reshape(
        features, *[1] * rank, *taps
    )
    total = compute.reduce("add", products, range(2 + rank, 2 + 2 * rank))
    return total.reshape(batch, features, *rest[:rank])
