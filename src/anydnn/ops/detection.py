"""What object detectors do with boxes."""

from __future__ import annotations

import math

from anydnn.errors import ShapeError
from anydnn.expr import size as sizes
from anydnn.expr.size import Size
from anydnn.graph.compute import widen
from anydnn.graph.control import loop
from anydnn.graph.node import Value
from anydnn.graph.primitive import primitive
from anydnn.ops import reductions
from anydnn.ops.elementwise import maximum, minimum, where
from anydnn.ops.filtering import nonzero
from anydnn.ops.indexing import take_along_axis
from anydnn.ops.shapes import full, moveaxis, positions, stack, zeros
from anydnn.tensor import dtype as dtypes


def _overlap(a: Value, b: Value) -> Value:
    """Intersection over union. A box is two opposite corners, in either order."""

    def extent(box: Value, axis: int) -> tuple[Value, Value]:
        ends = box[..., axis], box[..., axis + 2]
        return minimum(*ends), maximum(*ends)

    shared = area = other_area = full((), 1.0)
    for axis in (0, 1):
        (low, high), (other_low, other_high) = extent(a, axis), extent(b, axis)
        shared = shared * maximum(minimum(high, other_high) - maximum(low, other_low), 0)
        area, other_area = area * (high - low), other_area * (other_high - other_low)
    return where(shared > 0, shared / (area + other_area - shared), 0)


@primitive
def non_max_suppression(
    boxes: Value,
    scores: Value,
    iou_threshold: Value | float,
    score_threshold: Value | float = -math.inf,
    limit: Size | None = None,
) -> Value:
    """Keeps the best boxes of each class, dropping any that overlaps a kept one too much.

    `boxes` is (batch, n, 4), two opposite corners each, and `scores` is (batch, classes, n). The
    result has a row (batch, class, box) for each box kept, at most `limit` a class, best first.
    """
    if scores.ndim != 3 or boxes.shape != (scores.shape[0], scores.shape[2], 4):
        raise ShapeError(
            f"boxes must be (batch, n, 4) and scores (batch, classes, n), "
            f"got {boxes.shape} and {scores.shape}"
        )
    rounds = scores.shape[2] if limit is None else sizes.minimum(limit, scores.shape[2])
    if rounds <= 0:
        return zeros((0, 3), dtypes.int64)
    candidates = widen(boxes)[:, None]

    def keep_best(step: Value, alive: Value, done: Value) -> tuple[list[Value], list[Value]]:
        best = reductions.argmax(where(alive, scores, -math.inf), 2, keepdims=True)
        kept = where(reductions.any(alive, 2), best[..., 0], -1)
        overlap = _overlap(candidates, take_along_axis(candidates, best[..., None], 2))
        alive = alive & (positions(scores, 2) != best) & (overlap <= iou_threshold)
        return [alive, ~reductions.any(alive)], [kept]

    _, (kept,) = loop(rounds, keep_best, [scores > score_threshold, full((), False)], until=1)
    kept = moveaxis(kept, 0, 2)
    image, kind, turn = nonzero(kept >= 0)
    return stack([image, kind, kept[image, kind, turn]], 1)
