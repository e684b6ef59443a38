"""Faster R-CNN's region proposals."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from anydnn.errors import ShapeError
from anydnn.expr.size import Size, same
from anydnn.graph import movement
from anydnn.graph.compute import widen
from anydnn.graph.leaves import constant
from anydnn.graph.node import Value
from anydnn.graph.primitive import primitive
from anydnn.ops import reductions
from anydnn.ops.choices import check_counts
from anydnn.ops.cldnn.ssd import positive_numbers
from anydnn.ops.detection import suppress
from anydnn.ops.elementwise import clip, exp, maximum, where
from anydnn.ops.indexing import take_along_axis
from anydnn.ops.shapes import arange, broadcast, concatenate, flatten, flip, stack, zeros
from anydnn.tensor.dtype import Array


def _anchor_sizes(
    base: float, ratios: Sequence[float], scales: Sequence[float], is_rounded: bool
) -> Array:
    """Each anchor's width and height."""

    def rounded(length: float) -> float:
        return math.floor(length + 0.5) if is_rounded else length

    widths = [rounded(base / math.sqrt(ratio)) for ratio in ratios]
    shapes = [(width, rounded(width * ratio)) for width, ratio in zip(widths, ratios, strict=True)]
    return np.reshape([np.multiply(shape, scale) for shape in shapes for scale in scales], (-1, 2))


def _image_facts(info: Value, batch: Size) -> tuple[Value, Value]:
    """Each image's size, and by how much it was resized, both as (batch, 1, (x, y))."""
    numbers = info.shape[-1] if info.ndim else 1
    if numbers not in (3, 4, 6) or not (same(info.size, numbers) or info.size == batch * numbers):
        raise ShapeError(
            f"image_info must be 3, 4 or 6 numbers, once or for each image; got {info.shape}"
        )
    rows = widen(info).reshape(info.size // numbers, 1, numbers)
    resized = rows[..., 2:3] * rows[..., 3:5] if numbers == 6 else rows[..., 2:]
    return flip(rows[..., :2], 2), flip(resized, 2)


@primitive
def proposal(
    scores: Value,
    deltas: Value,
    image_info: Value,
    ratios: Sequence[float] = (0.5, 1, 2),
    scales: Sequence[float] = (8, 16, 32),
    pre_nms: int = 6000,
    post_nms: int = 300,
    iou_threshold: float = 0.7,
    base_size: float = 16,
    min_size: float = 16,
    feature_stride: float = 16,
    coordinates_offset: float = 1.0,
    box_coordinate_scale: float = 1.0,
    box_size_scale: float = 1.0,
    swap_xy: bool = False,
    initial_clip: bool = False,
    round_ratios: bool = True,
    shift_anchors: bool = False,
) -> Value:
    """Moves anchors by their deltas, and keeps the best boxes that do not overlap.

    Each cell has an anchor for each ratio and scale. `scores` is (batch, 2 * anchors, y, x), the
    objects' half last, and `deltas` is (batch, 4 * anchors, y, x). `image_info` is (height, width,
    scale), (height, width, scale y, scale x) or (height, width, scale, scale y, scale x, unused).
    Boxes smaller than `min_size` times the scale are dropped, and the best `pre_nms` compete.

    Each image gives `post_nms` rows (image, x0, y0, x1, y1), best first. Unused rows have the image
    -1. The defaults are Caffe's. For TensorFlow's, make `coordinates_offset` 0 and invert the four
    flags. It needs no wait.
    """
    check_counts(pre_nms=pre_nms, post_nms=post_nms)
    numbers = [base_size, feature_stride, box_coordinate_scale, box_size_scale]
    positive_numbers("base_size, feature_stride and the two box scales", numbers)
    ratios, scales = positive_numbers("ratios", ratios), positive_numbers("scales", scales)
    anchors = len(ratios) * len(scales)
    if scores.ndim != 4 or scores.shape[1] != 2 * anchors or not anchors:
        raise ShapeError(f"scores must be (batch, 2 * {anchors} anchors, y, x), got {scores.shape}")
    (batch, _, rows, columns), dtype = scores.shape, widen(deltas).dtype
    if deltas.shape != (batch, 4 * anchors, rows, columns):
        raise ShapeError(
            f"deltas must be {(batch, 4 * anchors, rows, columns)}, got {deltas.shape}"
        )
    image, resized = _image_facts(image_info, batch)
    image, n = flip(image, 2) if swap_xy else image, rows * columns * anchors
    filler = constant([-1, 0, 0, 0, 0], dtype)
    if same(batch * n, 0):
        return zeros((batch * post_nms, 1), dtype) + filler

    cells = [arange(columns, dtype=dtype)[:, None], arange(rows, dtype=dtype)[:, None, None]]
    cells = [broadcast(at, (rows, columns, 1)) for at in (cells[::-1] if swap_xy else cells)]
    first_center = (0 if shift_anchors else base_size / 2) - coordinates_offset / 2
    centers = stack(cells, -1) * feature_stride + first_center
    reach = (_anchor_sizes(base_size, ratios, scales, round_ratios) - coordinates_offset) / 2
    low, high = ((centers + constant(side, dtype)).reshape(1, n, 2) for side in (-reach, reach))
    if initial_clip:
        low, high = clip(low, 0, image), clip(high, 0, image)

    moves = widen(deltas).transpose(0, 2, 3, 1).reshape(batch, n, 4)
    extent = high - low + coordinates_offset
    center = low + (0.5 + moves[..., :2] / box_coordinate_scale) * extent
    half = exp(moves[..., 2:] / box_size_scale) * extent * 0.5
    low, high = (clip(at, 0, image - coordinates_offset) for at in (center - half, center + half))
    least = (flip(resized, 2) if swap_xy else resized) * min_size
    merit = widen(scores)[:, anchors:].transpose(0, 2, 3, 1).reshape(batch, n)
    is_candidate = reductions.all(high - low + coordinates_offset >= least, 2) & (merit == merit)

    # A box covers the pixel at its upper corner too.
    covered = concatenate([low, high + coordinates_offset], 2)
    merit = where(is_candidate, merit, -math.inf)
    kept = suppress(covered, merit, iou_threshold, post_nms, pre_nms).positions[..., None]
    kept = movement.pad_axis(kept, 1, 0, post_nms - kept.shape[1], -1)
    images = broadcast(arange(batch, dtype=low.dtype)[:, None, None], kept.shape)
    corners = (take_along_axis(corner, maximum(kept, 0), 1) for corner in (low, high))
    return flatten(where(kept >= 0, concatenate([images, *corners], 2), filler), 0, 1)
