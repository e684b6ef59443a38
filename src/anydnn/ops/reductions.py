"""Reductions and running totals. `axis` is one axis, several, or None for all."""

from __future__ import annotations

from typing import Literal

from anydnn.errors import ShapeError
from anydnn.expr.size import count, same
from anydnn.graph import compute, movement
from anydnn.graph.compute import Combine, typed_like, widen
from anydnn.graph.node import Value, normalize_axis
from anydnn.graph.operators import cast
from anydnn.graph.primitive import primitive
from anydnn.ops.choices import check_choice
from anydnn.ops.elementwise import exp, isfinite, isnan, log, maximum, sqrt, where
from anydnn.ops.shapes import Axes, flatten, normalize_axes, positions
from anydnn.tensor import dtype as dtypes


def _reduce(combine: Combine, x: Value, axis: Axes, keepdims: bool) -> Value:
    axes = normalize_axes(axis, x.ndim)
    kept = [size for a, size in enumerate(x.shape) if a not in axes]
    result = compute.reduce(combine, x, axes)
    return result if keepdims else movement.reshape(result, kept)


def _countable(x: Value) -> Value:
    is_narrow = not dtypes.is_float(x.dtype) and x.dtype.itemsize < 4
    return compute.cast(x, dtypes.int64) if is_narrow else x


@primitive
def sum(x: Value, axis: Axes = None, keepdims: bool = False) -> Value:
    """The total, in x's type. Booleans and integers of 8 or 16 bits give int64."""
    return _reduce("add", _countable(x), axis, keepdims)


@primitive
def prod(x: Value, axis: Axes = None, keepdims: bool = False) -> Value:
    """The product, typed as in `sum`."""
    return _reduce("multiply", _countable(x), axis, keepdims)


@primitive
def max(x: Value, axis: Axes = None, keepdims: bool = False) -> Value:
    """The greatest element. A NaN wins, and no elements give the type's lowest value."""
    return _reduce("maximum", x, axis, keepdims)


@primitive
def min(x: Value, axis: Axes = None, keepdims: bool = False) -> Value:
    """The least element. A NaN wins, and no elements give the type's highest value."""
    return _reduce("minimum", x, axis, keepdims)


@primitive
def any(x: Value, axis: Axes = None, keepdims: bool = False) -> Value:
    """Whether some element is not zero."""
    return max(compute.cast(x, dtypes.bool_), axis, keepdims)


@primitive
def all(x: Value, axis: Axes = None, keepdims: bool = False) -> Value:
    """Whether no element is zero."""
    return min(compute.cast(x, dtypes.bool_), axis, keepdims)


@primitive
def contract(
    x: Value, mode: Literal["sum", "prod", "all", "any", "max"], axes: Axes, keepdims: bool = False
) -> Value:
    """The reduction that `mode` names. "all" and "any" give bools."""
    modes = {"sum": sum, "prod": prod, "all": all, "any": any, "max": max}
    check_choice("mode", mode, modes)
    return modes[mode](x, axes, keepdims)


@primitive
def mean(x: Value, axis: Axes = None, keepdims: bool = False) -> Value:
    """The average. Integers give float32."""
    terms = count(x.shape[a] for a in normalize_axes(axis, x.ndim))
    return typed_like(sum(widen(x), axis, keepdims) / terms, x)


@primitive
def var(x: Value, axis: Axes = None, keepdims: bool = False, ddof: float = 0) -> Value:
    """The squared distances from the mean, summed and divided by their count less `ddof`."""
    terms = count(x.shape[a] for a in normalize_axes(axis, x.ndim))
    centered = widen(x) - mean(widen(x), axis, keepdims=True)
    divisor = maximum(cast(terms, centered.dtype) - ddof, 0) if ddof else terms
    return typed_like(sum(centered * centered, axis, keepdims) / divisor, x)


@primitive
def std(x: Value, axis: Axes = None, keepdims: bool = False, ddof: float = 0) -> Value:
    """The square root of `var`."""
    return typed_like(sqrt(var(widen(x), axis, keepdims, ddof)), x)


@primitive
def logsumexp(x: Value, axis: Axes = None, keepdims: bool = False) -> Value:
    """log(sum(exp(x))), without its overflow."""
    peak = max(widen(x), axis, keepdims=True)
    peak = where(isfinite(peak), peak, 0)
    total = sum(exp(widen(x) - peak), axis, keepdims)
    return typed_like(log(total) + movement.reshape(peak, total.shape), x)


def _position_of(combine: Combine, x: Value, axis: int | None, keepdims: bool, last: bool) -> Value:
    if axis is None:
        found = _position_of(combine, flatten(x), 0, False, last)
        return movement.reshape(found, [1] * x.ndim) if keepdims else found
    axis = normalize_axis(axis, x.ndim)
    if same(x.shape[axis], 0):
        raise ShapeError(f"axis {axis} of {x.shape} is empty, so it has no extreme")
    is_extreme = (x == compute.reduce(combine, x, [axis])) | isnan(x)
    candidates = where(is_extreme, positions(x, axis), 0 if last else x.shape[axis] - 1)
    return _reduce("maximum" if last else "minimum", candidates, axis, keepdims)


@primitive
def argmax(x: Value, axis: int | None = None, keepdims: bool = False, last: bool = False) -> Value:
    """Where the greatest element is: the first of equals, or the `last`."""
    return _position_of("maximum", x, axis, keepdims, last)


@primitive
def argmin(x: Value, axis: int | None = None, keepdims: bool = False, last: bool = False) -> Value:
    """Where the least element is: the first of equals, or the `last`."""
    return _position_of("minimum", x, axis, keepdims, last)


def by_rows(op: compute.Scan | compute.Sort, x: Value, axis: int | None) -> Value:
    """Applies an op on the rows of a matrix along one axis, or to all elements in order."""
    x, axis = (flatten(x), 0) if axis is None else (x, normalize_axis(axis, x.ndim))
    moved = movement.move_axis(x, axis, x.ndim - 1)
    rows = op(movement.reshape(moved, (count(moved.shape[:-1]), moved.shape[-1])))
    return movement.move_axis(movement.reshape(rows, moved.shape), x.ndim - 1, axis)


@primitive
def cumsum(x: Value, axis: int | None = None) -> Value:
    """The running total, typed as in `sum`."""
    return by_rows(compute.Scan("add"), _countable(x), axis)


@primitive
def cumprod(x: Value, axis: int | None = None) -> Value:
    """The running product, typed as in `sum`."""
    return by_rows(compute.Scan("multiply"), _countable(x), axis)
