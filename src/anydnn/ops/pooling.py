"""Pooling: a reduction over windows."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, get_args

import numpy as np

from anydnn.errors import ShapeError
from anydnn.expr import size as sizes
from anydnn.expr.size import Shape, Size
from anydnn.graph import compute
from anydnn.graph.leaves import Iota, as_value
from anydnn.graph.node import Value
from anydnn.graph.primitive import primitive
from anydnn.ops import spatial
from anydnn.ops.choices import check_choice
from anydnn.ops.spatial import Geometry, PerAxis, SpatialPadding
from anydnn.tensor import dtype as dtypes
from anydnn.tensor.layout import Padding

Mode = Literal["max", "average", "average_no_padding", "max_with_argmax"]
_SHORT_WINDOW = 16


def with_overhang(x: Value, taps: Sequence[Size], windows: Geometry) -> Geometry:
    """With the padding that rounds the count of windows up. None starts beyond the data."""
    extended = []
    for size, k, s, (lower, upper), d in zip(x.shape[2:], taps, *windows, strict=True):
        last = sizes.ceil_divide(size + lower + upper - spatial.span(k, d), s)
        last = sizes.minimum(last, sizes.maximum((size + lower - 1) // s, last - 1))
        extended.append((lower, sizes.maximum(last * s + spatial.span(k, d) - size - lower, 0)))
    return windows._replace(padding=tuple(extended))


def reaching_data(x: Value, taps: Sequence[Size], windows: Geometry) -> tuple[Shape, Geometry]:
    """The same windows, less the last taps of a long one if those meet nothing but padding. Some
    networks spell their global pool as a window of a thousand pixels each way."""
    kept, padding = [], []
    for extent, k, _, (lower, upper), d in zip(x.shape[2:], taps, *windows, strict=True):
        idle: Size = 0
        if isinstance(k, int) and k > _SHORT_WINDOW:
            reaching = sizes.maximum(sizes.ceil_divide(lower + extent, d), 1)
            idle = sizes.minimum(sizes.maximum(k - reaching, 0), upper // d)
        kept.append(k - idle)
        padding.append((lower, upper - idle * d))
    return tuple(kept), windows._replace(padding=tuple(padding))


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
    return spatial.over_taps("maximum", patches)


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
    return {"x": spatial.over_taps("add", spatial.unwindows(routed, x.shape[2:], **geometry))}


def window_areas(
    mode: str, extents: Shape, positions: Shape, taps: Shape, windows: Geometry, extended: Padding
) -> Value | Size:
    """What each window's sum is divided by. `extended` is the padding with its overhang."""
    divisor: Value | Size = 1
    for axis, (extent, stride, (lower, upper), dilation) in enumerate(
        zip(extents, *windows, strict=True)
    ):
        low, high = (0, extent + lower + upper) if mode == "average" else (lower, lower + extent)
        if sizes.same(low, 0) and sizes.same(high, extent + sum(extended[axis])):
            divisor = divisor * taps[axis]
        else:
            counted = _taps_within(positions[axis], taps[axis], stride, dilation, low, high)
            divisor = counted.reshape(positions[axis], *[1] * (len(taps) - 1 - axis)) * divisor
    return divisor


def check_starts(positions: Shape, extents: Shape, windows: Geometry) -> None:
    axes = zip(positions, extents, windows.stride, windows.padding, strict=True)
    if any((n - 1) * stride >= extent + lower for n, extent, stride, (lower, _) in axes):
        raise ShapeError(
            f"of {positions} windows with the stride {windows.stride}, the last would start "
            f"beyond the sizes {extents}"
        )


def _summable(x: Value) -> Value:
    """Integers as floats, since their sum might not fit their own type."""
    return x if dtypes.is_float(x.dtype) else compute.widen(x)


class Maxima(NamedTuple):
    values: Value
    indices: Value


def first_maxima(x: Value, places: Value, taps: Sequence[Size], windows: Geometry) -> Maxima:
    """Each window's maximum, and the least of the ascending `places` that holds it or a NaN."""
    taps, (stride, padding, dilation) = reaching_data(x, taps, windows)
    maxima = _first_maximum(x, taps, stride, dilation, padding)
    nowhere = dtypes.highest(places.dtype)
    patches = spatial.windows(x, taps, stride, dilation, padding, dtypes.lowest(x.dtype))
    places = spatial.windows(places, taps, stride, dilation, padding, nowhere)
    is_maximum = (patches == maxima.reshape(*maxima.shape, *[1] * len(taps))) | (patches != patches)
    candidates = compute.select(is_maximum, places, as_value(nowhere))
    return Maxima(maxima, spatial.over_taps("minimum", candidates))


@primitive
def pooling(
    x: Value,
    mode: Mode = "max",
    size: PerAxis | None = None,
    stride: PerAxis | None = None,
    padding: SpatialPadding = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    output_size: PerAxis | None = None,
) -> Value | Any:
    """The maximum or average of each window; with no `size`, of each whole feature map.

    `stride` defaults to `size`. `ceil_mode` rounds the count of windows up, and `output_size` sets
    it. "average" counts the padding in its divisor, but never the overhang that those two add;
    "average_no_padding" counts real elements alone. "max_with_argmax" returns `values, indices`:
    the row-major position in the whole of x of each window's first maximum.
    """
    rank, extents = spatial.spatial_rank(x), x.shape[2:]
    check_choice("mode", mode, get_args(Mode))
    if size is None:
        if (stride, padding, dilation, output_size) != (None, 0, 1, None):
            raise ShapeError("a stride, padding, dilation or output_size needs a window's size")
        if mode == "max":
            return compute.reduce("maximum", x, range(2, x.ndim))
        if mode != "max_with_argmax":
            return compute.mean(_summable(x), range(2, x.ndim))
        size = extents
    taps = spatial.per_axis("size", size, rank)
    windows = spatial.geometry(rank, size if stride is None else stride, padding, dilation)
    extended = windows
    if output_size is not None:
        positions = spatial.per_axis("output_size", output_size, rank)
        check_starts(positions, extents, windows)
        extended = windows._replace(padding=windows.holding(positions, taps, extents))
    elif ceil_mode:
        extended = with_overhang(x, taps, windows)

    def counted(y: Value) -> Value:
        return y if output_size is None else y[(..., *map(slice, positions))]

    if mode == "max_with_argmax":
        places = Iota(x.size)().reshape(x.shape)
        return Maxima(*map(counted, first_maxima(x, places, taps, extended)))
    live, (strides, margins, dilations) = reaching_data(x, taps, extended)
    if mode == "max":
        return counted(_first_maximum(x, live, strides, dilations, margins))
    patches = spatial.windows(_summable(x), live, strides, dilations, margins)
    sums = spatial.over_taps("add", patches)
    areas = window_areas(mode, extents, sums.shape[2:], taps, windows, extended.padding)
    return counted(sums / areas)
