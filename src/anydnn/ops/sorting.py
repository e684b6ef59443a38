"""Sorting. It is stable, and a NaN counts as the greatest value."""

from __future__ import annotations

import math
from typing import Literal, NamedTuple

from anydnn.errors import ShapeError
from anydnn.expr.size import Size, same
from anydnn.graph import compute, movement
from anydnn.graph.node import Value, normalize_axis
from anydnn.graph.primitive import primitive
from anydnn.ops.choices import check_choice, is_size
from anydnn.ops.elementwise import isnan, where
from anydnn.ops.indexing import along_samples, take_along_axis
from anydnn.ops.reductions import argmax, argmin, by_rows
from anydnn.tensor.dtype import is_float


@primitive
def argsort(x: Value, axis: int = -1, descending: bool = False) -> Value:
    """The positions that put an axis in order."""
    return by_rows(compute.Sort(descending), x, axis)


@primitive
def sort(x: Value, axis: int = -1, descending: bool = False) -> Value:
    """x with an axis in order."""
    return take_along_axis(x, argsort(x, axis, descending), axis)


def _best(x: Value, k: Size, axis: int, largest: bool) -> Value:
    if not is_size(k) or k > x.shape[axis]:
        raise ShapeError(f"k must be from 0 to the size of axis {axis} of {x.shape}, got {k}")
    if not same(k, 1):
        return movement.narrow(argsort(x, axis, largest), axis, 0, k)
    if largest:
        return argmax(x, axis, keepdims=True)
    return argmin(where(isnan(x), math.inf, x) if is_float(x.dtype) else x, axis, keepdims=True)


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
