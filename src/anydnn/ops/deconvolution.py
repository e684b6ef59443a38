"""Transposed convolution: a matrix product, whose columns are then added where they overlap."""

from __future__ import annotations

from anydnn.errors import ShapeError
from anydnn.expr.size import count
from anydnn.graph import movement
from anydnn.graph.node import Value
from anydnn.graph.primitive import primitive
from anydnn.ops import spatial
from anydnn.ops.channels import per_channel
from anydnn.ops.spatial import PerAxis, SpatialPadding


@primitive
def deconvolution(
    x: Value,
    weights: Value,
    bias: Value | None = None,
    stride: PerAxis = 1,
    padding: SpatialPadding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    output_padding: PerAxis = 0,
    output_size: PerAxis | None = None,
) -> Value:
    """The transpose of `convolution`, with weights (features, out/groups, taps...).

    `padding` is cut from each side of the result, and `output_padding` added to its upper side.
    Or `output_size` sets the spatial sizes, by cutting or extending the upper side.
    """
    rank = spatial.spatial_rank(x)
    if weights.ndim != x.ndim or weights.shape[0] != x.shape[1]:
        raise ShapeError(
            f"an input {x.shape} needs weights ({x.shape[1]}, ...), got {weights.shape}"
        )
    if groups < 1 or x.shape[1] % groups != 0:
        raise ShapeError(f"the features of {x.shape} do not divide into {groups} group(s)")
    (batch, features), (_, width) = x.shape[:2], weights.shape[:2]
    places, taps = x.shape[2:], weights.shape[2:]
    windows = spatial.geometry(rank, stride, padding, dilation)
    extras = [extra for extra, _ in spatial.padding_per_axis(output_padding, rank)]
    if output_size is not None and any(extras):
        raise ShapeError("give output_padding or output_size, not both")
    sides = tuple((a, b - extra) for (a, b), extra in zip(windows.padding, extras, strict=True))
    shape = windows._replace(padding=sides).covered(places, taps, output_size)
    margins = windows.holding(places, taps, shape)

    depth = features // groups
    pixels = x.reshape(batch, groups, depth, count(places)).transpose(1, 0, 3, 2)
    pixels = pixels.reshape(groups, batch * count(places), depth)
    by_tap = weights.reshape(groups, depth, width, count(taps)).transpose(0, 1, 3, 2)
    products = pixels @ by_tap.reshape(groups, depth, count(taps) * width)
    patches = products.reshape(groups, batch, *places, *taps, width)
    patches = movement.move_axis(patches, 2 + 2 * rank, 2)
    patches = movement.move_axis(patches, 0, 1).reshape(batch, groups * width, *places, *taps)
    spread = spatial.unwindows(patches, shape, windows.stride, windows.dilation, margins)
    y = spatial.over_taps("add", spread)
    return y if bias is None else y + per_channel("bias", bias, y)
