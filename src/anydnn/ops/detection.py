"""Non-maximum suppression."""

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
from anydnn.ops.shapes import concatenate, full, moveaxis, positions, stack, zeros
from anydnn.ops.sorting import top_k
from anydnn.tensor import dtype as dtypes


def _overlap(a: Value, b: Value) -> Value:
    """Intersection over union. A box is its lower corner, then its upper one."""
    shared = area = other_area = full((), 1.0)
    for axis in (0, 1):
        (low, high), (other_low, other_high) = ((x[..., axis], x[..., axis + 2]) for x in (a, b))
        shared = shared * maximum(minimum(high, other_high) - maximum(low, other_low), 0)
        area, other_area = area * (high - low), other_area * (other_high - other_low)
    return where(shared > 0, shared / (area + other_area - shared), 0)


def best_candidates(boxes: Value, scores: Value, most: Size | None) -> tuple[Value, Value]:
    """Of boxes (..., n, 4) and scores (..., n), the `most` that score best."""
    if most is None or (isinstance(n := scores.shape[-1], int) and n <= most):
        return boxes, scores
    scores, order = top_k(scores, sizes.minimum(most, scores.shape[-1]))
    return take_along_axis(boxes, order[..., None], -2), scores


def keep_greedily(
    boxes: Value,
    scores: Value,
    rounds: Size,
    threshold: Value | float,
    eta: float = 1.0,
    stops_early: bool = False,
) -> Value:
    """Each round keeps the best box that overlaps no kept one by more than the threshold.

    The result is (..., rounds): a position among the n boxes, or -1 once none is left. A score of
    minus infinity is no candidate. Stopping early costs a wait in each round.
    """

    def keep_best(step: Value, worst: Value, limit: Value, *done: Value) -> tuple[object, object]:
        """`worst` is each box's greatest overlap with a kept one, or a NaN if it is out."""
        alive = worst <= limit
        best = reductions.argmax(where(alive, scores, -math.inf), -1, keepdims=True)
        kept = where(reductions.any(alive, -1), best[..., 0], -1)
        overlap = _overlap(boxes, take_along_axis(boxes, best[..., None], -2))
        worst = where(positions(scores, scores.ndim - 1) == best, math.nan, maximum(worst, overlap))
        limit = limit if eta == 1 else where(limit > 0.5, limit * eta, limit)
        return [worst, limit, *(~reductions.any(worst <= limit) for _ in done)], [kept]

    worst = where(scores > -math.inf, full((), -math.inf, boxes.dtype), math.nan)
    state = [worst, full((), threshold, boxes.dtype), *[full((), False)] * stops_early]
    _, (kept,) = loop(rounds, keep_best, state, until=2 if stops_early else None)
    return moveaxis(kept, 0, -1)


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
    corners = widen(boxes)[:, None, :, :2], widen(boxes)[:, None, :, 2:]
    ordered = concatenate([minimum(*corners), maximum(*corners)], -1)
    candidates = where(scores > score_threshold, scores, -math.inf)
    kept = keep_greedily(ordered, candidates, rounds, iou_threshold, stops_early=True)
    image, kind, turn = nonzero(kept >= 0)
    return stack([image, kind, kept[image, kind, turn]], 1)
