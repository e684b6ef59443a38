"""Sorting. It is stable, and a NaN counts as the greatest value."""

from __future__ import annotations

from typing import NamedTuple

from anydnn.errors import ShapeError
from anydnn.expr.size import Size
from anydnn.graph import compute, movement
from anydnn.graph.node import Value, normalize_axis
from anydnn.graph.primitive import primitive
from anydnn.ops.indexing import take_along_axis
from anydnn.ops.reductions import by_rows


@primitive
def argsort(x: Value, axis: int = -1, descending: bool = False) -> Value:
    """The positions that put an axis in order."""
    return by_rows(compute.Sort(descending), x, axis)


@primitive
def sort(x: Value, axis: int = -1, descending: bool = False) -> Value:
    """x with an axis in order."""
    return take_along_axis(x, argsort(x, axis, descending), axis)


class TopK(NamedTuple):
    values: Value
    indices: Value


@primitive
def top_k(x: Value, k: Size, axis: int = -1, largest: bool = True) -> TopK:
    """The `k` greatest or least elements of an axis, best first, and where they are."""
    axis = normalize_axis(axis, x.ndim)
    if not 0 <= k <= x.shape[axis]:
        raise ShapeError(f"k must be from 0 to the size of axis {axis} of {x.shape}, got {k}")
    indices = movement.narrow(argsort(x, axis, largest), axis, 0, k)
    return TopK(take_along_axis(x, indices, axis), indices)
