"""Non-maximum suppression."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from anydnn.errors import ShapeError
from anydnn.expr import index, size as sizes
from anydnn.expr.size import Size, count
from anydnn.graph.compute import Gather, Scan, Scatter, widen
from anydnn.graph.control import cond, loop
from anydnn.graph.leaves import constant
from anydnn.graph.movement import Arrange, narrow
from anydnn.graph.node import Value
from anydnn.graph.primitive import primitive
from anydnn.graph.trace import Trace
from anydnn.ops import reductions
from anydnn.ops.elementwise import maximum, minimum, where
from anydnn.ops.filtering import nonzero
from anydnn.ops.indexing import take_along_axis
from anydnn.ops.shapes import arange, concatenate, flatten, full, moveaxis, positions, stack, zeros
from anydnn.ops.sorting import top_k
from anydnn.tensor import dtype as dtypes
from anydnn.tensor.layout import Format

_MANY_SCORES, _MANY_BOXES = 4096, 512


def _overlap(a: Value, b: Value) -> Value:
    """Intersection over union. Axis 0 has a box's lower corner, then its upper one."""
    shared = area = other_area = full((), 1.0)
    for axis in (0, 1):
        (low, high), (other_low, other_high) = ((x[axis], x[axis + 2]) for x in (a, b))
        shared = shared * maximum(minimum(high, other_high) - maximum(low, other_low), 0)
        area, other_area = area * (high - low), other_area * (other_high - other_low)
    return where(shared > 0, shared / (area + other_area - shared), 0)


class Kept(NamedTuple):
    """The survivors, best first, along the axis on which the candidates lay."""

    positions: Value
    """Among the candidates. Where none is left it is -1, and the other two mean nothing."""
    boxes: Value
    scores: Value


def _falling(threshold: float, eta: float, most: Size | None) -> list[float]:
    """The overlap allowed after each box kept, until it changes no more."""
    limits = [threshold]
    while eta < 1 and limits[-1] > 0.5 and (most is None or len(limits) < most):
        limits.append(limits[-1] * eta)
    return limits


def _in_rounds(
    boxes: Value,
    is_candidate: Value,
    limit_at: Callable[[Value], Value],
    rounds: Size,
    stops_early: bool,
) -> Value:
    """The places of those kept among sorted boxes, and then -1. A round keeps one of every row."""
    (*batch, n), last = is_candidate.shape, is_candidate.ndim - 1
    # With each coordinate in a plane of its own, a round reads plain rows.
    planes = Arrange(Format.row_major(boxes.ndim), required=True)(moveaxis(boxes, -1, 0))
    starts = arange(count(batch), dtype="int32").reshape(*batch, 1) * n
    place = positions(is_candidate, last, dtypes.int32)

    def keep_first(step: Value, worst: Value) -> tuple[list[Value], list[Value]]:
        """`worst` is each box's greatest overlap with a kept one, or a NaN once it is out."""
        first = reductions.min(where(worst <= limit_at(step), place, n), last, keepdims=True)
        overlap = _overlap(planes, Gather(1)(flatten(planes, 1), starts + first))
        return [where(place <= first, math.nan, maximum(worst, overlap))], [first[..., 0]]

    def until_done(
        step: Value, worst: Value, kept: Value, _: Value
    ) -> tuple[list[Value], tuple[()]]:
        """It carries what it keeps, since stacking that would take a size from the device."""
        (worst,), (first,) = keep_first(step, worst)
        is_turn = positions(kept, last, dtypes.int32) == step.astype(dtypes.int32)
        kept = where(is_turn, first[..., None], kept)
        return [worst, kept, reductions.all(first == n)], ()

    worst = where(is_candidate, full((), -math.inf, boxes.dtype), math.nan)
    if stops_early:
        state = [worst, zeros((*batch, rounds), dtypes.int32) + n, full((), False)]
        (_, kept, _), _ = loop(rounds, until_done, state, until=2)
    else:
        _, (stacked,) = loop(rounds, keep_first, [worst])
        kept = moveaxis(stacked, 0, -1)
    return where(kept < n, kept, -1)


def suppress(
    boxes: Value,
    scores: Value,
    threshold: Value | float,
    most_kept: Size | None,
    most_tried: Size | None = None,
    eta: float = 1.0,
    stops_early: bool = False,
    tries_few_first: bool = False,
) -> Kept:
    """Of boxes (..., n, 4), keeps each that overlaps no better one kept by more than the threshold.

    A score of minus infinity is no candidate. Stopping once none is left costs a wait a round.
    """
    n = scores.shape[-1] if most_tried is None else sizes.minimum(most_tried, scores.shape[-1])
    scores, order = top_k(scores, n)
    rounds = n if most_kept is None else sizes.unguarded(index.minimum, most_kept, n)
    is_candidate = scores > -math.inf

    def limit_at(step: Value) -> Value:
        if isinstance(threshold, Value):
            return threshold
        return Gather(0)(constant(_falling(threshold, eta, most_kept), boxes.dtype), step)

    def among_best(tried: Size) -> Value:
        places, are_candidates = (narrow(x, x.ndim - 1, 0, tried) for x in (order, is_candidate))
        best = take_along_axis(boxes, places[..., None], -2)
        return _in_rounds(best, are_candidates, limit_at, rounds, stops_early)

    # No box bears on a better one, so if the best few fill every row, the rest need no look.
    if tries_few_first:
        likely = among_best(few := sizes.unguarded(index.minimum, 2 * rounds, n))
        is_untried = is_candidate & (positions(scores, scores.ndim - 1, dtypes.int32) >= few)
        has_room = reductions.any(likely < 0, -1)
        is_short = reductions.any(has_room & reductions.any(is_untried, -1))
        (kept,) = cond(is_short, lambda: among_best(n), lambda: likely)
    else:
        kept = among_best(n)
    chosen = maximum(kept, 0)
    original = take_along_axis(order, chosen)
    return Kept(
        where(kept >= 0, original, -1),
        take_along_axis(boxes, original[..., None], -2),
        take_along_axis(scores, chosen),
    )


def _is_never_empty(x: Value) -> bool:
    return index.least(sizes.index_of(x.size)) > 0


def _candidates(scores: Value) -> Value:
    """Where each row's scores above minus infinity are, in order. The host waits to learn how many
    the longest row has, and the others are filled up with -1."""
    (*batch, n), rows = scores.shape, count(scores.shape[:-1])
    is_candidate = (scores > -math.inf).reshape(rows, n)
    totals = Scan("add")(is_candidate.astype(dtypes.int32))
    (most,) = Trace.current().read_sizes(maximum(reductions.max(totals[:, -1]), 1) - 1)
    # Of the elements with so many candidates before them, the last is the next candidate.
    slots = arange(rows)[:, None] * (most + 2) + totals - is_candidate.astype(dtypes.int32)
    places = where(is_candidate, arange(n), -1).reshape(rows * n, 1)
    found = Scatter("replace")(full((rows * (most + 2), 1), -1, "int64"), flatten(slots), places)
    return found.reshape(*batch, most + 2)[..., :-1]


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
    places, has_threshold = None, isinstance(score_threshold, Value) or score_threshold > -math.inf
    # Few boxes pass a detector's threshold, and only those need sorting and comparing.
    if has_threshold and sizes.present(scores.size) >= _MANY_SCORES and _is_never_empty(scores):
        places = _candidates(candidates)
        ordered = take_along_axis(ordered, places[..., None], 2)
        candidates = where(places >= 0, take_along_axis(candidates, places), -math.inf)
    is_crowded = sizes.present(scores.shape[2]) >= max(_MANY_BOXES, 4 * sizes.present(rounds))
    kept = suppress(
        ordered, candidates, iou_threshold, rounds, stops_early=True, tries_few_first=is_crowded
    ).positions
    image, kind, turn = nonzero(kept >= 0)
    box = kept[image, kind, turn]
    return stack([image, kind, box if places is None else places[image, kind, box]], 1)
