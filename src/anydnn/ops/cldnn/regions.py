"""Pooling each region of interest to one size."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Literal

import numpy as np

from anydnn.errors import ShapeError
from anydnn.expr.size import Size, count, same
from anydnn.graph import compute, movement
from anydnn.graph.compute import typed_like, widen
from anydnn.graph.leaves import as_value, constant
from anydnn.graph.node import Value
from anydnn.graph.primitive import primitive
from anydnn.graph.trace import Trace
from anydnn.ops import reductions, spatial
from anydnn.ops.choices import check_choice, is_size
from anydnn.ops.elementwise import ceil, clip, floor, maximum, minimum, where
from anydnn.ops.indexing import flat_index
from anydnn.ops.shapes import along, arange, concatenate, flatten, moveaxis, zeros
from anydnn.ops.spatial import PerAxis
from anydnn.tensor import dtype as dtypes

# The feature pyramid paper's rule: a box of this side belongs to the third level, P4.
_CANONICAL_SIDE, _CANONICAL_LEVEL = 224, 2


def _bins(size: PerAxis) -> list[int]:
    return [int(n) for n in spatial.per_axis("size", size, 2)]


def _check_map(x: Value) -> None:
    if x.ndim != 4 or any(same(n, 0) for n in x.shape[2:]):
        raise ShapeError(
            f"a feature map must be (batch, features, y, x) with pixels, got {x.shape}"
        )


def _pixels(x: Value) -> Value:
    """A row of features for each pixel of each image."""
    by_pixel = moveaxis(widen(spatial.channels_last(x)), 1, 3)
    return by_pixel.reshape(x.shape[0] * count(x.shape[2:]), x.shape[1])


def _as_maps(y: Value, like: Value) -> Value:
    """(box, y, x, features) in logical order, computed with the features innermost."""
    return spatial.channels_last(typed_like(moveaxis(y, 3, 1), like))


def _sampled(
    pixels: Value, images: Value, extents: Sequence[Value | Size], boxes: Value, bins: Sequence[int]
) -> Value:
    """An even grid from corner to corner of each box (y0, x0, y1, x1), as (box, y, x, features).

    The work lies on the axes (box, y, x, neighbour y, neighbour x), as do `images`, the row at
    which each sample's image starts, and that image's `extents`.
    """
    places, weights, are_inside = [], [], []
    for axis, (samples, extent) in enumerate(zip(bins, extents, strict=True)):
        shares = np.linspace(0, 1, samples) if samples > 1 else [0.5]
        share = along(constant(shares, boxes.dtype), 1 + axis, 5)
        first, last = (along(boxes[:, corner + axis], 0, 5) for corner in (0, 2))
        # Each half counts from its own end, so that no rounding moves a sample out of the box.
        at = where(share < 0.5, first + (last - first) * share, last - (last - first) * (1 - share))
        is_inside, neighbour = (at >= 0) & (at <= 1), along(arange(2), 3 + axis, 5)
        at = where(is_inside, at, 0) * (extent - 1)
        beyond = at - floor(at)
        places.append(minimum(at.astype(dtypes.int64) + neighbour, extent - 1))
        weights.append(where(neighbour == 0, 1 - beyond, beyond))
        are_inside.append(is_inside)
    seen = compute.Gather(0)(pixels, images + places[0] * extents[1] + places[1])
    seen = where((are_inside[0] & are_inside[1])[..., None], seen, 0)
    return reductions.sum(seen * (weights[0] * weights[1])[..., None], (3, 4))


def _rounded(x: Value) -> Value:
    """Halves go away from zero, as in C."""
    return where(x < 0, ceil(x - 0.5), floor(x + 0.5))


def _pooled(
    x: Value, images: Value, starts: Value, lengths: Value, bins: Sequence[int], mode: str
) -> Value:
    """Over every pixel that each bin touches, as (box, y, x, features)."""
    firsts, counts = [], []
    for axis, (n, extent) in enumerate(zip(bins, x.shape[2:], strict=True)):
        # Dividing as integers puts a bin's edge on the same pixel on every device.
        start, length = (side[:, axis, None, None] for side in (starts, lengths))
        edge = start * n + along(arange(n, dtype=starts.dtype), 1 + axis, 3) * length
        first = clip(clip(floor(edge), 0, extent * n).astype(dtypes.int64) // n, 0, extent)
        after = (clip(ceil(edge + length), 0, extent * n).astype(dtypes.int64) + (n - 1)) // n
        firsts.append(first)
        counts.append(after - first)
    # Every bin takes as many taps as the largest needs, which only the regions can tell.
    largest = [maximum(reductions.max(n), 1).reshape(1) for n in counts]
    taps = Trace.current().read_sizes(movement.Concat(0)(*largest))
    steps = [along(arange(n), 3 + axis, 5) for axis, n in enumerate(taps)]
    places = [first[..., None, None] + step for first, step in zip(firsts, steps, strict=True)]
    is_tap = (steps[0] < counts[0][..., None, None]) & (steps[1] < counts[1][..., None, None])
    rows = flat_index([images[..., None, None], *places], (x.shape[0], *x.shape[2:]))
    seen = compute.Gather(0)(_pixels(x), rows)
    area = (counts[0] * counts[1])[..., None]
    if mode == "max":
        return where(area > 0, reductions.max(where(is_tap[..., None], seen, -math.inf), (3, 4)), 0)
    return reductions.sum(where(is_tap[..., None], seen, 0), (3, 4)) / maximum(area, 1)


@primitive
def roi_pooling(
    x: Value,
    rois: Value,
    size: PerAxis,
    mode: Literal["max", "average", "bilinear"] = "max",
    spatial_scale: float = 1.0,
    group_size: int = 0,
) -> Value:
    """Pools each region, a row (image, x0, y0, x1, y1), to `size`: (regions, features, y, x).

    "max" and "average" follow Fast R-CNN: corners times `spatial_scale` are rounded to pixels, both
    included. They cost one wait. "bilinear" samples from corner to corner, which are shares of the
    image. With `group_size` g it is R-FCN's position-sensitive pooling: each of g * g parts of a
    region reads its own features. An empty bin, and a region of the image -1, give zeros.
    """
    check_choice("mode", mode, ("max", "average", "bilinear"))
    _check_map(x)
    if rois.ndim < 2 or count(rois.shape[1:]) != 5:
        raise ShapeError(f"rois must be (regions, 5), got {rois.shape}")
    if not 0 < spatial_scale < math.inf or (mode == "bilinear" and spatial_scale != 1):
        raise ShapeError(f"spatial_scale must be positive, and 1 for bilinear; got {spatial_scale}")
    if not is_size(group_size) or x.shape[1] % max(group_size, 1) ** 2 != 0:
        raise ShapeError(f"the features of {x.shape} do not divide into {group_size}² groups")
    (batch, features), bins, parts = x.shape[:2], _bins(size), max(group_size, 1)
    if same(rois.shape[0], 0):
        return typed_like(zeros((0, features // parts**2, *bins)), x)

    rows = widen(flatten(rois, 1))
    image, boxes = rows[:, 0, None, None], rows[:, [2, 1, 4, 3]]
    is_known = (image >= -1) & (image < batch) & (image == floor(image))
    image = image.astype(dtypes.int64) + compute.require(
        is_known, "a region's first number is neither -1 nor an image of the batch"
    )
    # Each part's features become an image of their own, and each bin picks its image.
    by_part = moveaxis(x.reshape(batch, features // parts**2, parts**2, *x.shape[2:]), 2, 1)
    part = [along(arange(n) * parts // n, 1 + axis, 3) for axis, n in enumerate(bins)]
    maps, images = flatten(by_part, 0, 1), maximum(image, 0)
    images = flat_index([images, *part], (batch, parts, parts)) if parts > 1 else images
    if mode == "bilinear":
        starts = images[..., None, None] * count(x.shape[2:])
        y = _sampled(_pixels(maps), starts, x.shape[2:], boxes, bins)
    elif group_size:
        starts, ends = (_rounded(boxes[:, at : at + 2]) for at in (0, 2))
        lengths = maximum((ends + 1 - starts) * spatial_scale, 0.1)
        y = _pooled(maps, images, starts * spatial_scale, lengths, bins, mode)
    else:
        starts, ends = (_rounded(boxes[:, at : at + 2] * spatial_scale) for at in (0, 2))
        y = _pooled(maps, images, starts, maximum(ends + 1 - starts, 1), bins, mode)
    return _as_maps(where(image[..., None] >= 0, y, 0), x)


def _image_area(image_size: PerAxis | Value, batch: Size) -> Value:
    if not isinstance(image_size, Value | np.ndarray):
        return as_value(count(spatial.per_axis("image_size", image_size, 2)))
    sides = widen(as_value(image_size))
    if sides.shape not in ((batch, 2), (1, 2), (2,)):
        raise ShapeError(f"image_size must be (2,) or ({batch}, 2), got {sides.shape}")
    return sides[..., :1] * sides[..., 1:]


@primitive
def pyramid_roi_align(
    boxes: Value, levels: Sequence[Value], image_size: PerAxis | Value, size: PerAxis
) -> Value:
    """Mask R-CNN's sampling of each box from the level of a pyramid that suits its area.

    `boxes` is (batch, n, 4), each (y0, x0, y1, x1) as shares of the image, and `levels` is P2, P3
    and so on. A box of 224² pixels reads P4, and each doubling of its side reads the next. The
    samples are bilinear, from corner to corner, and zero outside: (batch * n, features, y, x).
    """
    if not levels:
        raise ShapeError("there must be at least one level")
    for level in levels:
        _check_map(level)
        if level.shape[:2] != levels[0].shape[:2]:
            raise ShapeError(f"{levels[0].shape} and {level.shape} must share batch and features")
    batch = levels[0].shape[0]
    if boxes.ndim < 3 or boxes.shape[0] != batch or boxes.shape[-1] != 4:
        raise ShapeError(f"boxes must be ({batch}, n, 4), got {boxes.shape}")
    boxes = widen(flatten(boxes, 1, -2))
    sides = boxes[..., 2:] - boxes[..., :2]
    areas = along(sides[..., 0] * sides[..., 1] * _image_area(image_size, batch), 0, 5)
    sizes = [as_value(size) for size in (0, *levels[0].shape[2:])]
    first_row: Size = 0
    for number, (finer, level) in enumerate(pairwise(levels), 1):
        first_row += batch * count(finer.shape[2:])
        is_large = areas >= (_CANONICAL_SIDE * 2 ** (number - _CANONICAL_LEVEL - 0.5)) ** 2
        own = (first_row, *level.shape[2:])
        sizes = [where(is_large, new, old) for new, old in zip(own, sizes, strict=True)]
    start, *extents = sizes
    image = along(movement.broadcast(arange(batch)[:, None], boxes.shape[:2]), 0, 5)
    pixels = concatenate(list(map(_pixels, levels)))
    images = start + image * extents[0] * extents[1]
    y = _sampled(pixels, images, extents, flatten(boxes, 0, 1), _bins(size))
    return _as_maps(y, levels[0])
