"""The core ops that have no operands."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from anydnn.errors import InputError
from anydnn.expr.size import Size, SymbolicSize
from anydnn.graph.node import CoreOp, TensorType, Value
from anydnn.records import record
from anydnn.tensor import dtype as dtypes
from anydnn.tensor.dtype import Array, DType
from anydnn.tensor.layout import Layout
from anydnn.tensor.lazy import LazyArray

MOST_LITERAL_ELEMENTS = 4096
"""Anything larger is computed with the weights: once, and only in the layout that a kernel wants.
A program names it, and does not hold it."""


@record
class Stored(CoreOp):
    """A named tensor that exists before the graph runs."""

    name: str
    layout: Layout

    def result_type(self) -> TensorType:
        return self.layout.shape, self.layout.dtype


class Input(Stored):
    """Given by the caller for each run."""


@record
class Variable(Stored):
    """State that outlives a run: a weight, or an optimiser's moment."""


@dataclass(frozen=True, eq=False)
class Constant(CoreOp):
    array: Array
    weak: bool = False
    """It came from a bare number, and so yields to the type of the value that it meets."""
    name: str = ""
    """A large one may have a name in the weight store, which then stands for its contents."""

    @cached_property
    def digest(self) -> bytes:
        contents = hashlib.sha256(f"{self.array.dtype}{self.array.shape}{self.name}".encode())
        if not self.name:
            contents.update(np.ascontiguousarray(self.array).reshape(-1).view(np.uint8).data)
        return contents.digest()

    def __hash__(self) -> int:
        return hash(self.digest)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Constant) and self.digest == other.digest

    def __repr__(self) -> str:
        return f"Constant({self.digest.hex()})"

    def result_type(self) -> TensorType:
        return self.array.shape, self.array.dtype

    def evaluate(self) -> Array:
        return np.asarray(self.array)


@record
class SizeValue(CoreOp):
    """A size as an int64 scalar."""

    size: Size

    def result_type(self) -> TensorType:
        return (), dtypes.int64

    def evaluate(self) -> Array:
        return np.asarray(int(self.size), np.int64)


@record
class Iota(CoreOp):
    """0, 1, ... `size` - 1."""

    size: Size
    dtype: DType = dtypes.int64

    def result_type(self) -> TensorType:
        return (self.size,), self.dtype

    def evaluate(self) -> Array:
        return np.arange(int(self.size)).astype(dtypes.computed_as(self.dtype))


def as_array(data: Any, dtype: DTypeLike | None = None) -> Array:
    """An array of a supported type. Python floats become float32; arrays keep their type."""
    try:
        array = np.asarray(data, dtype and dtypes.as_dtype(dtype))
    except (TypeError, ValueError, OverflowError) as error:
        raise InputError(f"a {type(data).__name__} cannot be made a tensor: {error}") from None
    if dtype is None and array.dtype == np.float64 and not hasattr(data, "dtype"):
        array = array.astype(np.float32)
    if array.dtype.newbyteorder("=") not in dtypes.ALL:
        raise InputError(f"expected numbers, got a {type(data).__name__} of {array.dtype}")
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def constant(data: Any, dtype: DTypeLike | None = None) -> Value:
    """A constant that shares the array's memory, or like it has none until it is used."""
    is_kept = isinstance(data, LazyArray) and dtype is None
    return Constant(data if is_kept else as_array(data, dtype))()


def as_value(data: Any, floats: DType = dtypes.float32) -> Value:
    """Converts an operand. Python numbers and float64 arrays are weak; floats become `floats`."""
    if isinstance(data, Value):
        return data
    if isinstance(data, SymbolicSize):
        return SizeValue(data)()
    array = as_array(data, floats if isinstance(data, float) else None)
    if array.dtype == np.float64:
        return Constant(array.astype(floats), weak=True)()
    return Constant(array.copy(), weak=type(data) in (bool, int, float))()


def is_weak(value: Value) -> bool:
    return isinstance(value.op, SizeValue) or (isinstance(value.op, Constant) and value.op.weak)


def single_number(value: Value) -> Any:
    """The number that a one-element constant holds, or None for any other value."""
    is_single = isinstance(value.op, Constant) and value.op.array.size == 1
    return value.op.array.item() if is_single else None  # type: ignore[attr-defined]
