"""Unpooling: each value goes back to where `pooling` took it from."""

from __future__ import annotations

from typing import Literal

from anydnn.errors import ShapeError
from anydnn.expr.size import count
from anydnn.graph import compute, movement
from anydnn.graph.compute import typed_like, widen
from anydnn.graph.node import Value
from anydnn.graph.primitive import primitive
from anydnn.ops import spatial
from anydnn.ops.channels import require_same_shape
from anydnn.ops.choices import check_choice
from anydnn.ops.pooling import check_starts, window_areas
from anydnn.ops.shapes import arange, flatten, zeros
from anydnn.ops.spatial import PerAxis, SpatialPadding
from anydnn.tensor import dtype as dtypes


@primitive
def max_unpooling(
    x: Value,
    indices: Value,
    size: PerAxis | None = None,
    stride: PerAxis | None = None,
    padding: SpatialPadding = 0,
    output_size: PerAxis | None = None,
    reduction: Literal["replace", "add"] = "replace",
) -> Value:
    """Zeros, with each value at the index that `pooling`'s "max_with_argmax" gave.

    The result's spatial sizes are `output_size`, or else what the windows cover. Of values that
    share an index the last stays. With "add" they are summed, which is max pooling's gradient.
    """
    rank = spatial.spatial_rank(x)
    check_choice("reduction", reduction, ("replace", "add"))
    require_same_shape("indices", indices, "the input", x)
    if not dtypes.is_integer(indices.dtype):
        raise ShapeError(f"indices must be integers, not {indices.dtype}")
    if size is None and output_size is None:
        raise ShapeError("give the window's size or the output_size")
    taps = spatial.per_axis("size", 1 if size is None else size, rank)
    windows = spatial.geometry(rank, taps if stride is None else stride, padding, 1)
    extents = windows.covered(x.shape[2:], taps, output_size)

    maps, values, area = count(x.shape[:2]), count(x.shape[2:]), count(extents)
    places = compute.cast(indices, dtypes.int64).reshape(maps, values)
    within = places - arange(maps)[:, None] * area
    places = places + compute.require(
        (within >= 0) & (within < area),
        "an index lies outside its own feature map; output_size must be the pooled input's size",
    )
    # Indices ascend from map to map, so the maps can be sorted side by side.
    order = flatten(compute.Sort()(places) + arange(maps)[:, None] * values)
    keys, updates = (compute.Gather(0)(flatten(operand), order) for operand in (places, x))
    y = compute.Scatter(reduction)(zeros((maps * area, 1), x.dtype), keys, updates[:, None])
    return y.reshape(*x.shape[:2], *extents)


@primitive
def average_unpooling(
    x: Value,
    size: PerAxis,
    stride: PerAxis | None = None,
    padding: SpatialPadding = 0,
    output_size: PerAxis | None = None,
    mode: Literal["average", "average_no_padding"] = "average",
) -> Value:
    """Spreads each value evenly over its window, and overlaps add: the gradient of `pooling`.

    The result's spatial sizes are `output_size`, or else what the windows cover.
    """
    rank, positions = spatial.spatial_rank(x), x.shape[2:]
    check_choice("mode", mode, ("average", "average_no_padding"))
    taps = spatial.per_axis("size", size, rank)
    windows = spatial.geometry(rank, taps if stride is None else stride, padding, 1)
    extents = windows.covered(positions, taps, output_size)
    check_starts(positions, extents, windows)
    extended = windows.holding(positions, taps, extents)
    shares = widen(x) / window_areas(mode, extents, positions, taps, windows, extended)
    patches = movement.broadcast(shares.reshape(*x.shape, *[1] * rank), (*x.shape, *taps))
    spread = spatial.unwindows(patches, extents, windows.stride, windows.dilation, extended)
    return typed_like(spatial.over_taps("add", spread), x)
