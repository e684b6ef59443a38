"""The single-shot detector's anchors, and the decoding of its predictions."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Literal, get_args

import numpy as np

from anydnn.errors import ShapeError
from anydnn.expr.size import Size, count, same
from anydnn.graph import compute, movement
from anydnn.graph.compute import widen
from anydnn.graph.leaves import as_value, constant
from anydnn.graph.node import Value
from anydnn.graph.primitive import primitive
from anydnn.ops import elementwise, spatial
from anydnn.ops.choices import check_choice, check_counts
from anydnn.ops.detection import Kept, suppress
from anydnn.ops.elementwise import exp, where
from anydnn.ops.indexing import take_along_axis
from anydnn.ops.shapes import arange, broadcast, concatenate, flatten, positions, stack, zeros
from anydnn.ops.sorting import argsort, sort
from anydnn.ops.spatial import PerAxis
from anydnn.tensor import dtype as dtypes

Coding = Literal["corner", "center_size", "corner_size"]


def positive_numbers(
    name: str, given: float | Sequence[float], counts: Sequence[int] = ()
) -> list[float]:
    """One number or several, as a list, which must have one of these lengths if any is named."""
    numbers: list[float] = np.ravel(given).tolist()
    if not all(isinstance(n, int | float) and 0 < n < math.inf for n in numbers):
        raise ShapeError(f"{name} must be positive numbers, got {given}")
    if counts and len(numbers) not in counts:
        wanted = " or ".join(map(str, dict.fromkeys(counts)))
        raise ShapeError(f"{name} must be {wanted} numbers, got {given}")
    return numbers


def _prior_sizes(
    min_sizes: list[float], max_sizes: list[float], ratios: list[float], scale_all_sizes: bool
) -> list[tuple[float, float]]:
    """The width and height of each prior of one cell."""
    if not min_sizes or any(big <= small for small, big in zip(min_sizes, max_sizes, strict=False)):
        raise ShapeError(
            f"it needs min_sizes, each below its max size; got {min_sizes}, {max_sizes}"
        )
    stretches = [1.0]
    for ratio in ratios:
        if all(abs(ratio - earlier**2) >= 1e-6 for earlier in stretches):
            stretches.append(math.sqrt(ratio))
    found: list[tuple[float, float]] = []
    for number, side in enumerate(min_sizes):
        squares = [side, *(math.sqrt(side * big) for big in max_sizes[number : number + 1])]
        found += [(square, square) for square in squares]
        if scale_all_sizes or number == len(min_sizes) - 1:
            side = side if scale_all_sizes else min_sizes[0]
            found += [(side * stretch, side / stretch) for stretch in stretches[1:]]
    return found


@primitive
def prior_box(
    x: Value,
    image_size: PerAxis,
    min_sizes: Sequence[float],
    max_sizes: Sequence[float] = (),
    aspect_ratios: Sequence[float] = (),
    flip: bool = True,
    clip: bool = False,
    variances: Sequence[float] = (0.1,),
    step: float | Sequence[float] | None = None,
    offset: float = 0.5,
    scale_all_sizes: bool = True,
) -> Value:
    """Anchors for each cell of the feature map x, as (1, 2, 4 * priors): corners, then variances.

    Corners are (x0, y0, x1, y1) as shares of `image_size`, which like `step` is (y, x). For each
    min size a cell has a square, a square of side sqrt(min * max), and a box for each ratio and,
    with `flip`, its inverse. Without `scale_all_sizes` the ratios come once, last, at the first
    min size. Join the priors of several maps on axis 2.
    """
    if x.ndim != 4:
        raise ShapeError(f"the feature map must be (batch, features, y, x), got {x.shape}")
    image = spatial.per_axis("image_size", image_size, 2)
    smallest = positive_numbers("min_sizes", min_sizes)
    ratios = positive_numbers("aspect_ratios", aspect_ratios)
    boxes = _prior_sizes(
        smallest,
        positive_numbers("max_sizes", max_sizes, (0, len(smallest))),
        [r for ratio in ratios for r in ([ratio, 1 / ratio] if flip else [ratio])],
        scale_all_sizes,
    )
    steps = None if step is None else positive_numbers("step", step, (1, 2)) * 2
    dtype, shape = widen(x).dtype, (*x.shape[2:], len(boxes))

    def side(axis: int, sign: int) -> Value:
        cells, extent = positions(x, 2 + axis, dtype)[0, 0, ..., None] + offset, image[axis]
        centers = cells / x.shape[2 + axis] if steps is None else cells * steps[axis] / extent
        halves = constant([sign * box[1 - axis] / 2 for box in boxes], dtype)
        return broadcast(centers + halves / extent, shape)

    corners = stack([side(1, -1), side(0, -1), side(1, 1), side(0, 1)], -1)
    corners = elementwise.clip(corners, 0, 1) if clip else corners
    spread = constant(positive_numbers("variances", variances, (1, 4)), dtype)
    return stack([corners, broadcast(spread, corners.shape)]).reshape(1, 2, corners.size)


def _decoded(offsets: Value, priors: Value, code_type: Coding) -> Value:
    low, high = priors[..., :2], priors[..., 2:]
    if code_type == "corner":
        return priors + offsets
    if code_type == "corner_size":
        return priors + offsets * concatenate([high - low] * 2, -1)
    center = (low + high) * 0.5 + offsets[..., :2] * (high - low)
    half = exp(offsets[..., 2:]) * (high - low) * 0.5
    return concatenate([center - half, center + half], -1)


def _as_table(name: str, operand: Value, shape: Sequence[Size], meaning: str) -> Value:
    if operand.ndim < 2 or operand.shape[0] != shape[0] or operand.size != count(shape):
        raise ShapeError(f"{name} must hold {meaning}, which is {shape}; got {operand.shape}")
    return widen(operand).reshape(shape)


def _rows(survivors: Kept, most: Size, first_label: int) -> Value:
    """The best of each image's kept boxes, listed by image, class and score; then the fillers."""
    kept, boxes, scores = survivors
    batch, classes, rounds = kept.shape
    is_kept = flatten(kept >= 0, 1)
    best = argsort(where(is_kept, flatten(scores, 1), -math.inf), 1, descending=True)[:, :most]
    # Positions in `kept` already ascend by image, class and falling score.
    places = where(
        take_along_axis(is_kept, best),
        best + arange(batch)[:, None] * (classes * rounds),
        kept.size,
    )
    places = sort(flatten(places))
    image, label = places // (classes * rounds), places // rounds % classes + first_label
    columns = [
        stack([image, label], 1).astype(boxes.dtype),
        compute.Gather(0)(scores.reshape(kept.size, 1), places).astype(boxes.dtype),
        compute.Gather(0)(boxes.reshape(kept.size, 4), places),
    ]
    missing = batch * most - places.size
    is_row = movement.pad_axis(places < kept.size, 0, 0, missing)[:, None]
    return where(is_row, movement.pad_axis(concatenate(columns, 1), 0, 0, missing), _filler())


def _filler() -> Value:
    return constant([-1, 0, 0, 0, 0, 0, 0], dtypes.float32)


@primitive
def detection_output(
    locations: Value,
    confidences: Value,
    priors: Value,
    num_classes: int,
    keep_top_k: int,
    share_location: bool = True,
    background: int | None = 0,
    nms_threshold: float = 0.3,
    top_k: int | None = None,
    eta: float = 1.0,
    code_type: Coding = "corner",
    variance_in_target: bool = False,
    confidence_threshold: float = -math.inf,
    prior_size: int = 4,
    prior_offset: int = 0,
    image_size: PerAxis | None = None,
    decrease_label_id: bool = False,
    clip: bool = False,
) -> Value:
    """Decodes boxes, suppresses overlaps within each class, and keeps each image's best.

    `locations` holds (batch, priors, 4), or without `share_location` (batch, priors, classes, 4),
    and `confidences` holds (batch, priors, classes); both may be flattened. `priors` is as from
    `prior_box`, in pixels if `image_size` is given, with the corners at `prior_offset` among each
    `prior_size` numbers. A class offers its `top_k` best scores above `confidence_threshold`. While
    the overlap allowed is above 0.5, each box kept multiplies it by `eta`.

    The result has batch * `keep_top_k` rows (image, label, score, x0, y0, x1, y1), ordered by
    image, label and falling score. Unused rows come last, with the image -1. It needs no wait.
    """
    check_choice("code_type", code_type, get_args(Coding))
    check_counts(num_classes=num_classes, keep_top_k=keep_top_k, prior_size=prior_size)
    check_counts(top_k=1 if top_k is None else top_k)
    if background is not None and background not in range(-1, num_classes):
        raise ShapeError(f"background must be one of {num_classes} classes or None: {background}")
    if not (0 < eta <= 1 and 0 <= nms_threshold <= 1):
        raise ShapeError(f"eta and nms_threshold must be from 0 to 1, got {eta}, {nms_threshold}")
    if prior_offset not in range(prior_size - 3):
        raise ShapeError(f"four corners at {prior_offset} do not fit in {prior_size} numbers")
    batch = locations.shape[0] if locations.ndim else 1
    planes = (1, 2) if variance_in_target else (2,)
    if (
        priors.ndim < 3
        or not (same(priors.shape[0], 1) or priors.shape[0] == batch)
        or priors.shape[1] not in planes
        or count(priors.shape[2:]) % prior_size != 0
    ):
        raise ShapeError(f"priors must be (1, 2, {prior_size} * priors), got {priors.shape}")
    n, kinds = count(priors.shape[2:]) // prior_size, 1 if share_location else num_classes
    table = widen(priors).reshape(*priors.shape[:2], n, prior_size)
    table = table[..., prior_offset : prior_offset + 4]
    offsets = _as_table("locations", locations, (batch, n, kinds, 4), "(batch, priors, sets, 4)")
    scores = _as_table(
        "confidences", confidences, (batch, n, num_classes), "(batch, priors, classes)"
    )
    if same(n, 0) or same(batch, 0):
        return zeros((batch * keep_top_k, 1), offsets.dtype) + _filler()

    corners, offsets = table[:, :1], offsets.transpose(0, 2, 1, 3)
    if image_size is not None:
        height, width = map(as_value, spatial.per_axis("image_size", image_size, 2))
        corners = corners / stack([width, height] * 2)
    boxes = _decoded(offsets if variance_in_target else offsets * table[:, 1:], corners, code_type)
    boxes, scores = elementwise.clip(boxes, 0, 1) if clip else boxes, scores.transpose(0, 2, 1)
    is_object = positions(scores, 1) != (-1 if background is None else background)
    scores = where(is_object & (scores > confidence_threshold), scores, -math.inf)
    # No class can have more than keep_top_k boxes among its image's best.
    kept = suppress(boxes, scores, nms_threshold, keep_top_k, top_k, eta)
    return _rows(kept, keep_top_k, -1 if decrease_label_id else 0)
