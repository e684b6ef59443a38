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
from anydnn.ops.pooling import with_overhang
from anydnn.tensor import dtype as dtypes
from anydnn.tensor.layout import Padding

_UPPER_SIDE_TAKES_MORE = {"SAME_UPPER": True, "SAME_LOWER": False, "VALID": None, "NOTSET": None}


class Geometry(NamedTuple):
    stride: Shape
    padding: Padding
    dilation: Shape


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


def taps_of(weights: Value, kernel_shape: Ints | None) -> Shape:
    if kernel_shape and tuple(kernel_shape) != weights.shape[2:]:
        raise ShapeError(f"kernel_shape {kernel_shape} contradicts the weights {weights.shape}")
    return weights.shape[2:]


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
    return *geometry(x, taps_of(weights, kernel_shape), auto_pad, pads, strides, dilations), group


@converts("Conv", forwards_to=conv_geometry)
def conv(x: Value, weights: Value, bias: Value | None = None, **attributes: Any) -> Value:
    return ops.convolution(x, weights, bias, *conv_geometry(x, weights, **attributes))


def _rounds_up(ceil_mode: int, auto_pad: str) -> bool:
    return bool(ceil_mode) and not auto_pad.startswith("SAME")


def _centered(x: Value, taps: Sequence[Size], auto_pad: str, windows: Geometry) -> Value:
    """Where strides outrun the window, a pool's SAME padding is negative, and so crops."""
    if auto_pad.startswith("SAME"):
        for axis, (k, s, d) in enumerate(
            zip(taps, windows.stride, windows.dilation, strict=True), 2
        ):
            unused = (x.shape[axis] - 1) % s + 1 - spatial.span(k, d)
            skipped = sizes.maximum((unused - (auto_pad == "SAME_LOWER")) // 2, 0)
            x = movement.narrow(x, axis, skipped, x.shape[axis] - skipped)
    return x


@converts("AveragePool")
def average_pool(
    x: Value,
    *,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Value:
    windows = geometry(x, kernel_shape, auto_pad, pads, strides, dilations)
    mode = "average" if count_include_pad else "average_no_padding"
    x = _centered(x, kernel_shape, auto_pad, windows)
    return ops.pooling(x, mode, kernel_shape, *windows, _rounds_up(ceil_mode, auto_pad))


@converts("MaxPool")
def max_pool(
    x: Value,
    *,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints | None = None,
    pads: Ints | None = None,
    storage_order: int = 0,
    strides: Ints | None = None,
    outputs: int,
) -> tuple[Value, ...]:
    windows = geometry(x, kernel_shape, auto_pad, pads, strides, dilations)
    rounds_up, used = _rounds_up(ceil_mode, auto_pad), _centered(x, kernel_shape, auto_pad, windows)
    y = ops.pooling(used, "max", kernel_shape, *windows, rounds_up)
    if outputs == 1:
        return (y,)
    stride, padding, dilation = windows
    padding = with_overhang(x, kernel_shape, stride, dilation, padding) if rounds_up else padding

    def by_window(image: Value, fill: float) -> Value:
        image = _centered(image, kernel_shape, auto_pad, windows)
        patches = spatial.windows(image, kernel_shape, stride, dilation, padding, fill)
        return ops.flatten(patches, x.ndim)

    places = ops.arange(x.size).reshape(x.shape)
    if storage_order:
        reversed_axes = (0, 1, *range(x.ndim - 1, 1, -1))
        places = places.reshape(x.transpose(reversed_axes).shape).transpose(reversed_axes)
    patches, places = by_window(x, dtypes.lowest(x.dtype)), by_window(places, -1)
    is_greatest = ((patches == y[..., None]) | ops.isnan(patches)) & (places >= 0)
    return y, ops.take_along_axis(places, ops.argmax(is_greatest, -1, keepdims=True))[..., 0]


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


@converts("LpPool")
def lp_pool(
    x: Value,
    *,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints | None = None,
    p: int = 2,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Value:
    windows = geometry(x, kernel_shape, auto_pad, pads, strides, dilations)
    x, (stride, padding, dilation) = _centered(x, kernel_shape, auto_pad, windows), windows
    if _rounds_up(ceil_mode, auto_pad):
        padding = with_overhang(x, kernel_shape, stride, dilation, padding)
    patches = spatial.windows(abs(widen(x)) ** p, kernel_shape, stride, dilation, padding)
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


@converts("ConvTranspose")
def conv_transpose(
    x: Value,
    weights: Value,
    bias: Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints | None = None,
    group: int = 1,
    kernel_shape: Ints | None = None,
    output_padding: Ints | None = None,
    output_shape: Sizes | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Value:
    taps, rank = taps_of(weights, kernel_shape), spatial.spatial_rank(x)
    stride, padding, dilation = geometry(x, taps, auto_pad, pads, strides, dilations)
    extras: Sizes = [*(output_padding or [0] * rank)]
    if auto_pad.startswith("SAME") and not output_shape:
        output_shape = [size * s for size, s in zip(x.shape[2:], stride, strict=True)]
    if output_shape:
        margins = []
        for axis, wanted in enumerate(output_shape[-rank:]):
            whole = (x.shape[2 + axis] - 1) * stride[axis] + spatial.span(
                taps[axis], dilation[axis]
            )
            excess = whole + extras[axis] - wanted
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
