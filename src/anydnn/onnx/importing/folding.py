"""The partial evaluator: works out on the host whatever depends on sizes and constants alone.

It evaluates core ops, not ONNX operators, so converters need know nothing of it. An array that
holds a symbolic size has the dtype `object`, and its elements are those of `symbolic_numbers`.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np

from anydnn.expr import floats, size as sizes
from anydnn.expr.size import Size, SymbolicSize
from anydnn.graph import compute, movement
from anydnn.graph.control import Carried
from anydnn.graph.evaluate import evaluate_node
from anydnn.graph.leaves import Constant, SizeValue, Stored, Variable, constant
from anydnn.graph.node import CoreOp, Node, Value, in_order
from anydnn.onnx.importing import symbolic_numbers as numbers
from anydnn.onnx.importing.symbolic_numbers import UnknownError
from anydnn.tensor import dtype as dtypes
from anydnn.tensor.dtype import Array, DType

_LARGEST_RESULT = 64
_LARGEST_STEP = 1 << 16


def _each(function: Callable[..., Any], *arrays: Array) -> Array:
    return np.asarray(np.frompyfunc(function, len(arrays), 1)(*arrays), object)


def _as_objects(array: Array) -> Array:
    return _each(numbers.from_float, array) if array.dtype.kind == "f" else array.astype(object)


def _specialised(array: Array, dtype: DType) -> Array:
    """The present values, which alone the program then serves."""
    return _each(numbers.to_float if dtypes.is_float(dtype) else int, array).astype(dtype)


def _settled(array: Array, dtype: DType) -> Array:
    """An ordinary array, if no symbol is left in this one."""
    array = np.asarray(array, object)
    if any(map(numbers.is_symbolic, array.flat)):
        return array
    return _specialised(array, dtypes.computed_as(dtype))


def _with_symbols(node: Node, arrays: Sequence[Array]) -> Array:
    op, source = node.op, node.operands[0].dtype
    match op:
        case movement.Pad() if dtypes.is_float(source):
            raise UnknownError
        case movement.View() | movement.Concat():
            return op.evaluate(*map(_as_objects, arrays))
        case compute.Gather() if arrays[1].dtype != object:
            return op.evaluate(*arrays)
        case compute.Select():
            return op.evaluate(arrays[0], *map(_as_objects, arrays[1:]))
        case compute.Cast():
            return _each(partial(numbers.cast, source, op.dtype), arrays[0])
        case compute.Map():
            return _each(partial(numbers.apply, op.function, source), *map(_as_objects, arrays))
        case compute.Reduce() if arrays[0].size:
            combine: Any = np.frompyfunc(partial(numbers.apply, op.combine, source), 2, 1)
            reduced = arrays[0]
            for axis in op.axes:
                reduced = combine.reduce(reduced, axis, keepdims=True)
            return reduced
    raise UnknownError


def _is_within(value: Value, limit: int) -> bool:
    return all(isinstance(size, int) for size in value.shape) and value.size <= limit


def _evaluate(node: Node, arrays: Sequence[Array]) -> Array:
    op, result = node.op, node.results[0]
    if isinstance(op, SizeValue):
        return _settled(np.asarray(op.size, object), result.dtype)
    if isinstance(op, Constant):
        return np.asarray(op.array, dtypes.computed_as(result.dtype))
    if not isinstance(op, CoreOp) or sizes.has_symbols(op) or not _is_within(result, _LARGEST_STEP):
        raise UnknownError
    if any(array.dtype == object for array in arrays):
        return _settled(_with_symbols(node, arrays), result.dtype)
    return evaluate_node(node, arrays)[0]


def _worked_out(value: Value, weights: Mapping[str, Callable[[], Array]]) -> Array:
    def needs(node: Node) -> Sequence[Value]:
        is_readable = isinstance(node.op, Variable) and node.op.name in weights
        if isinstance(node.op, Stored | Carried) and not is_readable:
            raise UnknownError
        return node.expansion or node.operands

    if _is_within(value, 0):
        return np.zeros([int(size) for size in value.shape], value.dtype)
    arrays: dict[Value, Array] = {}
    for node in in_order([value], needs):
        operands = [arrays[operand] for operand in needs(node)]
        if isinstance(node.op, Variable):
            results = [weights[node.op.name]()]
        else:
            results = operands if node.expansion else [_evaluate(node, operands)]
        arrays.update(zip(node.results, results, strict=True))
    array = arrays[value]
    return array if array.dtype == object else array.astype(value.dtype)


def contents(value: Value, weights: Mapping[str, Callable[[], Array]] = {}) -> Array | None:
    """What a value holds, or None if only a run can tell. Only the variables in `weights` count.

    The elements of an array of objects are sizes, so floats that change must be whole numbers.
    """
    try:
        array = _worked_out(value, weights)
        if array.dtype == object and dtypes.is_float(value.dtype):
            return _each(numbers.whole, array)
    except UnknownError:
        return None
    return array


def present_contents(value: Value, weights: Mapping[str, Callable[[], Array]]) -> Array | None:
    """As `contents`, but as plain numbers, which alone the program then serves."""
    try:
        array = _worked_out(value, weights)
    except UnknownError:
        return None
    return _specialised(array, value.dtype) if array.dtype == object else array


def float_bits(value: Value, weights: Mapping[str, Callable[[], Array]]) -> list[Size] | None:
    """As `contents`, but with each float as the bits of its float64, which may be symbolic."""
    try:
        array = _worked_out(value, weights)
        if array.dtype != object:
            return [floats.bits_of(number) for number in array.flat]
        return list(map(numbers.as_bits, array.flat))
    except UnknownError:
        return None


def uniform(value: Value) -> Size | None:
    """The size that all the elements of an integer value are, if sizes and constants alone say so.
    The value's own shape may vary, as that of a mask of ones does."""
    known: dict[Value, Any] = {}

    def needs(node: Node) -> Sequence[Value]:
        if isinstance(node.op, Carried) or any(dtypes.is_float(x.dtype) for x in node.results):
            raise UnknownError
        return node.expansion or node.operands

    def element(node: Node, *given: Any) -> Any:
        match op := node.op:
            case Constant() if op.array.size == 1:
                return op.array.item()
            case SizeValue():
                return op.size
            case movement.Reshape() | movement.Broadcast() | movement.Permute() | movement.Slice():
                return given[0]
            case compute.Cast():
                return numbers.cast(node.operands[0].dtype, op.dtype, given[0])
            case compute.Map():
                return numbers.apply(op.function, node.operands[0].dtype, *given)
            case compute.Reduce(combine="add"):
                terms = sizes.count(node.operands[0].shape[axis] for axis in op.axes)
                return numbers.apply("multiply", node.results[0].dtype, given[0], terms)
        raise UnknownError

    try:
        for node in in_order([value], needs):
            given = [known[x] for x in needs(node)]
            results = given if node.expansion else [element(node, *given)]
            known.update(zip(node.results, results, strict=True))
    except UnknownError:
        return None
    size: Size = known[value]
    return size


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


def _is_rounded_to_16_bits(value: Value, array: Array) -> bool:
    """Whether it may be. Only the compiler knows if that would spoil it."""
    if value.dtype not in dtypes.HALVES or isinstance(value.op, movement.View | movement.Concat):
        return False
    source = contents(value.operands[0]) if isinstance(value.op, compute.Cast) else None
    return source is None or not np.array_equal(source, array)


def folded(value: Value) -> Value:
    """A small value that the host can work out, in its plainest form; any other as it is."""
    if isinstance(value.op, Constant) or not _is_within(value, _LARGEST_RESULT):
        return value
    array = contents(value)
    if array is None or _is_rounded_to_16_bits(value, array):
        return value
    if array.dtype != object:
        return constant(array)
    return compute.cast(movement.reshape(from_sizes(list(array.flat)), value.shape), value.dtype)
