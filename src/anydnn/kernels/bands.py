"""Solves attention's mask for the column. Where a score is selected by comparing positions, as a
causal mask, a window and a length do it, each row sees one run of columns. A gradient's score has
the same mask within it."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from functools import reduce
from typing import NamedTuple

from anydnn.expr import index, scalar
from anydnn.expr.index import Coordinate, Index
from anydnn.expr.scalar import Scalar, call, select
from anydnn.tensor.dtype import float32, int64

LONG_BAND = 512
"""The fewest columns for which a band is worth finding."""
LARGEST_PRODUCT = 2.0**121
_NEVER_WRAPS = 2**61
# The operands in which each function is.
_MONOTONIC: dict[str, tuple[int, ...]] = {"select": (1, 2)}
_MONOTONIC |= dict.fromkeys(("add", "subtract", "multiply"), (0, 1))
_MONOTONIC |= dict.fromkeys(("divide", "exp", "tanh", "round"), (0,))


class Band(NamedTuple):
    """Columns for one row, as int64. A condition holds at most from `start` to before `end`, and
    at least from `clear_start` to before `clear_end`. Either run may be empty."""

    start: Scalar
    end: Scalar
    clear_start: Scalar
    clear_end: Scalar


class Banded(NamedTuple):
    band: Band
    """Its columns are from 0 to the period."""
    period: Index
    """It repeats after so many columns."""
    clear: Scalar
    """The score within the band's clear part."""
    extremes: Sequence[Scalar]
    """Outside the band the score lies between these, which vary with the row or with the column."""
    products: Sequence[Scalar]
    """Those that must be within `LARGEST_PRODUCT` for that to hold."""


def _number(n: int) -> Scalar:
    return scalar.literal(n, int64)


_FIRST, _BEYOND = _number(0), _number(_NEVER_WRAPS)
_ALL, _NONE = Band(_FIRST, _BEYOND, _FIRST, _BEYOND), Band(_BEYOND, _FIRST, _BEYOND, _FIRST)
_UNKNOWN = Band(*_ALL[:2], *_NONE[2:])


def _chosen(condition: Scalar, a: Band, b: Band) -> Band:
    return Band(*(x if x == y else select(condition, x, y) for x, y in zip(a, b, strict=True)))


def _both(a: Band, b: Band) -> Band:
    pairs = zip(("maximum", "minimum") * 2, a, b, strict=True)
    return Band(*(x if x == y else call(function, x, y) for function, x, y in pairs))


def _either(a: Band, b: Band) -> Band:
    lengths = (call("subtract", x.clear_end, x.clear_start) for x in (a, b))
    longer = _chosen(call("less", *lengths), b, a)
    return Band(call("minimum", a.start, b.start), call("maximum", a.end, b.end), *longer[2:])


def _slope(x: Scalar, column: Coordinate) -> int | None:
    """What it gains from one column to the next, if that is constant."""
    if column not in x.leaves:
        return 0
    if x.kind == "index":
        slope = index.by_coordinate(x.indices[0]).get((column,), 0)
        is_linear = column not in index.leaves(x.indices[0] - slope * column.index)
        return slope if is_linear and isinstance(slope, int) else None
    if x.kind == "call" and x.detail in ("add", "subtract"):
        a, b = (_slope(y, column) for y in x.operands)
        return None if a is None or b is None else a + b if x.detail == "add" else a - b
    return None


def _ordered(low: Scalar, high: Scalar, is_strict: bool, column: Coordinate) -> Band:
    """Where low <= high, or low < high."""
    slopes = [_slope(x, column) if x.dtype == int64 else None for x in (low, high)]
    if slopes not in ([0, 1], [-1, 0], [1, 0], [0, -1]):
        return _UNKNOWN
    low, high = scalar.substitute([low, high], {column: 0})
    if slopes in ([0, 1], [-1, 0]):
        start = call("add", call("subtract", low, high), _number(is_strict))
        solved = Band(start, _BEYOND, start, _BEYOND)
    else:
        end = call("add", call("subtract", high, low), _number(not is_strict))
        solved = Band(_FIRST, end, _FIRST, end)
    is_above = call("less", _number(-_NEVER_WRAPS // 2), call("minimum", low, high))
    is_below = call("less", call("maximum", low, high), _number(_NEVER_WRAPS // 2))
    return _chosen(call("and", is_above, is_below), solved, _UNKNOWN)


def _where(condition: Scalar, wanted: bool, column: Coordinate) -> Band:
    """The columns at which the condition has the wanted value."""
    if column not in condition.leaves:
        return _chosen(condition, *((_ALL, _NONE) if wanted else (_NONE, _ALL)))
    function, operands = condition.kind == "call" and condition.detail, condition.operands
    if function == "not":
        return _where(operands[0], not wanted, column)
    if function in ("less", "less_equal"):
        low, high = operands if wanted else operands[::-1]
        return _ordered(low, high, (function == "less") == wanted, column)
    if function in ("and", "or"):
        join = _both if (function == "and") == wanted else _either
        return join(*(_where(x, wanted, column) for x in operands))
    if condition.kind == "holds":
        terms = (call("less_equal", _FIRST, scalar.from_index(x, int64)) for x in condition.indices)
        return reduce(_both if wanted else _either, (_where(x, wanted, column) for x in terms))
    return _UNKNOWN


def _unmasked(score: Scalar, column: Coordinate) -> tuple[Band, Scalar]:
    if score.kind == "round":
        band, inner = _unmasked(score.operands[0], column)
        return band, scalar.convert(inner, score.detail)
    hidden = scalar.literal(-math.inf, score.dtype)
    if score.kind != "select" or hidden not in score.operands[1:]:
        return _ALL, score
    condition, chosen, other = score.operands
    band, inner = _unmasked(chosen if other == hidden else other, column)
    own = _where(condition, other == hidden, column)
    return own if band == _ALL else _both(own, band), inner


def period_of(axis: Coordinate, roots: Iterable[Scalar]) -> Index:
    """Heads that share their keys lie end to end on the queries' axis, and positions repeat."""
    positions = (position for x in scalar.operands_first(roots) for position in x.indices)
    atoms = (a for position in positions for term in index.by_coordinate(position) for a in term)
    lengths = (a.right for a in atoms if isinstance(a, index.Remainder) and a.left == axis.index)
    whole = (n for n in lengths if isinstance(index.divide_exactly(axis.extent, n), int))
    return next(whole, axis.extent)


def _solved(mask: Scalar, row: Coordinate, column: Coordinate) -> tuple[Band, Index] | None:
    period = period_of(column, [mask.operands[0]]) if mask.kind == "select" else column.extent
    head, within = Coordinate("head", column.extent // period), Coordinate("within", period)
    place = index.coordinate("head", head.extent) * period + within.index
    band, _ = _unmasked(scalar.substitute([mask], {column: place})[0], within)
    if row not in band.start.leaves | band.end.leaves or any(head in x.leaves for x in band):
        return None
    end = scalar.from_index(period, int64)
    return Band(*(call("minimum", call("maximum", x, _FIRST), end) for x in band)), period


def _is_monotonic(score: Scalar, product: Scalar) -> bool:
    dependent = {product}
    for x in scalar.operands_first([score]):
        carriers = [n for n, y in enumerate(x.operands) if y in dependent]
        function = x.detail if x.kind == "call" else x.kind
        if carriers and (len(carriers) > 1 or carriers[0] not in _MONOTONIC.get(function, ())):
            return False
        dependent.update([x] if carriers else [])
    return True


def band_of(
    score: Scalar, products: Sequence[Scalar], row: Coordinate, column: Coordinate
) -> Banded | None:
    """If the score has a mask whose band moves with the row."""
    steps = list(scalar.operands_first([score]))
    if any(x.kind == "check" for x in steps):
        return None  # A bad index must be found wherever it is.
    masks = (x for x in reversed(steps) if x.kind in ("select", "round") and x.dtype == float32)
    found = ((mask, solved) for mask in masks if (solved := _solved(mask, row, column)))
    if not (first := next(found, None)):
        return None
    mask, (band, period) = first
    clear, hidden = (
        scalar.replaced(score, {mask: x})
        for x in (_unmasked(mask, column)[1], scalar.literal(-math.inf, float32))
    )
    left = [x for x in scalar.operands_first([hidden]) if x in products]
    ends = [scalar.literal(x, float32) for x in (-LARGEST_PRODUCT, LARGEST_PRODUCT)]
    corners = itertools.product(ends, repeat=len(left))
    extremes = [scalar.replaced(hidden, dict(zip(left, x, strict=True))) for x in corners]
    if {row, column} <= extremes[0].leaves or not all(_is_monotonic(hidden, x) for x in left):
        return None
    return Banded(band, period, clear, extremes, left)
