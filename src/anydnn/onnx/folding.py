"""The partial evaluator: works out on the host whatever depends on sizes and constants alone.

It evaluates core ops, not ONNX operators, so converters need know nothing of it. An array that
holds a symbolic size has the dtype `object`.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from itertools import groupby
from typing import Any

import numpy as np

from anydnn.expr import size as sizes
from anydnn.expr.size import Size, SymbolicSize, same
from anydnn.graph import compute, movement
from anydnn.graph.evaluate import evaluate_node
from anydnn.graph.leaves import Constant, SizeValue, Stored, Variable, constant
from anydnn.graph.node import CoreOp, Node, Value, in_order
from anydnn.tensor import dtype as dtypes
from anydnn.tensor.dtype import Array, DType

_LARGEST_RESULT = 64
_LARGEST_STEP = 1 << 16
# Exporters scale sizes in floating point. Where that is exact, it is done here in fixed point.
_ONE = 1 << 10


class _UnknownError(Exception):
    """Only a run can tell."""


def _exactly(a: Size, b: Size) -> Size:
    if same(b, 0) or not same(a // b * b, a):
        raise _UnknownError
    return a // b


def _unchanged(a: Size) -> Size:
    return a


def _toward_zero(a: Size, b: Size) -> Size:
    if b == 0:
        return 0
    return abs(a) // abs(b) * (1 if (a >= 0) == (b >= 0) else -1)


_Functions = dict[str, Callable[..., Any]]
_ON_ANY_NUMBER: _Functions = {
    "add": operator.add,
    "subtract": operator.sub,
    "negative": operator.neg,
    "abs": abs,
    "maximum": sizes.maximum,
    "minimum": sizes.minimum,
    "equal": operator.eq,
    "not_equal": operator.ne,
    "less": operator.lt,
    "less_equal": operator.le,
}
_ON_INTEGERS: _Functions = {
    **_ON_ANY_NUMBER,
    "multiply": operator.mul,
    "divide": _toward_zero,
    "fmod": lambda a, b: 0 if b == 0 else a - _toward_zero(a, b) * b,
    "floor": _unchanged,
    "ceil": _unchanged,
}
_ON_FIXED_POINT: _Functions = {
    **_ON_ANY_NUMBER,
    "multiply": lambda a, b: _exactly(a * b, _ONE),
    "divide": lambda a, b: _exactly(a * _ONE, b),
    "floor": lambda a: a // _ONE * _ONE,
    "ceil": lambda a: sizes.ceil_divide(a, _ONE) * _ONE,
}


def _each(function: Callable[..., Any], *arrays: Array) -> Array:
    return np.asarray(np.frompyfunc(function, len(arrays), 1)(*arrays), object)


def _as_objects(array: Array) -> Array:
    if array.dtype.kind != "f":
        return array.astype(object)
    scaled = array.astype(np.float64) * _ONE
    if not np.all((scaled == np.floor(scaled)) & (np.abs(array) < 1 << 24)):
        raise _UnknownError
    return np.asarray(scaled).astype(np.int64).astype(object)


def _settled(array: Array, dtype: DType) -> Array:
    """An ordinary array, if no symbol is left in this one."""
    if any(isinstance(item, SymbolicSize) for item in array.flat):
        return array.astype(object)
    return np.asarray(array / _ONE if dtypes.is_float(dtype) else array).astype(dtype)


def _cast(array: Array, source: DType, target: DType) -> Array:
    if target == dtypes.bool_:
        return _each(bool, array)
    if target.itemsize < 4:
        raise _UnknownError
    if dtypes.is_float(source) == dtypes.is_float(target):
        return array
    return _each(lambda a: a * _ONE if dtypes.is_float(target) else _toward_zero(a, _ONE), array)


def _with_symbols(node: Node, arrays: Sequence[Array]) -> Array:
    op, first, source = node.op, _as_objects(arrays[0]), node.operands[0].dtype
    functions = _ON_FIXED_POINT if dtypes.is_float(source) else _ON_INTEGERS
    match op:
        case movement.Pad() if dtypes.is_float(source):
            raise _UnknownError
        case movement.View() | movement.Concat():
            return op.evaluate(*map(_as_objects, arrays))
        case compute.Gather() if arrays[1].dtype != object:
            return op.evaluate(*arrays)
        case compute.Select():
            return op.evaluate(arrays[0], *map(_as_objects, arrays[1:]))
        case compute.Cast():
            return _cast(first, source, op.dtype)
        case compute.Map() if op.function in functions:
            return _each(functions[op.function], *map(_as_objects, arrays))
        case compute.Reduce() if arrays[0].size:
            combine: Any = np.frompyfunc(functions[op.combine], 2, 1)
            for axis in op.axes:
                first = combine.reduce(first, axis, keepdims=True)
            return first
    raise _UnknownError


def _is_concrete(op: CoreOp) -> bool:
    found: list[Size] = []
    sizes.map_sizes(op, lambda size: found.append(size) or size)  # type: ignore[func-returns-value]
    return not found


def _is_within(value: Value, limit: int) -> bool:
    return all(isinstance(size, int) for size in value.shape) and value.size <= limit


def _evaluate(node: Node, arrays: Sequence[Array]) -> Array:
    op, result = node.op, node.results[0]
    if isinstance(op, SizeValue):
        return _settled(np.asarray(op.size, object), result.dtype)
    if isinstance(op, Constant):
        return np.asarray(op.array, dtypes.computed_as(result.dtype))
    if not (isinstance(op, CoreOp) and _is_concrete(op) and _is_within(result, _LARGEST_STEP)):
        raise _UnknownError
    if any(array.dtype == object for array in arrays):
        return _settled(_with_symbols(node, arrays), result.dtype)
    return evaluate_node(node, arrays)[0]


def contents(value: Value, weights: Mapping[str, Callable[[], Array]] = {}) -> Array | None:
    """What a value holds, or None if only a run can tell. Only the variables in `weights` count."""

    def needs(node: Node) -> Sequence[Value]:
        is_readable = isinstance(node.op, Variable) and node.op.name in weights
        if node.loops or (isinstance(node.op, Stored) and not is_readable):
            raise _UnknownError
        return node.expansion or node.operands

    if _is_within(value, 0):
        return np.zeros([int(size) for size in value.shape], value.dtype)
    arrays: dict[Value, Array] = {}
    try:
        for node in in_order([value], needs):
            operands = [arrays[operand] for operand in needs(node)]
            if isinstance(node.op, Variable):
                results = [weights[node.op.name]()]
            else:
                results = operands if node.expansion else [_evaluate(node, operands)]
            arrays.update(zip(node.results, results, strict=True))
        array = arrays[value]
        if array.dtype == object and dtypes.is_float(value.dtype):
            return _each(lambda a: _exactly(a, _ONE), array)
    except _UnknownError:
        return None
    return array if array.dtype == object else array.astype(value.dtype)


def from_sizes(items: Sequence[Size]) -> Value:
    """Sizes as an int64 vector."""
    parts: list[Value] = []
    for is_symbolic, run in groupby(items, lambda item: isinstance(item, SymbolicSize)):
        if is_symbolic:
            parts += [movement.reshape(SizeValue(size)(), [1]) for size in run]
        else:
            parts.append(constant(list(run), dtypes.int64))
    if len(parts) > 1:
        return movement.Concat(0)(*parts)
    return parts[0] if parts else constant([], dtypes.int64)


def is_known(value: Value) -> bool:
    """Whether a value is a constant, or sizes as `folded` leaves them."""
    if isinstance(value.op, compute.Cast | movement.Reshape | movement.Concat):
        return _is_sizes(value, depth=4)
    return isinstance(value.op, Constant | SizeValue)


def _is_sizes(value: Value, depth: int) -> bool:
    if isinstance(value.op, compute.Cast | movement.Reshape | movement.Concat):
        return depth > 0 and all(_is_sizes(operand, depth - 1) for operand in value.operands)
    return isinstance(value.op, Constant | SizeValue) and _is_within(value, _LARGEST_RESULT)


def folded(value: Value) -> Value:
    """A small value that the host can work out, in its plainest form; any other as it is."""
    if isinstance(value.op, Constant) or not _is_within(value, _LARGEST_RESULT):
        return value
    array = contents(value)
    if array is None:
        return value
    if array.dtype != object:
        return constant(array)
    return compute.cast(movement.reshape(from_sizes(list(array.flat)), value.shape), value.dtype)
