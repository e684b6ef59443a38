"""Reading and writing at given indices. A negative one wraps once; one out of range is an error."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, TypeAlias

from numpy.typing import DTypeLike

from anydnn.errors import ShapeError
from anydnn.expr.size import Size, count, same
from anydnn.graph import compute, movement
from anydnn.graph.node import Value, normalize_axis, with_axis
from anydnn.graph.primitive import primitive
from anydnn.ops.choices import check_choice, is_size
from anydnn.ops.shapes import Axes, along, arange, expand_dims, flatten, flip, positions
from anydnn.tensor import dtype as dtypes

Reduction: TypeAlias = Literal["replace", "add", "multiply", "maximum", "minimum"]


def flat_index(coordinates: Sequence[Value], shape: Sequence[Size]) -> Value:
    """The row-major position of coordinates that broadcast together."""
    flat = compute.cast(coordinates[0], dtypes.int64)
    for coordinate, size in zip(coordinates[1:], shape[1:], strict=True):
        flat = flat * size + coordinate
    return flat


def _flat_along_axis(x: Value, indices: Value, axis: int, spanning: Value) -> Value:
    """Positions in x: `indices` on one axis, and the coordinates of `spanning` on the others."""
    coordinates = [positions(spanning, other) for other in range(x.ndim)]
    checked = compute.check_index(indices, x.shape[axis])
    return flat_index(with_axis(coordinates, axis, checked), x.shape)


def _flat_from_tuples(x: Value, indices: Value, batch_axes: int) -> tuple[Value, int]:
    """Positions among the leading axes of x, and how many axes those are."""
    if not 0 <= batch_axes < indices.ndim or not 0 < indices.shape[-1] <= x.ndim - batch_axes:
        raise ShapeError(
            f"the last axis of the indices {indices.shape} must count axes of {x.shape}, "
            f"after {batch_axes} batch axes"
        )
    if indices.shape[:batch_axes] != x.shape[:batch_axes]:
        raise ShapeError(f"{x.shape} and {indices.shape} must share {batch_axes} batch axes")
    depth = batch_axes + int(indices.shape[-1])
    coordinates = [positions(indices[..., 0], axis) for axis in range(batch_axes)]
    for column, size in enumerate(x.shape[batch_axes:depth]):
        coordinates.append(compute.check_index(indices[..., column], size))
    return flat_index(coordinates, x.shape[:depth]), depth


def _scatter(x: Value, rows: Value, depth: int, updates: Value, reduction: Reduction) -> Value:
    """Combines the updates into x, whose first `depth` axes count as its rows."""
    check_choice("reduction", reduction, ("replace", "add", "multiply", "maximum", "minimum"))
    width = count(x.shape[depth:])
    updates = movement.broadcast(compute.cast(updates, x.dtype), (*rows.shape, *x.shape[depth:]))
    matrix = x.reshape(count(x.shape[:depth]), width)
    result = compute.scatter(reduction, matrix, flatten(rows), updates.reshape(rows.size, width))
    return result.reshape(x.shape)


@primitive
def take(x: Value, indices: Value, axis: int | None = None) -> Value:
    """The slices of x that `indices` picks along an axis; with no axis, its elements."""
    x, axis = (flatten(x), 0) if axis is None else (x, normalize_axis(axis, x.ndim))
    return compute.Gather(axis)(x, compute.check_index(indices, x.shape[axis]))


@primitive
def embedding(indices: Value, table: Value) -> Value:
    """The row of `table` for each index."""
    return take(table, indices, 0)


@primitive
def take_along_axis(x: Value, indices: Value, axis: int = -1) -> Value:
    """x with one coordinate replaced by `indices`. The other axes broadcast."""
    axis = normalize_axis(axis, x.ndim)
    if indices.ndim != x.ndim:
        raise ShapeError(f"the indices {indices.shape} must have the rank of the input {x.shape}")
    return compute.Gather(0)(flatten(x), _flat_along_axis(x, indices, axis, x))


@primitive
def gather_nd(x: Value, indices: Value, batch_axes: int = 0) -> Value:
    """The slices of x whose leading coordinates are the tuples on the last axis of `indices`."""
    rows, depth = _flat_from_tuples(x, indices, batch_axes)
    return compute.Gather(0)(flatten(x, 0, depth - 1), rows)


@primitive
def scatter(
    x: Value, indices: Value, updates: Value, axis: int = 0, reduction: Reduction = "replace"
) -> Value:
    """x with each update put at its own coordinates, but for `axis`, where `indices` says.

    Updates that meet are combined in row-major order, so the last replacement stays.
    """
    axis = normalize_axis(axis, x.ndim)
    others = zip(with_axis(indices.shape, axis), with_axis(x.shape, axis), strict=False)
    if indices.ndim != x.ndim or any(size > limit for size, limit in others):
        raise ShapeError(f"the indices {indices.shape} must fit in {x.shape}, but for axis {axis}")
    return _scatter(x, _flat_along_axis(x, indices, axis, indices), x.ndim, updates, reduction)


@primitive
def update_slice(x: Value, part: Value, start: Value, axis: int = 0) -> Value:
    """x with `part` in place of its slice from `start` along an axis. The other axes broadcast.

    If that is the next value of x, a variable or what a loop carries, only the slice is written.
    """
    axis = normalize_axis(axis, x.ndim)
    if part.ndim != x.ndim or start.size != 1 or not dtypes.is_integer(start.dtype):
        raise ShapeError(
            f"it needs a part of the rank of {x.shape} and one whole number, "
            f"not {part.shape} and {start.dtype} {start.shape}"
        )
    size, length = x.shape[axis], part.shape[axis]
    part = movement.broadcast(compute.cast(part, x.dtype), with_axis(x.shape, axis, length))
    first = compute.cast(start, dtypes.int64).reshape(())
    first = compute.select(first < 0, first + size, first)
    fits = (first >= 0) & (first <= size - length)
    zero = compute.require(fits, f"the slice does not lie within an axis of size {size}")
    return compute.Replace(axis)(x, part, first + zero)


@primitive
def scatter_nd(x: Value, indices: Value, updates: Value, reduction: Reduction = "replace") -> Value:
    """x with the slices that `gather_nd` would read replaced by, or combined with, `updates`."""
    rows, depth = _flat_from_tuples(x, indices, 0)
    if reduction == "replace" and depth == 1 and same(rows.size, 1) and x.shape[0] >= 1:
        row = movement.broadcast(compute.cast(updates, x.dtype), (*rows.shape, *x.shape[1:]))
        return compute.Replace(0)(x, row.reshape(1, *x.shape[1:]), rows.reshape(()))
    return _scatter(x, rows, depth, updates, reduction)


@primitive
def one_hot(
    indices: Value,
    classes: Size,
    axis: int = -1,
    dtype: DTypeLike = "float32",
    out_of_range: Literal["error", "zeros"] = "error",
) -> Value:
    """A new axis of `classes` zeros, with a one at each index.

    With `out_of_range="zeros"`, an index that is too large or negative gives no one.
    """
    check_choice("out_of_range", out_of_range, ("error", "zeros"))
    if not is_size(classes):
        raise ShapeError(f"classes must be a whole number from 0, got {classes!r}")
    axis, checked = normalize_axis(axis, indices.ndim + 1), compute.check_index(indices, classes)
    chosen = expand_dims(checked if out_of_range == "error" else indices.astype("int64"), axis)
    return (chosen == along(arange(classes), axis, chosen.ndim)).astype(dtype)


@primitive
def embed(indices: Value, weights: Value, bias: Value | None = None) -> Value:
    """The row of `weights` (entries, depth) for each index, plus `bias` (depth,)."""
    if weights.ndim != 2:
        raise ShapeError(f"the weights must be (entries, depth), got {weights.shape}")
    if bias is not None and (bias.size != weights.shape[1] or bias.shape[-1:] != (bias.size,)):
        raise ShapeError(f"the bias must have the shape {weights.shape[1:]}, got {bias.shape}")
    rows = take(weights, indices, 0)
    return rows if bias is None else rows + flatten(bias)


@primitive
def index_select(x: Value, indices: Value | None = None, axis: Axes = 0) -> Value:
    """The slices that a vector of indices picks along an axis. With none it flips the axes."""
    if indices is None:
        return flip(x, axis)
    if indices.ndim == 0 or indices.shape[-1] != indices.size or not isinstance(axis, int):
        raise ShapeError(f"it needs a vector of indices and one axis, got {indices.shape}, {axis}")
    return take(x, flatten(indices), axis)


def along_samples(x: Value, axis: int | None) -> tuple[Value, int]:
    """x and the axis; for no axis, each sample as one row."""
    if axis is not None:
        return x, normalize_axis(axis, x.ndim)
    if x.ndim < 2:
        raise ShapeError(f"without an axis the input must be (batch, ...), got {x.shape}")
    return flatten(x, 1), 1


@primitive
def lookup_table(x: Value, indices: Value, axis: int | None = None) -> Value:
    """The values at the indices that `arg_max_min` gave for the same axis."""
    x, axis = along_samples(x, axis)
    return take_along_axis(x, indices, axis)
