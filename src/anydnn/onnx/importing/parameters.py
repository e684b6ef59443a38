"""Inputs that an operator needs on the host, such as a shape or an axis."""

from __future__ import annotations

from typing import TypeAlias

from anydnn.expr.size import Size, SymbolicSize
from anydnn.graph.compute import cast
from anydnn.graph.node import Value
from anydnn.graph.trace import Trace
from anydnn.onnx.importing import folding
from anydnn.onnx.reading import limits
from anydnn.tensor.dtype import Array, int64, is_float

Sizes: TypeAlias = "list[Size]"
Ints: TypeAlias = "list[int]"
Floats: TypeAlias = "list[float]"


def as_sizes(value: Value) -> Sizes:
    """The elements as sizes. They stay symbolic, also where they come from data."""
    limits.check(value.size, limits.LIST_LENGTH, "the length of a parameter")
    integers = cast(value, int64) if is_float(value.dtype) else value
    array = folding.contents(integers, Trace.current().weight_readers)
    if array is None:
        return Trace.current().read_sizes(value)
    return [item if isinstance(item, SymbolicSize) else int(item) for item in array.flat]


def on_host(value: Value) -> Array:
    """The contents. The program then serves these contents alone."""
    limits.check(value.size, limits.LIST_LENGTH, "the length of a parameter")
    array = folding.present_contents(value, Trace.current().weight_readers)
    return Trace.current().read_array(value) if array is None else array
