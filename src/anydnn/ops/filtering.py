"""Operations whose result's size depends on the data.

Each fills a buffer of the greatest size possible and counts what it put there. The host reads the
count, and the rest of the graph takes it as a symbolic size.
"""

from __future__ import annotations

from typing import NamedTuple

from anydnn.errors import ShapeError
from anydnn.expr.size import Size, count, same
from anydnn.graph import compute, movement
from anydnn.graph.control import loop
from anydnn.graph.node import Value, normalize_axis
from anydnn.graph.primitive import primitive
from anydnn.graph.trace import Trace
from anydnn.ops import reductions
from anydnn.ops.indexing import take
from anydnn.ops.shapes import arange, concatenate, flatten, full, stack, zeros
from anydnn.ops.sorting import argsort
from anydnn.tensor import dtype as dtypes


def _true_positions(mask: Value) -> Value:
    """Where a vector is not zero."""
    mask, capacity = compute.cast(mask, dtypes.bool_), mask.size
    if same(capacity, 0):
        return zeros((0,), dtypes.int64)
    # The running count is sorted already, and first reaches each number at a true element.
    slots = reductions.cumsum(mask) - 1
    unfilled = full((capacity, 1), capacity, dtypes.int64)
    filled = compute.Scatter("minimum")(unfilled, slots, arange(capacity)[:, None])
    (found,) = Trace.current().read_sizes(reductions.sum(mask))
    return movement.narrow(flatten(filled), 0, 0, found)


@primitive
def nonzero(x: Value) -> Value:
    """The coordinates of the elements that are not zero, as (rank, count) in row-major order."""
    flat = _true_positions(flatten(x))
    if x.ndim == 0:
        return zeros((0, flat.size), dtypes.int64)
    return stack([flat // count(x.shape[axis + 1 :]) % x.shape[axis] for axis in range(x.ndim)])


@primitive
def compress(condition: Value, x: Value, axis: int | None = None) -> Value:
    """The slices along an axis, or the elements, for which the vector `condition` is true."""
    if condition.ndim != 1:
        raise ShapeError(f"the condition must be a vector, got {condition.shape}")
    return take(x, _true_positions(condition), axis)


class Unique(NamedTuple):
    values: Value
    indices: Value
    """Where each value first occurs."""
    inverse: Value
    """Which value each element of the input is."""
    counts: Value


def _lexicographic_order(rows: Value) -> Value:
    """Stable sorts by each column in turn, from the last. A loop makes them one set of kernels."""
    length, columns = rows.shape
    if same(columns, 1):
        return argsort(flatten(rows))
    if same(columns, 0) or same(length, 0):
        return arange(length)

    def by_column(step: Value, order: Value) -> tuple[list[Value], list[Value]]:
        keys = compute.Gather(0)(compute.Gather(1)(rows, columns - 1 - step), order)
        return [compute.Gather(0)(order, argsort(keys))], []

    (order,), _ = loop(columns, by_column, [arange(length)])
    return order


@primitive
def unique(x: Value, axis: int | None = None, sorted: bool = True) -> Unique:
    """The distinct elements, or slices along an axis: ascending, or in order of arrival."""
    x, axis = (flatten(x), 0) if axis is None else (x, normalize_axis(axis, x.ndim))
    length: Size = x.shape[axis]
    moved = movement.move_axis(x, axis, 0)
    rows = moved.reshape(length, count(moved.shape[1:]))
    order = _lexicographic_order(rows)
    place = arange(length)
    ordered = compute.Gather(0)(rows, order)
    is_new = reductions.any(ordered != compute.Gather(0)(ordered, place - 1), 1) | (place == 0)
    starts = _true_positions(is_new)
    counts = concatenate([starts, full((1,), length, dtypes.int64)])[1:] - starts
    first, inverse = order[starts], (reductions.cumsum(is_new) - 1)[argsort(order)]
    if not sorted:
        by_arrival = argsort(first)
        first, counts, inverse = first[by_arrival], counts[by_arrival], argsort(by_arrival)[inverse]
    return Unique(take(x, first, axis), first, inverse, counts)
