"""Reading and writing at given indices. A negative one wraps once; one out of range is an error."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, TypeAlias

from numpy.typing import DTypeLike

from anydnn.errors import ShapeError
from anydnn.expr.size import Size, count
from anydnn.graph import compute, movement
from anydnn.graph.node import Value, normalize_axis, with_axis
from anydnn.graph.primitive import primitive
from anydnn.ops.shapes import along, arange, expand_dims, flatten, positions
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
    if reduction not in ("replace", "add", "multiply", "maximum", "minimum"):
        raise ShapeError(
            "reduction must be 'replace', 'add', 'multiply', 'maximum' or 'minimum', "
            f"got {reduction!r}"
        )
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
def scatter_nd(x: Value, indices: Value, updates: Value, reduction: Reduction = "replace") -> Value:
    """x with the slices that `gather_nd` would read replaced by, or combined with, `updates`."""
    return _scatter(x, *_flat_from_tuples(x, indices, 0), updates, reduction)


@primitive
def one_hot(indices: Value, classes: Size, axis: int = -1, dtype: DTypeLike = "float32") -> Value:
    """A new axis of `classes` zeros, with a one at each index."""
    axis = normalize_axis(axis, indices.ndim + 1)
    chosen = expand_dims(compute.check_index(indices, classes), axis)
    return (chosen == along(arange(classes), axis, chosen.ndim)).astype(dtype)
