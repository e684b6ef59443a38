"""Convolution and pooling."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from anydnn import ops
from anydnn.errors import ShapeError
from anydnn.expr import size as sizes
from anydnn.expr.size import Shape, Size, count
from anydnn.graph import movement
from anydnn.graph.compute import typed_like, widen
from anydnn.graph.node import Value
from anydnn.onnx.importing.parameters import Ints, Sizes
from anydnn.onnx.registry import choose, converts
from anydnn.ops import spatial
from anydnn.ops.pooling import first_maxima, reaching_data, with_overhang
from anydnn.ops.spatial import Geometry
from anydnn.tensor.layout import Padding

_UPPER_SIDE_TAKES_MORE = {"SAME_UPPER": True, "SAME_LOWER": False, "VALID": None, "NOTSET": None}


def pairs(pads: Ints | None, rank: int) -> Padding:
    """ONNX lists all the lower sides, and then all the upper."""
    pads = pads or [0] * 2 * rank
    if len(pads) != 2 * rank:
        raise ShapeError(f"the pads {pads} must have two numbers for each of {rank} spatial axes")
    return tuple(zip(pads[:rank], pads[rank:], strict=True))


def halves(total: Size, upper_takes_more: bool) -> tuple[Size, Size]:
    less, more = total // 2, total - total // 2
    return (less, more) if upper_takes_more else (more, less)


def geometry(
    x: Value,
    taps: Sequence[Size],
    auto_pad: str,
    pads: Ints | None,
    strides: Ints | None,
    dilations: Ints | None,
) -> Geometry:
    rank = spatial.spatial_rank(x)
    taps = spatial.per_axis("kernel_shape", taps, rank)
    stride = spatial.per_axis("strides", strides or 1, rank)
    dilation = spatial.per_axis("dilations", dilations or 1, rank)
    side = choose("auto_pad", auto_pad or "NOTSET", _UPPER_SIDE_TAKES_MORE)
    if side is None:
        return Geometry(stride, pairs(None if auto_pad == "VALID" else pads, rank), dilation)
    totals = (
        sizes.maximum(spatial.span(k, d) - 1 - (size - 1) % s, 0)
        for size, k, s, d in zip(x.shape[2:], taps, stride, dilation, strict=True)
    )
    return Geometry(stride, tuple(halves(total, side) for total in totals), dilation)


def conv_geometry(
    x: Value,
    weights: Value,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints | None = None,
    group: int = 1,
    kernel_shape: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> tuple[Shape, Padding, Shape, int]:
    if kernel_shape and tuple(kernel_shape) != weights.shape[2:]:
        raise ShapeError(f"kernel_shape {kernel_shape} contradicts the weights {weights.shape}")
    return *geometry(x, weights.shape[2:], auto_pad, pads, strides, dilations), group


@converts("Conv", forwards_to=conv_geometry)
def conv(x: Value, weights: Value, bias: Value | None = None, **attributes: Any) -> Value:
    return ops.convolution(x, weights, bias, *conv_geometry(x, weights, **attributes))


class _Pool(NamedTuple):
    x: Value
    taps: Ints
    windows: Geometry
    rounds_up: bool

    @property
    def with_overhang(self) -> Geometry:
        return with_overhang(self.x, self.taps, self.windows) if self.rounds_up else self.windows


def pool_geometry(
    x: Value,
    *,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> _Pool:
    windows = geometry(x, kernel_shape, auto_pad, pads, strides, dilations)
    if not auto_pad.startswith("SAME"):
        return _Pool(x, kernel_shape, windows, bool(ceil_mode))
    # Where strides outrun the window, SAME padding is negative, and so crops.
    for axis, (k, s, _, d) in enumerate(zip(kernel_shape, *windows, strict=True), 2):
        unused = (x.shape[axis] - 1) % s + 1 - spatial.span(k, d)
        skipped = sizes.maximum((unused - (auto_pad == "SAME_LOWER")) // 2, 0)
        x = movement.narrow(x, axis, skipped, x.shape[axis] - skipped)
    return _Pool(x, kernel_shape, windows, False)


@converts("AveragePool", forwards_to=pool_geometry)
def average_pool(x: Value, *, count_include_pad: int = 0, **attributes: Any) -> Value:
    x, taps, windows, rounds_up = pool_geometry(x, **attributes)
    mode = "average" if count_include_pad else "average_no_padding"
    return ops.pooling(x, mode, taps, *windows, rounds_up)


@converts("MaxPool", forwards_to=pool_geometry)
def max_pool(
    x: Value, *, storage_order: int = 0, outputs: int, **attributes: Any
) -> tuple[Value, ...]:
    pool = pool_geometry(x, **attributes)
    if outputs == 1:
        return (ops.pooling(pool.x, "max", pool.taps, *pool.windows, pool.rounds_up),)
    places = ops.arange(x.size).reshape(x.shape)
    cropped = pool_geometry(places, **attributes).x
    y, first = first_maxima(pool.x, cropped, pool.taps, pool.with_overhang)
    is_found = first < x.size
    if storage_order:
        reversed_axes = (0, 1, *range(x.ndim - 1, 1, -1))
        places = places.reshape(x.transpose(reversed_axes).shape).transpose(reversed_axes)
        first = ops.flatten(places)[first * is_found]
    return y, ops.where(is_found, first, -1)


@converts("MaxUnpool")
def max_unpool(
    x: Value,
    indices: Value,
    output_shape: Sizes | None = None,
    *,
    kernel_shape: Ints,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Value:
    stride, padding, _ = geometry(x, kernel_shape, "NOTSET", pads, strides, None)
    axes = zip(x.shape[2:], kernel_shape, stride, padding, strict=True)
    shape = (*x.shape[:2], *((size - 1) * s + k - sum(sides) for size, k, s, sides in axes))
    shape = tuple(output_shape or shape)
    flat = ops.scatter(ops.zeros([count(shape)], x.dtype), ops.flatten(indices), ops.flatten(x))
    return flat.reshape(shape)


@converts("LpPool", forwards_to=pool_geometry)
def lp_pool(x: Value, *, p: int = 2, **attributes: Any) -> Value:
    pool = pool_geometry(x, **attributes)
    taps, (stride, padding, dilation) = reaching_data(pool.x, pool.taps, pool.with_overhang)
    patches = spatial.windows(abs(widen(pool.x)) ** p, taps, stride, dilation, padding)
    return typed_like(ops.sum(patches, range(x.ndim, patches.ndim)) ** (1 / p), x)


@converts("GlobalAveragePool")
def global_average_pool(x: Value) -> Value:
    return ops.mean(x, range(2, x.ndim), keepdims=True)


@converts("GlobalMaxPool")
def global_max_pool(x: Value) -> Value:
    return ops.max(x, range(2, x.ndim), keepdims=True)


@converts("GlobalLpPool")
def global_lp_pool(x: Value, *, p: int = 2) -> Value:
    return typed_like(ops.sum(abs(widen(x)) ** p, range(2, x.ndim), keepdims=True) ** (1 / p), x)


@converts("ConvTranspose", forwards_to=conv_geometry)
def conv_transpose(
    x: Value,
    weights: Value,
    bias: Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    output_padding: Ints | None = None,
    output_shape: Sizes | None = None,
    **attributes: Any,
) -> Value:
    stride, padding, dilation, group = conv_geometry(x, weights, auto_pad=auto_pad, **attributes)
    taps, rank = weights.shape[2:], spatial.spatial_rank(x)
    extras: Sizes = [*(output_padding or [0] * rank)]
    if auto_pad.startswith("SAME") and not output_shape:
        output_shape = [size * s for size, s in zip(x.shape[2:], stride, strict=True)]
    if output_shape:
        margins = []
        for axis, wanted in enumerate(output_shape[-rank:]):
            last_start = (x.shape[2 + axis] - 1) * stride[axis]
            excess = last_start + spatial.span(taps[axis], dilation[axis]) + extras[axis] - wanted
            margins.append(halves(sizes.maximum(excess, 0), auto_pad == "SAME_UPPER"))
            extras[axis] += sizes.maximum(-excess, 0)
        padding = tuple(margins)
    return ops.deconvolution(x, weights, bias, stride, padding, dilation, group, extras)


@converts("Col2Im")
def col2im(
    columns: Value,
    image: Sizes,
    taps: Ints,
    *,
    dilations: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Value:
    batch, features = columns.shape[0], columns.shape[1] // count(taps)
    blank = ops.zeros((batch, features, *image))
    stride, padding, dilation = geometry(blank, taps, "NOTSET", pads, strides, dilations)
    shape = spatial.windows(blank, taps, stride, dilation, padding).shape
    patches = ops.swapaxes(columns.reshape(batch, features, count(taps), columns.shape[2]), 2, 3)
    spread = spatial.unwindows(patches.reshape(shape), image, stride, dilation, padding)
    return ops.sum(spread, range(blank.ndim, spread.ndim)).astype(columns.dtype)
