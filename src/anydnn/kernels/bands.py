"""Solves attention's mask for the column. Where a score is selected by comparing positions, as a
causal mask, a window and a length do it, each row sees one run of columns."""

from __future__ import annotations

import math
from functools import reduce
from typing import NamedTuple

from anydnn.expr import index, scalar
from anydnn.expr.index import Coordinate
from anydnn.expr.scalar import Scalar, call, select
from anydnn.tensor.dtype import int64

LONG_BAND = 512
"""The fewest columns for which a band is worth finding."""
_NEVER_WRAPS = 2**61


class Band(NamedTuple):
    """Columns for one row, as int64. A condition holds at most from `start` to before `end`, and
    at least from `clear_start` to before `clear_end`. Either run may be empty."""

    start: Scalar
    end: Scalar
    clear_start: Scalar
    clear_end: Scalar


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


def band_of(score: Scalar, row: Coordinate, column: Coordinate) -> tuple[Band, Scalar] | None:
    """If it moves with the row: the band outside which the score is minus infinity, and the
    score within its clear part. All four of the band's columns are from 0 to the extent."""
    if any(x.kind == "check" for x in scalar.operands_first([score])):
        return None  # A bad index must be found wherever it is.
    band, clear = _unmasked(score, column)
    if row not in band.start.leaves | band.end.leaves:
        return None
    extent = scalar.from_index(column.extent, int64)
    return Band(*(call("minimum", call("maximum", x, _FIRST), extent) for x in band)), clear
