"""Pooling: a reduction over windows."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from anydnn.errors import ShapeError
from anydnn.expr import size as sizes
from anydnn.expr.size import Shape, Size
from anydnn.graph import compute
from anydnn.graph.leaves import Iota, as_value
from anydnn.graph.node import Value
from anydnn.graph.primitive import primitive
from anydnn.ops import spatial
from anydnn.ops.spatial import PerAxis, SpatialPadding
from anydnn.tensor import dtype as dtypes
from anydnn.tensor.layout import Padding

Mode = Literal["max", "average", "average_no_padding"]


def with_overhang(
    x: Value,
    taps: Sequence[Size],
    stride: Sequence[Size],
    dilation: Sequence[Size],
    padding: Padding,
) -> Padding:
    """The padding that rounds the count of windows up. None starts beyond the data."""
    extended = []
    for size, k, s, d, (lower, upper) in zip(
        x.shape[2:], taps, stride, dilation, padding, strict=True
    ):
        last = sizes.ceil_divide(size + lower + upper - spatial.span(k, d), s)
        if last * s >= size + lower:
            last -= 1
        extended.append((lower, sizes.maximum(last * s + spatial.span(k, d) - size - lower, 0)))
    return tuple(extended)


def _taps_within(
    positions: Size, taps: Size, stride: Size, dilation: Size, low: Size, high: Size
) -> Value:
    """For each window along one axis, how many of its taps fall in [low, high)."""
    start = Iota(positions, dtypes.int32)() * stride

    def taps_below(limit: Size) -> Value:
        reach = compute.elementwise("maximum", limit - start + (dilation - 1), 0)
        below = compute.elementwise("divide", reach, as_value(dilation))
        return compute.elementwise("minimum", below, as_value(taps))

    return taps_below(high) - taps_below(low)


@primitive
def _first_maximum(
    x: Value, taps: Shape, stride: Shape, dilation: Shape, padding: Padding
) -> Value:
    patches = spatial.windows(x, taps, stride, dilation, padding, dtypes.lowest(x.dtype))
    return compute.reduce("maximum", patches, range(x.ndim, patches.ndim)).reshape(
        patches.shape[: x.ndim]
    )


@_first_maximum.define_gradient
def _(grad: Value, result: Value, x: Value, taps: Shape, **geometry: Any) -> dict[str, Value]:
    """Of equal maxima the first takes the whole gradient, as in PyTorch."""
    patches = spatial.windows(x, taps, **geometry, fill=dtypes.lowest(x.dtype))
    axes, each_tap = range(x.ndim, patches.ndim), (*result.shape, *[1] * len(taps))
    numbers = Iota(sizes.count(taps), dtypes.float32)().reshape(taps)
    is_maximum = patches == compute.reduce("maximum", patches, axes)
    first = compute.reduce("minimum", compute.select(is_maximum, numbers, as_value(np.inf)), axes)
    if sizes.count(taps) < 256:
        first = compute.cast(first, np.dtype(np.uint8))
    routed = compute.select(first == numbers, grad.reshape(each_tap), as_value(0))
    return {
        "x": compute.reduce(
            "add", spatial.unwindows(routed, x.shape[2:], **geometry), axes
        ).reshape(x.shape)
    }


@primitive
def pooling(
    x: Value,
    mode: Mode = "max",
    size: PerAxis | None = None,
    stride: PerAxis | None = None,
    padding: SpatialPadding = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
) -> Value:
    """The maximum or average of each window; with no `size`, of each whole feature map.

    `stride` defaults to `size`. "average" counts the padding in its divisor, but never the overhang
    that `ceil_mode` adds; "average_no_padding" counts real elements alone.
    """
    rank = spatial.spatial_rank(x)
    if mode not in ("max", "average", "average_no_padding"):
        raise ShapeError(f"mode must be 'max', 'average' or 'average_no_padding', got {mode!r}")
    if size is None:
        axes = range(2, x.ndim)
        return compute.reduce("maximum", x, axes) if mode == "max" else compute.mean(x, axes)
    taps = spatial.per_axis("size", size, rank)
    strides = spatial.per_axis("stride", size if stride is None else stride, rank)
    dilations = spatial.per_axis("dilation", dilation, rank)
    margins = spatial.padding_per_axis(padding, rank)
    extended = with_overhang(x, taps, strides, dilations, margins) if ceil_mode else margins
    if mode == "max":
        return _first_maximum(x, taps, strides, dilations, extended)

    patches = spatial.windows(x, taps, strides, dilations, extended)
    shape, tap_axes = patches.shape[: x.ndim], range(x.ndim, patches.ndim)
    divisor: Value | Size = 1
    for axis, (lower, upper) in enumerate(margins):
        extent = x.shape[2 + axis]
        low, high = (0, extent + lower + upper) if mode == "average" else (lower, lower + extent)
        if sizes.same(low, 0) and sizes.same(high, extent + sum(extended[axis])):
            divisor = divisor * taps[axis]
        else:
            counted = _taps_within(
                shape[2 + axis], taps[axis], strides[axis], dilations[axis], low, high
            )
            divisor = counted.reshape(shape[2 + axis], *[1] * (rank - 1 - axis)) * divisor
    return compute.reduce("add", patches, tap_axes).reshape(shape) / divisor
