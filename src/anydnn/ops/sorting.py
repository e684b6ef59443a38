"""Sorting. It is stable, and a NaN counts as the greatest value."""

from __future__ import annotations

import math
from typing import Literal, NamedTuple

from anydnn.errors import ShapeError
from anydnn.expr.size import Size, SymbolicSize, ceil_divide, present, same
from anydnn.graph import compute, movement
from anydnn.graph.node import Value, normalize_axis
from anydnn.graph.primitive import primitive
from anydnn.ops import reductions
from anydnn.ops.choices import check_choice, is_size
from anydnn.ops.elementwise import isnan, where
from anydnn.ops.indexing import along_samples, take_along_axis
from anydnn.ops.reductions import argmax, argmin, by_rows
from anydnn.ops.shapes import arange, positions
from anydnn.tensor.dtype import highest, is_float, lowest

_BLOCK, _LONG_ROW = 16, 512


@primitive
def argsort(x: Value, axis: int = -1, descending: bool = False) -> Value:
    """The positions that put an axis in order."""
    return by_rows(compute.Sort(descending), x, axis)


@primitive
def sort(x: Value, axis: int = -1, descending: bool = False) -> Value:
    """x with an axis in order."""
    return take_along_axis(x, argsort(x, axis, descending), axis)


def _in_best_blocks(rows: Value, k: Size, largest: bool) -> Value:
    """The best k of each row lie within the k blocks whose own best are best."""
    (count, n), size = rows.shape, _BLOCK
    blocks, is_real = ceil_divide(n, size), is_float(rows.dtype)
    worst = lowest(rows.dtype) if largest else math.nan if is_real else highest(rows.dtype)
    padded = movement.pad_axis(rows, 1, 0, blocks * size - n, worst)
    split = padded.reshape(count, blocks, size)
    if largest or not is_real:
        bests = compute.reduce("maximum" if largest else "minimum", split, [2])
    else:
        least = compute.reduce("minimum", where(isnan(split), math.inf, split), [2])
        bests = where(reductions.all(isnan(split), 2, keepdims=True), math.nan, least)
    # In their own order, so that equal elements stay in theirs.
    starts = sort(_best(bests.reshape(count, blocks), k, 1, largest)) * size
    places = (starts[:, :, None] + arange(size)).reshape(count, k * size)
    candidates = _taken(padded, places)
    return _taken(places, movement.narrow(argsort(candidates, 1, largest), 1, 0, k))


def _taken(rows: Value, places: Value) -> Value:
    count, n = rows.shape
    return compute.Gather(0)(rows.reshape(count * n), arange(count)[:, None] * n + places)


def _is_within(part: Size, whole: Size) -> bool:
    """It may record a guard, which a Topology would then hold its inputs to."""
    spare = whole - part
    return not (isinstance(spare, SymbolicSize) and spare.scope.provisional) and spare >= 0


def _best(x: Value, k: Size, axis: int, largest: bool) -> Value:
    if not is_size(k) or k > x.shape[axis]:
        raise ShapeError(f"k must be from 0 to the size of axis {axis} of {x.shape}, got {k}")
    n = x.shape[axis]
    is_few = present(n) >= max(_LONG_ROW, 4 * _BLOCK * present(k)) and present(k) > 1
    if is_few and _is_within(k * _BLOCK, n):
        rows = movement.move_axis(x, axis, x.ndim - 1)
        found = _in_best_blocks(rows.reshape(math.prod(rows.shape[:-1]), n), k, largest)
        return movement.move_axis(found.reshape(*rows.shape[:-1], k), x.ndim - 1, axis)
    if not same(k, 1):
        return movement.narrow(argsort(x, axis, largest), axis, 0, k)
    if largest:
        return argmax(x, axis, keepdims=True)
    if not is_float(x.dtype):
        return argmin(x, axis, keepdims=True)
    # A NaN comes after an infinity too. In a row of nothing else the first is taken.
    numbers = where(isnan(x), math.inf, x)
    is_least = (numbers == compute.reduce("minimum", numbers, [axis])) & ~isnan(x)
    first = compute.reduce("minimum", where(is_least, positions(x, axis), n), [axis])
    return where(first < n, first, 0)


class TopK(NamedTuple):
    values: Value
    indices: Value


@primitive
def top_k(x: Value, k: Size, axis: int = -1, largest: bool = True) -> TopK:
    """The `k` greatest or least elements of an axis, best first, and where they are."""
    indices = _best(x, k, normalize_axis(axis, x.ndim), largest)
    return TopK(take_along_axis(x, indices, axis), indices)


@primitive
def arg_max_min(
    x: Value, mode: Literal["max", "min"] = "max", top_k: Size = 1, axis: int | None = None
) -> Value:
    """Where the `top_k` greatest or least elements of an axis are, best first, as int64.

    With no axis it searches each whole sample, and gives (batch, top_k) row-major positions.
    """
    check_choice("mode", mode, ("max", "min"))
    x, axis = along_samples(x, axis)
    return _best(x, top_k, axis, mode == "max")
