"""Reading and writing at given indices."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from anydnn import ops
from anydnn.errors import UnsupportedError
from anydnn.expr.size import same
from anydnn.graph import compute, movement
from anydnn.graph.node import Value, normalize_axis, with_axis
from anydnn.ops.indexing import Reduction
from anydnn.tensor import dtype as dtypes
from anydnn.torch.converters.registry import converts, number
from anydnn.torch.converters.shapes import undo_order

_REDUCTIONS: dict[str, Reduction] = {
    "sum": "add",
    "prod": "multiply",
    "amax": "maximum",
    "amin": "minimum",
}

converts("embedding")(lambda table, indices, *_: ops.embedding(_not_negative(indices), table))


def _not_negative(indices: Value) -> Value:
    """Only plain indexing counts from the end. Elsewhere a negative index is an error."""
    return indices + compute.require(indices >= 0, "an index is negative")


@converts("index_select")
def _index_select(x: Value, dim: int, indices: Value) -> Value:
    return ops.take(x, _not_negative(ops.flatten(indices)), dim)


@converts("gather")
def _gather(x: Value, dim: int, indices: Value, *, sparse_grad: bool) -> Value:
    axis = normalize_axis(dim, x.ndim)
    for other in with_axis(range(x.ndim), axis):
        x = movement.narrow(x, other, 0, indices.shape[other])
    return ops.take_along_axis(x, _not_negative(indices), axis)


def _scatter(reduction: Reduction, x: Value, dim: int, indices: Value, source: Any) -> Value:
    updates = number(source, x.dtype)
    for axis in range(updates.ndim):
        updates = movement.narrow(updates, axis, 0, indices.shape[axis])
    return ops.scatter(x, _not_negative(indices), updates, dim, reduction)


converts("scatter.src", "scatter.value")(partial(_scatter, "replace"))
converts("scatter_add")(partial(_scatter, "add"))


@converts("scatter_reduce.two")
def _scatter_reduce(
    x: Value, dim: int, indices: Value, source: Value, reduce: str, *, include_self: bool
) -> Value:
    reduction = _REDUCTIONS.get(reduce, "add")
    assert reduction != "replace"
    if not include_self:
        x = _scatter("replace", x, dim, indices, compute.identity_of(reduction, x.dtype))
    result = _scatter(reduction, x, dim, indices, source)
    if reduce != "mean":
        return result
    terms = _scatter("add", ops.full(x.shape, int(include_self), x.dtype), dim, indices, 1)
    terms = ops.maximum(terms, 1)
    return result / terms if dtypes.is_float(x.dtype) else result // terms


def _is_mask(index: Value | None) -> bool:
    return index is not None and index.dtype.itemsize == 1


@converts("index.Tensor", "_unsafe_index.Tensor")
def _index(x: Value, indices: Sequence[Value | None]) -> Value:
    if any(map(_is_mask, indices)):
        raise UnsupportedError("a mask decides the size of its result")
    return x[tuple(slice(None) if index is None else index for index in indices)]


@converts("index_put", "_unsafe_index_put")
def _index_put(x: Value, indices: Sequence[Value | None], values: Value, accumulate: bool) -> Value:
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    axes, first = list(given), min(given)
    if len(given) == 1 and _is_mask(mask := given[first]) and same(values.size, 1):
        mask = mask.reshape(*mask.shape, *[1] * (x.ndim - first - mask.ndim))
        return ops.where(mask, values.reshape(()) + x if accumulate else values.reshape(()), x)
    values = ops.broadcast(values, _index(x, indices).shape)
    shape = movement.broadcast_shapes(*(index.shape for index in given.values()))
    if axes[-1] - first == len(axes) - 1:  # Neighbouring indices leave their axes in place.
        moved = range(first, first + len(shape))
        values = values.transpose([*moved, *(a for a in range(values.ndim) if a not in moved)])
    order = [*axes, *(axis for axis in range(x.ndim) if axis not in given)]
    tuples = ops.stack([ops.broadcast(index, shape) for index in given.values()], -1)
    result = ops.scatter_nd(x.transpose(order), tuples, values, "add" if accumulate else "replace")
    return undo_order(order, result)
