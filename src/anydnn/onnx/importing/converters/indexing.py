"""Operators that pick, place, sort or filter elements."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from anydnn import ops
from anydnn.expr.size import Size, same
from anydnn.graph import compute, movement
from anydnn.graph.leaves import Iota
from anydnn.graph.node import Value, normalize_axis
from anydnn.onnx.importing import folding
from anydnn.onnx.registry import choose, converts
from anydnn.ops.recurrent import reverse_each
from anydnn.ops.shapes import along, positions
from anydnn.tensor import dtype as dtypes

_REDUCTIONS = {
    "none": "replace",
    "add": "add",
    "mean": "add",
    "mul": "multiply",
    "max": "maximum",
    "min": "minimum",
}


@converts("Gather", moves=True)
def gather(x: Value, indices: Value, *, axis: int = 0) -> Value:
    axis = normalize_axis(axis, x.ndim)
    index = folding.contents(indices) if indices.ndim == 0 and folding.is_known(indices) else None
    if index is not None and -x.shape[axis] <= index.item() < x.shape[axis]:
        return x[(*[slice(None)] * axis, index.item())]  # a view, with nothing left to check
    if isinstance(indices.op, Iota) and indices.size <= x.shape[axis]:
        return movement.narrow(x, axis, 0, indices.size)
    return ops.take(x, indices, axis)


@converts("GatherElements", moves=True)
def gather_elements(x: Value, indices: Value, *, axis: int = 0) -> Value:
    axis = normalize_axis(axis, x.ndim)
    for other, (size, wanted) in enumerate(zip(x.shape, indices.shape, strict=True)):
        if other != axis and not same(size, wanted) and wanted <= size:
            x = movement.narrow(x, other, 0, wanted)
    return ops.take_along_axis(x, indices, axis)


@converts("GatherND", moves=True)
def gather_nd(x: Value, indices: Value, *, batch_dims: int = 0) -> Value:
    return ops.gather_nd(x, indices, batch_dims)


def _scattered(scatter: Callable[..., Value], x: Value, updates: Value, reduction: str) -> Value:
    combine = choose("reduction", reduction, _REDUCTIONS)
    if reduction != "mean":
        return scatter(x, updates=updates, reduction=combine)
    wide = compute.widen(x) if dtypes.is_float(x.dtype) else x.astype(dtypes.int64)
    total = scatter(wide, updates=updates, reduction=combine)
    terms = scatter(ops.ones(x.shape, wide.dtype), updates=1, reduction=combine)
    return (total / terms if dtypes.is_float(x.dtype) else total // terms).astype(x.dtype)


@converts("Scatter", "ScatterElements")
def scatter_elements(
    x: Value, indices: Value, updates: Value, *, axis: int = 0, reduction: str = "none"
) -> Value:
    return _scattered(partial(ops.scatter, indices=indices, axis=axis), x, updates, reduction)


@converts("ScatterND")
def scatter_nd(x: Value, indices: Value, updates: Value, *, reduction: str = "none") -> Value:
    return _scattered(partial(ops.scatter_nd, indices=indices), x, updates, reduction)


@converts("TensorScatter", moves=True)
def tensor_scatter(
    cache: Value,
    update: Value,
    starts: Value | None = None,
    *,
    mode: str = "linear",
    axis: int = -2,
) -> Value:
    axis = normalize_axis(axis, cache.ndim)
    is_circular = choose("mode", mode, {"linear": False, "circular": True})
    source = positions(cache, axis) - (0 if starts is None else along(starts, 0, cache.ndim))
    source = source % cache.shape[axis] if is_circular else source
    is_written = (source >= 0) & (source < update.shape[axis])
    return ops.where(is_written, ops.take_along_axis(update, source * is_written, axis), cache)


@converts("ReverseSequence", moves=True)
def reverse_sequence(x: Value, lengths: Value, *, batch_axis: int = 1, time_axis: int = 0) -> Value:
    return reverse_each(x, lengths, time_axis, batch_axis)


@converts("OneHot", moves=True)
def one_hot(indices: Value, depth: Size, values: Value, *, axis: int = -1, opset: int) -> Value:
    chosen = indices.astype(dtypes.int64)
    if opset >= 11:
        chosen = ops.where(chosen < 0, chosen + depth, chosen)
    is_hot = ops.one_hot(chosen, depth, axis, dtypes.bool_, out_of_range="zeros")
    return ops.where(is_hot, values[1], values[0])


@converts("TopK")
def top_k(
    x: Value, k: Size, *, axis: int = -1, largest: int = 1, sorted: int = 1
) -> tuple[Value, ...]:
    return ops.top_k(x, k, axis, bool(largest))  # unsorted allows any order, so also this one


@converts("NonZero")
def non_zero(x: Value) -> Value:
    return ops.nonzero(x)


@converts("Compress", moves=True)
def compress(x: Value, condition: Value, *, axis: int | None = None) -> Value:
    return ops.compress(condition, x, axis)


@converts("Unique")
def unique(x: Value, *, axis: int | None = None, sorted: int = 1) -> tuple[Value, ...]:
    return ops.unique(x, axis, bool(sorted))
