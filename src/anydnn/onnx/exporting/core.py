"""Each core op in ONNX."""

from __future__ import annotations

from typing import Any

import numpy as np

from anydnn import ops
from anydnn.errors import UnsupportedError
from anydnn.expr.size import Shape, Size, same
from anydnn.graph import compute, movement
from anydnn.graph.leaves import Iota, constant
from anydnn.graph.node import Node, Value, with_axis
from anydnn.onnx.exporting import scalars
from anydnn.onnx.exporting.operators import (
    operator,
    operators,
    retyped,
    scalar,
    sides,
    vector,
    working_type,
)
from anydnn.tensor import dtype as dtypes

_REDUCTIONS = {"add": "Sum", "multiply": "Prod", "maximum": "Max", "minimum": "Min"}
_SCATTERS = {"add": "add", "multiply": "mul", "maximum": "max", "minimum": "min", "replace": None}


def _computable(x: Value) -> Value:
    """In a type that sums, sorts and scatters take, with 16-bit floats as float32."""
    return retyped(x, dtypes.computed_as(working_type(x)))


def _moved(type: str, shape: Shape, x: Value, *others: Value, **attributes: Any) -> Value:
    x = retyped(x, working_type(x)) if dtypes.is_float(x.dtype) else x
    return operator(type, [x, *others], shape, **attributes)


def gathered(x: Value, indices: Value, axis: int) -> Value:
    """ONNX's Gather, in which a negative index wraps and one out of range is an error."""
    indices = indices if indices.dtype == dtypes.int32 else retyped(indices, dtypes.int64)
    return _moved("Gather", with_axis(x.shape, axis, *indices.shape), x, indices, axis=axis)


def _looked_up(axis: int, x: Value, indices: Value) -> Value:
    if isinstance(indices.op, compute.CheckIndex) and same(indices.op.size, x.shape[axis]):
        return gathered(x, indices.operands[0], axis)
    return gathered(x, ops.clip(retyped(indices, dtypes.int64), 0, x.shape[axis] - 1), axis)


def _sliced(op: movement.Slice, y: Value, x: Value) -> Value:
    # A negative end would count from the far side, so a backward slice counts from there itself.
    end = op.start + op.size * op.step - (x.shape[op.axis] if op.step < 0 else 0)
    return _moved("Slice", y.shape, x, *(vector([n]) for n in (op.start, end, op.axis, op.step)))


def _padded(op: movement.Pad, y: Value, x: Value) -> Value:
    x = retyped(x, working_type(x))
    fill = constant(np.asarray(op.fill, dtypes.computed_as(y.dtype)).astype(x.dtype))
    return operator("Pad", [x, vector(sides(op.padding)), fill], y.shape)


def _windowed(op: movement.Window, y: Value, x: Value) -> Value:
    starts = Iota(y.shape[op.axis])()[:, None] * op.stride
    windows = gathered(x, starts + Iota(op.taps)() * op.dilation, op.axis)
    return movement.move_axis(windows, op.axis + 1, x.ndim)


def _unwindowed(op: movement.Unwindow, x: Value) -> Value:
    """Each place and tap reads its window's tap, or else a zero that is put after them all."""
    windows, taps = x.shape[op.axis], x.shape[-1]
    distance = Iota(op.size)()[:, None] - Iota(taps)() * op.dilation
    window = compute.elementwise("divide", distance, scalar(op.stride))
    is_reached = (window * op.stride == distance) & (distance >= 0) & (window < windows)
    places = ops.where(is_reached, window * taps + Iota(taps)(), windows * taps)
    rows = ops.flatten(movement.move_axis(x, op.axis, x.ndim - 2), -2)
    spread = gathered(movement.pad_axis(rows, x.ndim - 2, 0, 1), places, x.ndim - 2)
    return movement.move_axis(spread, x.ndim - 2, op.axis)


def _reduced(op: compute.Reduce, y: Value, x: Value) -> Value:
    x = _computable(x)
    result = operator(f"Reduce{_REDUCTIONS[op.combine]}", [x, vector(op.axes)], y.shape)
    if op.combine in ("add", "multiply") or not dtypes.is_float(x.dtype):
        return result
    # ONNX lets a maximum skip a NaN.
    return result + compute.reduce("add", ops.where(ops.isnan(x), x, 0), op.axes)


def _scattered(op: compute.Scatter, matrix: Value, keys: Value, updates: Value) -> Value:
    """Updates that must not count go to a spare row."""
    rows, keys = matrix.shape[0], retyped(keys, dtypes.int64)
    counts = (keys >= 0) & (keys < rows)
    if op.combine == "replace":
        counts = counts & (keys != movement.pad_axis(keys, 0, 0, 1, -1)[1:])
    places = ops.broadcast(ops.where(counts, keys, rows)[:, None], updates.shape)
    roomy = _computable(movement.pad_axis(matrix, 0, 0, 1))
    reduction = _SCATTERS[op.combine]
    if matrix.dtype == dtypes.bool_ and reduction:
        reduction = "max" if reduction in ("add", "max") else "min"
    inputs = [roomy, places, retyped(updates, roomy.dtype)]
    result = operator("ScatterElements", inputs, roomy.shape, reduction=reduction)
    return movement.narrow(result, 0, 0, rows)


def _scanned(op: compute.Scan, x: Value) -> Value:
    x = _computable(x)
    if op.combine == "add":
        return operator("CumSum", [x, scalar(1)], x.shape)

    def step(column: Value, total: Value) -> tuple[list[Value], list[Value]]:
        total = compute.elementwise(op.combine, total, gathered(x, column, 1))
        return [total], [total]

    start = ops.full(x.shape[:1], compute.identity_of(op.combine, x.dtype), x.dtype)
    return ops.loop(x.shape[1], step, [start])[1][0].T


def best_positions(x: Value, k: Size, axis: int, largest: bool) -> Value:
    """TopK puts equal elements in the order of their positions, as a stable sort does."""
    x, shape = _computable(x), with_axis(x.shape, axis, k)
    if same(k, 0):
        return ops.zeros(shape, dtypes.int64)

    def best(keys: Value) -> tuple[Value, ...]:
        results = [(shape, x.dtype), (shape, dtypes.int64)]
        return operators("TopK", [keys, vector([k])], results, axis=axis, largest=largest)

    if not dtypes.is_float(x.dtype):
        return best(x)[1]
    # It does not say where a NaN goes. So NaNs count as infinite, and a second one parts the two.
    is_nan = ops.isnan(x)
    ranks, beyond = best(ops.where(is_nan, 2, (x == np.inf).astype(x.dtype)))
    return ops.where(ranks > 0, beyond, best(ops.where(is_nan, np.inf, x))[1])


def _product(y: Value, a: Value, b: Value) -> Value:
    dtype = working_type(y, a, b)
    return operator("MatMul", [retyped(a, dtype), retyped(b, dtype)], y.shape)


def translate_core(node: Node) -> Value:
    y, operands = node.results[0], node.operands
    match op := node.op:
        case compute.Map():
            return scalars.mapped(op.function, y, *operands)
        case compute.Select():
            return scalars.selected(y, *operands)
        case compute.Cast():
            return scalars.cast(operands[0], op.dtype)
        case compute.Bitcast():
            return scalars.reinterpreted(operands[0], op.dtype)
        case compute.CheckIndex():
            return gathered(Iota(op.size)(), operands[0], 0)
        case compute.Reduce():
            return _reduced(op, y, *operands)
        case compute.Matmul():
            return _product(y, *operands)
        case compute.Gather():
            return _looked_up(op.axis, *operands)
        case compute.Scatter():
            return _scattered(op, *operands)
        case compute.Replace():
            return op.selected(*operands)
        case compute.Scan():
            return _scanned(op, *operands)
        case compute.Sort():
            return best_positions(operands[0], y.shape[1], 1, op.descending)
        case Iota():
            return operator("Range", [scalar(0), scalar(op.size), scalar(1)], y.shape)
        case movement.Reshape():
            return _moved("Reshape", y.shape, *operands, vector(y.shape), allowzero=1)
        case movement.Permute():
            return _moved("Transpose", y.shape, *operands, perm=op.axes)
        case movement.Broadcast():
            return _moved("Expand", y.shape, *operands, vector(y.shape))
        case movement.Slice():
            return _sliced(op, y, *operands)
        case movement.Pad():
            return _padded(op, y, *operands)
        case movement.Window():
            return _windowed(op, y, *operands)
        case movement.Unwindow():
            return _unwindowed(op, *operands)
        case movement.Concat():
            dtype = working_type(*operands) if dtypes.is_float(y.dtype) else y.dtype
            return operator("Concat", [retyped(x, dtype) for x in operands], y.shape, axis=op.axis)
        case movement.Arrange() | movement.Packed():
            return operands[0]
    raise UnsupportedError("ONNX cannot express it")
