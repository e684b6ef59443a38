"""The core ops that compute."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce as fold
from typing import Any, Literal

import numpy as np

from anydnn.errors import InputError, ShapeError
from anydnn.expr.functions import FUNCTIONS
from anydnn.expr.size import Size, count, same
from anydnn.graph.leaves import Iota, as_value, is_weak
from anydnn.graph.movement import broadcast_shapes
from anydnn.graph.node import CoreOp, TensorType, Value, with_axis
from anydnn.records import record
from anydnn.tensor import dtype as dtypes
from anydnn.tensor.dtype import Array, DType

Combine = Literal["add", "multiply", "maximum", "minimum"]


def identity_of(combine: Combine, dtype: DType) -> float:
    if combine in ("add", "multiply"):
        return int(combine == "multiply")
    return dtypes.lowest(dtype) if combine == "maximum" else dtypes.highest(dtype)


class Elementwise(CoreOp):
    """Each result element depends on the same element of each operand, after broadcasting."""


@record
class Map(Elementwise):
    """One of the scalar functions. The operands are all computed in one type."""

    function: str
    dtype: DType

    def result_type(self, *operands: Value) -> TensorType:
        if FUNCTIONS[self.function].form(dtypes.computed_as(operands[0].dtype).kind) is None:
            raise ShapeError(f"{self.function} is not defined for {operands[0].dtype}")
        return broadcast_shapes(*(operand.shape for operand in operands)), self.dtype

    def evaluate(self, *arrays: Array) -> Array:
        return np.asarray(FUNCTIONS[self.function].numpy(*arrays))


@record
class Select(Elementwise):
    dtype: DType

    def result_type(self, condition: Value, chosen: Value, other: Value) -> TensorType:
        return broadcast_shapes(condition.shape, chosen.shape, other.shape), self.dtype

    def evaluate(self, condition: Array, chosen: Array, other: Array) -> Array:
        return np.where(condition, chosen, other)


@record
class Cast(Elementwise):
    """Always rounds. Floats become integers toward zero, saturating; a NaN becomes 0."""

    dtype: DType

    def result_type(self, x: Value) -> TensorType:
        return x.shape, self.dtype

    def evaluate(self, x: Array) -> Array:
        if x.dtype.kind == "f" and dtypes.is_integer(self.dtype):
            limits = np.iinfo(self.dtype)
            too_high = x >= limits.max
            inside = np.where(too_high | np.isnan(x), 0, np.maximum(x, limits.min))
            return np.where(too_high, self.dtype.type(limits.max), inside.astype(self.dtype))
        return x.astype(self.dtype)


@record
class Bitcast(Elementwise):
    source: DType
    dtype: DType

    def result_type(self, x: Value) -> TensorType:
        if x.dtype.itemsize != self.dtype.itemsize or dtypes.bool_ in (x.dtype, self.dtype):
            raise ShapeError(f"the bits of {x.dtype} cannot be read as {self.dtype}")
        return x.shape, self.dtype

    def evaluate(self, x: Array) -> Array:
        return x.astype(self.source).view(self.dtype)


@record
class Words(CoreOp):
    """The four bytes on the last axis as one uint32. The first is lowest."""

    def result_type(self, x: Value) -> TensorType:
        return x.shape[:-1], np.dtype(np.uint32)

    def evaluate(self, x: Array) -> Array:
        return np.ascontiguousarray(x).view("<u4")[..., 0]


@record
class CheckIndex(Elementwise):
    """Wraps a negative index once. One that is still outside `size` is a fault."""

    size: Size
    message: str = ""

    def result_type(self, indices: Value) -> TensorType:
        return indices.shape, indices.dtype

    def evaluate(self, indices: Array) -> Array:
        size = int(self.size)
        outside = indices[(indices < -size) | (indices >= size)]
        if outside.size:
            raise InputError(
                self.message or f"the index {outside[0]} is out of range for an axis of size {size}"
            )
        return np.where(indices < 0, indices + size, indices)


@record
class Reduce(CoreOp):
    """The reduced axes stay, with size 1."""

    combine: Combine
    axes: tuple[int, ...]

    def result_type(self, x: Value) -> TensorType:
        return tuple(1 if axis in self.axes else size for axis, size in enumerate(x.shape)), x.dtype

    def evaluate(self, x: Array) -> Array:
        ufunc: Any = FUNCTIONS[self.combine].numpy
        wide = np.float64 if x.dtype.kind == "f" else x.dtype
        start = identity_of(self.combine, x.dtype)
        return np.asarray(ufunc.reduce(x, self.axes, wide, keepdims=True, initial=start), x.dtype)


@record
class Matmul(CoreOp):
    """(batch, m, k) times (batch, k, n)."""

    dtype: DType

    def result_type(self, a: Value, b: Value) -> TensorType:
        if a.shape[0] != b.shape[0] or a.shape[2] != b.shape[1]:
            raise ShapeError(f"{a.shape} times {b.shape}: the batch or the inner sizes differ")
        return (a.shape[0], a.shape[1], b.shape[2]), self.dtype

    def evaluate(self, a: Array, b: Array) -> Array:
        wide = dtypes.computed_as(self.dtype)
        return np.asarray(a.astype(wide, copy=False) @ b.astype(wide, copy=False))


@record
class Gather(CoreOp):
    """NumPy's `take`, with the indices clamped to the axis."""

    axis: int

    def result_type(self, x: Value, indices: Value) -> TensorType:
        if same(x.shape[self.axis], 0) and indices.size != 0:
            raise ShapeError(
                f"axis {self.axis} of {x.shape} is empty, so no index can point into it"
            )
        return with_axis(x.shape, self.axis, *indices.shape), x.dtype

    def evaluate(self, x: Array, indices: Array) -> Array:
        return np.asarray(np.take(x, indices, self.axis, mode="clip"))


@record
class Scatter(CoreOp):
    """Combines `updates[i]` into row `keys[i]` of a matrix, in order of i.

    The keys are sorted, so that each element of the result finds its updates by bisection and no
    two threads write one place. Keys outside the matrix are left out.
    """

    combine: Combine | Literal["replace"]

    def result_type(self, matrix: Value, keys: Value, updates: Value) -> TensorType:
        if updates.shape != (keys.shape[0], matrix.shape[1]):
            raise ShapeError(
                f"updates {updates.shape} do not fit {keys.shape} rows of {matrix.shape}"
            )
        return matrix.shape, matrix.dtype

    def evaluate(self, matrix: Array, keys: Array, updates: Array) -> Array:
        result, inside = matrix.copy(), (keys >= 0) & (keys < len(matrix))
        if self.combine == "replace":
            result[keys[inside]] = updates[inside]
        else:
            ufunc: Any = FUNCTIONS[self.combine].numpy
            ufunc.at(result, keys[inside], updates[inside])
        return result


@record
class Replace(CoreOp):
    """x with `part` in place of its slice from `start`, an int64 that is clamped to fit."""

    axis: int

    def result_type(self, x: Value, part: Value, start: Value) -> TensorType:
        length = part.shape[self.axis]
        if part.shape != with_axis(x.shape, self.axis, length) or length > x.shape[self.axis]:
            raise ShapeError(f"{part.shape} is no slice of {x.shape} along axis {self.axis}")
        return x.shape, x.dtype

    def evaluate(self, x: Array, part: Array, start: Array) -> Array:
        result, length = x.copy(), part.shape[self.axis]
        first = min(max(int(start), 0), x.shape[self.axis] - length)
        result[(*[slice(None)] * self.axis, slice(first, first + length))] = part
        return result

    def clamped(self, x: Value, part: Value, start: Value) -> Value:
        last = as_value(x.shape[self.axis] - part.shape[self.axis])
        return elementwise("minimum", elementwise("maximum", start, 0), last)

    def selected(self, x: Value, part: Value, start: Value) -> Value:
        """The same, element by element."""
        size, length = x.shape[self.axis], part.shape[self.axis]
        if length == 0:
            return x
        places = Iota(size)().reshape(size, *[1] * (x.ndim - 1 - self.axis))
        source = places - self.clamped(x, part, start)
        if same(length, 1):
            return select(source == 0, part, x)
        is_new = (source >= 0) & (source < as_value(length))
        return select(is_new, Gather(self.axis)(part, source.reshape(size)), x)


@record
class Scan(CoreOp):
    """The running combination along each row of a matrix, the element itself included."""

    combine: Combine

    def result_type(self, x: Value) -> TensorType:
        return x.shape, x.dtype

    def evaluate(self, x: Array) -> Array:
        ufunc: Any = FUNCTIONS[self.combine].numpy
        return np.asarray(ufunc.accumulate(x, 1, np.float64 if x.dtype.kind == "f" else x.dtype))


@record
class Sort(CoreOp):
    """The positions that sort each row of a matrix. It is stable, and a NaN counts as greatest."""

    descending: bool = False

    def result_type(self, x: Value) -> TensorType:
        return x.shape, dtypes.int64

    def evaluate(self, x: Array) -> Array:
        if self.descending:
            return np.asarray(x.shape[1] - 1 - np.argsort(x[:, ::-1], 1, "stable")[:, ::-1])
        return np.argsort(x, 1, "stable")


def common_dtype(*operands: Value) -> DType:
    """The type that operands promote to. A weak one counts only if it is of a higher kind."""
    firm = [operand.dtype for operand in operands if not is_weak(operand)]
    dtype = fold(dtypes.promote, firm or [operand.dtype for operand in operands])
    for weak in (operand.dtype for operand in operands if is_weak(operand)):
        if dtype == dtypes.bool_ or (dtypes.is_float(weak) and not dtypes.is_float(dtype)):
            dtype = weak
    return dtype


def cast(x: Value, dtype: DType) -> Value:
    return x if x.dtype == dtype else Cast(dtype)(x)


def widen(x: Value) -> Value:
    """`x` in the type that its arithmetic has: integers and 16-bit floats as float32."""
    return cast(x, dtypes.float64 if x.dtype == dtypes.float64 else dtypes.float32)


def typed_like(y: Value, x: Value) -> Value:
    """A result computed from `widen(x)`, back in x's type if that is a float."""
    return cast(y, x.dtype) if dtypes.is_float(x.dtype) else y


def for_arithmetic(x: Value, dtype: DType) -> Value:
    """`x` as an operand of arithmetic in `dtype`, with no needless rounding to 16 bits."""
    wide = dtypes.computed_as(dtype)
    return x if dtypes.computed_as(x.dtype) == wide else Cast(wide)(x)


def elementwise(function: str, *operands: Value | float) -> Value:
    """Applies a scalar function, with promotion. Integers become float32 where it needs floats."""
    is_double = any(isinstance(x, Value) and x.dtype == dtypes.float64 for x in operands)
    values = [as_value(x, dtypes.float64 if is_double else dtypes.float32) for x in operands]
    dtype, definition = common_dtype(*values), FUNCTIONS[function]
    if list(definition.forms) == ["f"] and not dtypes.is_float(dtype):
        dtype = dtypes.float32
    if definition.is_predicate:
        # A number must round as the 16-bit value that it is compared with did.
        return Map(function, dtypes.bool_)(*(cast(value, dtype) for value in values))
    return Map(function, dtype)(*(for_arithmetic(value, dtype) for value in values))


def select(condition: Value, chosen: Value, other: Value) -> Value:
    dtype = common_dtype(chosen, other)
    branches = (for_arithmetic(branch, dtype) for branch in (chosen, other))
    return Select(dtype)(cast(condition, dtypes.bool_), *branches)


def reduce(combine: Combine, x: Value, axes: Sequence[int]) -> Value:
    axes = sorted(axis for axis in axes if not same(x.shape[axis], 1))
    return Reduce(combine, tuple(axes))(x) if axes else x


def mean(x: Value, axes: Sequence[int]) -> Value:
    return reduce("add", x, axes) / count(x.shape[axis] for axis in axes)


def check_index(indices: Value, size: Size) -> Value:
    if not dtypes.is_integer(indices.dtype):
        raise ShapeError(f"indices must be integers, not {indices.dtype}")
    return CheckIndex(size)(
        indices if indices.dtype == dtypes.int32 else cast(indices, dtypes.int64)
    )


def require(condition: Value, message: str) -> Value:
    """Zeros. Where the condition is false they cause a fault, if any result depends on them."""
    return CheckIndex(1, message)(cast(~condition, dtypes.int32))


def scatter(
    combine: Combine | Literal["replace"], matrix: Value, rows: Value, updates: Value
) -> Value:
    """Combines `updates[i]` into row `rows[i]`, in order of i."""
    order = Sort()(rows.reshape(1, rows.shape[0])).reshape(rows.shape)
    return Scatter(combine)(matrix, Gather(0)(rows, order), Gather(0)(updates, order))
