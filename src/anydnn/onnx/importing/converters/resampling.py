"""Operators that read an image between its pixels."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

from anydnn import ops
from anydnn.errors import ModelError, ShapeError
from anydnn.expr import floats, index
from anydnn.expr.size import Size, SymbolicSize, count, one_if_equal, present, same, unguarded
from anydnn.graph import compute
from anydnn.graph.compute import widen
from anydnn.graph.leaves import as_value
from anydnn.graph.node import Value
from anydnn.onnx.importing.converters.spatial import conv_geometry
from anydnn.onnx.importing.parameters import Ints, Scales, Sizes, as_scales, as_sizes
from anydnn.onnx.importing.symbolic_numbers import calculated
from anydnn.onnx.registry import choose, converts
from anydnn.ops import spatial
from anydnn.ops.channels import per_channel
from anydnn.ops.resampling import (
    Rounding,
    Sources,
    check_mode,
    filter_along,
    nearest_along,
    sample_terms,
)
from anydnn.ops.shapes import along, normalize_axes
from anydnn.tensor import dtype as dtypes

Ratio = tuple[Size, Size]

_ROUNDINGS = {name: name for name in ("floor", "ceil", "round_prefer_floor", "round_prefer_ceil")}
_MODES = {"bilinear": "linear", "bicubic": "cubic"}


def _sources(transformation: str, old: Size, new: Size, scale: Ratio) -> Sources:
    p, q = scale
    match transformation:
        case "half_pixel":
            return Sources(new, 2 * q, q - p, 2 * p)
        case "pytorch_half_pixel":
            return Sources(new, 2 * q, (q - p) * unguarded(index.one_if_positive, new - 1), 2 * p)
        case "half_pixel_symmetric":
            return Sources(new, 2 * q, (old - 1) * p - (new - 1) * q, 2 * p)
        case "tf_half_pixel_for_nn":
            return Sources(new, 2 * q, q, 2 * p)
        case "asymmetric":
            return Sources(new, q, 0, p)
        case "align_corners":
            return Sources(new, old - 1, 0, unguarded(index.maximum, new - 1, 1))
    raise ModelError(f"the coordinate_transformation_mode {transformation!r} is unknown")


class _Span(NamedTuple):
    """A part of an axis. Its ends are counted in so many parts of the whole."""

    start: Size = 0
    end: Size = 1
    unit: Size = 1


def _spans(roi: Value, count: int) -> Iterator[_Span]:
    bits = list(map(_bits, as_scales(roi, may_be_negative=True)))
    if len(bits) != 2 * count:
        raise ModelError(f"the roi must have {2 * count} numbers, got {len(bits)}")
    for ends in zip(bits[:count], bits[count:], strict=True):
        unit = unguarded(partial(floats.applied, "common_denominator", "float32"), *ends)
        if unit < 1:
            shown = [floats.number_of(present(end)) for end in ends]
            raise ShapeError(f"the roi's bounds {shown} must lie within 2^32 of zero")
        start, end = (unguarded(partial(floats.applied, "parts", "float32"), x, unit) for x in ends)
        yield _Span(start, end, unguarded(index.maximum, unit, 1))


def _cropping_sources(old: Size, new: Size, span: _Span) -> Sources:
    low, high, unit = span.start * (old - 1), span.end * (old - 1), span.unit
    if new > 1:
        return Sources(new, high - low, low * (new - 1), unit * (new - 1))
    return Sources(new, 0, low + high, 2 * unit)


def _scaled(old: Size, scale: float | SymbolicSize) -> tuple[Size, Ratio]:
    if not isinstance(scale, SymbolicSize) and floats.is_unrounded(scale):
        p, q = scale.as_integer_ratio()
        return old * p // q, (p, q)
    bits = _bits(scale)

    def part(function: str, least: int, size: Size = 0) -> Size:
        return unguarded(index.maximum, calculated(function, dtypes.float32, bits, size), least)

    return part("scaled", 0, old), (part("numerator", 1), part("denominator", 1))


def _bits(scale: float | SymbolicSize) -> Size:
    return scale if isinstance(scale, SymbolicSize) else floats.bits_of(scale)


def _with_ones_fixed(scales: Scales, axes: Sequence[int], rank: int) -> Scales:
    """A scale of 1 for the batch or the channels is taken to stay so. Any other may change."""
    if len(scales) != len(axes):
        return scales
    by_axis, one = dict(zip(axes, scales, strict=True)), floats.bits_of(1)
    ones = {axis for axis in range(rank) if present(_bits(by_axis.get(axis, 1.0))) == one}
    outer = ones & {0, 1 if 1 in ones else rank - 1} if rank > 2 else set()
    return [1.0 if axis in outer and _bits(x) == one else x for axis, x in by_axis.items()]


def _targets(old: Sizes, scales: Scales, sizes: Sizes, policy: str) -> list[tuple[Size, Ratio]]:
    """Each resized axis's new size and scale."""
    shown = [floats.number_of(present(_bits(scale))) for scale in scales]
    if bool(scales) == bool(sizes) or len(scales or sizes) != len(old):
        raise ModelError(
            f"it needs {len(old)} scales or else as many sizes, got {shown} and {sizes}"
        )
    if not all(0 < _bits(scale) < floats.bits_of(math.inf) for scale in scales):
        raise ShapeError(f"the scales {shown} must be positive")
    if scales:
        return list(map(_scaled, old, scales))
    direction = choose(
        "keep_aspect_ratio_policy", policy, {"stretch": 0, "not_larger": -1, "not_smaller": 1}
    )
    if not direction:
        return [(new, (new, size)) for new, size in zip(sizes, old, strict=True)]
    p, q = sizes[0], old[0]
    for new, size in zip(sizes, old, strict=True):
        if (new * q - p * size) * direction > 0:
            p, q = new, size
    return [((2 * size * p + q) // (2 * q), (p, q)) for size in old]


@converts("Resize")
def resize(
    x: Value,
    roi: Value | None = None,
    scales: Scales | None = None,
    sizes: Sizes | None = None,
    *,
    antialias: int = 0,
    axes: Ints | None = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
    opset: int,
) -> Value:
    check_mode(mode := _MODES.get(mode, mode))
    transformation = coordinate_transformation_mode
    rounding = choose("nearest_mode", nearest_mode, _ROUNDINGS)
    if opset < 11:  # the second input was the scales then
        transformation, scales = "asymmetric", scales if roi is None else as_scales(roi)
    chosen = normalize_axes(axes or None, x.ndim)
    is_crop = transformation == "tf_crop_and_resize"
    spans = list(_spans(roi, len(chosen))) if is_crop and roi is not None else []
    olds = [x.shape[axis] for axis in chosen]
    scales = _with_ones_fixed(scales or [], chosen, x.ndim)
    targets = _targets(olds, scales, sizes or [], keep_aspect_ratio_policy)
    news, may_change = [new for new, _ in targets], any(isinstance(s, SymbolicSize) for s in scales)
    # Whatever the scales, such an image is copied, as in onnxruntime and PyTorch.
    if scales and not (is_crop or may_change) and news == olds:
        return x
    is_copied = count(map(one_if_equal, news, olds)) if may_change and not is_crop else 0
    y, is_inside = x if mode == "nearest" else widen(x), ops.full((), True)
    for number, (axis, old, (new, (p, q))) in enumerate(zip(chosen, olds, targets, strict=True)):
        span = spans[number] if spans else _Span()
        # A filter would read an unchanged axis's neighbours, even other samples, at weight zero.
        may_matter = not isinstance(span.unit, SymbolicSize) or may_change or p == q
        is_whole = may_matter and span.start == 0 and span.end == span.unit
        if is_whole and (same(p, q) if mode == "nearest" or may_change else p == q):
            continue
        may_be_kept = may_change and is_whole
        is_kept = unguarded(index.maximum, is_copied, one_if_equal(p, q)) * may_be_kept
        if is_crop:
            sources = _cropping_sources(old, new, span)
            places = along(sources.numerators(), axis, x.ndim)
            is_inside &= (places >= 0) & (places <= (old - 1) * sources.divisor)
        else:
            sources = _sources(transformation, old, new, (p, q))
        if mode == "nearest":
            blended = (
                n + is_kept * (own - n) for n, own in zip(sources[1:], (1, 0, 1), strict=True)
            )
            rule: Rounding = rounding if opset >= 11 else "floor" if p >= q else "ceil"
            y = nearest_along(y, axis, Sources(new, *blended), rule)
            continue
        stretch = (q, p) if antialias and p < q else (1, 1)
        filtered = filter_along(
            y, axis, sources, mode, cubic_coeff_a, stretch, bool(exclude_outside)
        )
        if not same(is_kept, 0):
            copied = compute.Gather(axis)(y, ops.arange(new))
            filtered = ops.where(as_value(is_kept) > 0, copied, filtered)
        y = filtered
    y = ops.where(is_inside, y, extrapolation_value) if is_crop else y
    return (y if dtypes.is_float(x.dtype) or mode == "nearest" else ops.round(y)).astype(x.dtype)


@converts("Upsample")
def upsample(x: Value, scales: Scales, *, mode: str = "nearest") -> Value:
    return resize(x, None, scales, mode=mode, opset=10)


@converts("GridSample")
def grid_sample(
    x: Value,
    grid: Value,
    *,
    align_corners: int = 0,
    mode: str = "linear",
    padding_mode: str = "zeros",
) -> Value:
    return ops.grid_sample(x, grid, _MODES.get(mode, mode), padding_mode, bool(align_corners))


@converts("RoiAlign")
def roi_align(
    x: Value,
    rois: Value,
    images: Value,
    *,
    coordinate_transformation_mode: str = "half_pixel",
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
    opset: int,
) -> Value:
    shifts = {"half_pixel": 0.5 if opset >= 16 else 0, "output_half_pixel": 0}
    shift = choose("coordinate_transformation_mode", coordinate_transformation_mode, shifts)
    corners = (widen(rois) * spatial_scale - shift)[:, None, None, None, None]
    # The samples lie on the axes (region, bin y, bin x, sample y, sample x).
    places, is_sample, total = [], ops.full((), True), ops.full((), 1.0)
    for axis, bins in enumerate((output_height, output_width)):
        start = corners[..., 1 - axis]
        length = corners[..., 3 - axis] - start
        length = length if shift else ops.maximum(length, 1)
        samples = (
            ops.full((), float(sampling_ratio)) if sampling_ratio > 0 else ops.ceil(length / bins)
        )
        (most,) = as_sizes(ops.maximum(ops.max(samples), 1))
        sample = along(ops.arange(most, dtype="float32"), 3 + axis, 5)
        within = along(ops.arange(bins), 1 + axis, 5) + (sample + 0.5) / ops.maximum(samples, 1)
        places.append(start + within * length / bins)
        is_sample, total = is_sample & (sample < samples), total * ops.maximum(samples, 1)
    are_near = ((at >= -1) & (at <= size) for at, size in zip(places, x.shape[2:], strict=True))
    is_near = ops.logical_and(*are_near)
    places = [ops.clip(at, 0, size - 1) for at, size in zip(places, x.shape[2:], strict=True)]
    picked = along(compute.check_index(images, x.shape[0]), 0, 5)
    terms = sample_terms(x, picked, places, outside="border")
    if choose("mode", mode, {"avg": True, "max": False}):
        counted = ops.where((is_near & is_sample)[..., None], reduce(ops.add, terms), 0)
        y = ops.sum(counted / total[..., None], (3, 4))
    else:  # as the standard has it, the greatest weighted corner, not the greatest sample
        greatest = ops.where(is_near[..., None], reduce(ops.maximum, terms), 0)
        y = ops.max(ops.where(is_sample[..., None], greatest, -math.inf), (3, 4))
        y = ops.where(y == -math.inf, 0, y)
    return ops.moveaxis(y, 3, 1).astype(x.dtype)


@converts("MaxRoiPool")
def max_roi_pool(x: Value, rois: Value, *, pooled_shape: Ints, spatial_scale: float = 1.0) -> Value:
    rois = ops.where(ops.arange(5) == 0, ops.trunc(rois), rois)  # the image's number
    return ops.roi_pooling(x, rois, pooled_shape, "max", spatial_scale)


@converts("DeformConv", forwards_to=conv_geometry)
def deform_conv(
    x: Value,
    weights: Value,
    offsets: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    *,
    offset_group: int = 1,
    **attributes: Any,
) -> Value:
    stride, padding, dilation, group = conv_geometry(x, weights, **attributes)
    taps = weights.shape[2:]
    (batch, features, *extents), rank, outputs = x.shape, spatial.spatial_rank(x), offsets.shape[2:]
    # The samples lie on the axes (image and offset group, taps..., outputs...).
    images, depth = batch * offset_group, 1 + 2 * rank
    shifts = ops.moveaxis(widen(offsets).reshape(images, *taps, rank, *outputs), 1 + rank, 0)
    places = [
        along(ops.arange(taps[axis]) * dilation[axis], 1 + axis, depth)
        + along(ops.arange(outputs[axis]) * stride[axis] - padding[axis][0], 1 + rank + axis, depth)
        + shifts[axis]
        for axis in range(rank)
    ]
    grouped = x.reshape(images, features // offset_group, *extents)
    samples = reduce(ops.add, sample_terms(grouped, along(ops.arange(images), 0, depth), places))
    samples = samples if mask is None else samples * mask.reshape(images, *taps, *outputs, 1)
    inner = features // group * count(taps)
    columns = ops.moveaxis(samples, -1, 1).reshape(batch, group, inner, count(outputs))
    y = weights.reshape(group, -1, inner) @ columns.astype(x.dtype)
    y = y.reshape(batch, weights.shape[0], *outputs)
    return y if bias is None else y + per_channel("bias", bias, y)


@converts("NonMaxSuppression")
def non_max_suppression(
    boxes: Value,
    scores: Value,
    limit: Size = 0,
    iou_threshold: Value | None = None,
    score_threshold: Value | None = None,
    *,
    center_point_box: int = 0,
) -> Value:
    if center_point_box:
        centers, halves = boxes[..., :2], boxes[..., 2:] * 0.5
        boxes = ops.concatenate([centers - halves, centers + halves], -1)
    overlap = 0.0 if iou_threshold is None else iou_threshold.reshape(())
    least = -math.inf if score_threshold is None else score_threshold.reshape(())
    return ops.non_max_suppression(boxes, scores, overlap, least, limit)
