"""Reductions and running totals."""

from __future__ import annotations

from collections.abc import Callable

from anydnn import ops
from anydnn.expr.size import count
from anydnn.graph import movement
from anydnn.graph.compute import elementwise, widen
from anydnn.graph.leaves import as_value
from anydnn.graph.node import Value, normalize_axis
from anydnn.onnx.importing.parameters import Ints
from anydnn.onnx.registry import converts
from anydnn.ops.shapes import normalize_axes
from anydnn.tensor import dtype as dtypes


def _precise(x: Value) -> Value:
    """Sums of 16-bit floats could overflow, while those of integers are exact as they are."""
    return widen(x) if dtypes.is_float(x.dtype) else x


def _mean(x: Value, axes: Ints | None, keepdims: bool) -> Value:
    if dtypes.is_float(x.dtype):
        return ops.mean(x, axes, keepdims)
    terms = count(x.shape[axis] for axis in normalize_axes(axes, x.ndim))
    return elementwise("divide", ops.sum(x.astype(dtypes.int64), axes, keepdims), as_value(terms))


_REDUCTIONS: dict[str, Callable[..., Value]] = {
    "ReduceL1": lambda x, *over: ops.sum(abs(x), *over),
    "ReduceL2": lambda x, *over: ops.sqrt(ops.sum(ops.square(_precise(x)), *over)),
    "ReduceLogSum": lambda x, *over: ops.log(ops.sum(_precise(x), *over)),
    "ReduceLogSumExp": ops.logsumexp,
    "ReduceMax": ops.max,
    "ReduceMean": _mean,
    "ReduceMin": ops.min,
    "ReduceProd": ops.prod,
    "ReduceSum": ops.sum,
    "ReduceSumSquare": lambda x, *over: ops.sum(ops.square(x), *over),
}


def _reduction(op: Callable[..., Value]) -> Callable[..., Value]:
    def convert(
        x: Value, axes: Ints | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> Value:
        return op(x, axes or ([] if noop_with_empty_axes else None), bool(keepdims)).astype(x.dtype)

    return convert


for _name, _op in _REDUCTIONS.items():
    converts(_name)(_reduction(_op))


@converts("ArgMax")
def arg_max(x: Value, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Value:
    return ops.argmax(x, axis, bool(keepdims), bool(select_last_index))


@converts("ArgMin")
def arg_min(x: Value, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Value:
    return ops.argmin(x, axis, bool(keepdims), bool(select_last_index))


def _running(op: Callable[[Value, int], Value], identity: int) -> Callable[..., Value]:
    def convert(x: Value, axis: int, *, exclusive: int = 0, reverse: int = 0) -> Value:
        axis = normalize_axis(axis, x.ndim)
        x = ops.flip(x, axis) if reverse else x
        if exclusive:
            x = movement.narrow(movement.pad_axis(x, axis, 1, 0, identity), axis, 0, x.shape[axis])
        return ops.flip(op(x, axis), axis) if reverse else op(x, axis)

    return convert


converts("CumSum")(_running(ops.cumsum, 0))
converts("CumProd")(_running(ops.cumprod, 1))
