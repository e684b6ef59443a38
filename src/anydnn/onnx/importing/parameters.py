"""Inputs that an operator needs on the host, such as a shape or an axis."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

from anydnn.expr import floats
from anydnn.expr.size import Size, SymbolicSize
from anydnn.graph.compute import Bitcast, cast, elementwise
from anydnn.graph.leaves import constant
from anydnn.graph.movement import Concat
from anydnn.graph.node import Value
from anydnn.graph.trace import Trace
from anydnn.onnx.importing import folding
from anydnn.onnx.importing.symbolic_numbers import calculated
from anydnn.onnx.reading import limits
from anydnn.tensor.dtype import Array, float32, int32, int64, is_float

Sizes: TypeAlias = "list[Size]"
Ints: TypeAlias = "list[int]"
Floats: TypeAlias = "list[float]"
Scales: TypeAlias = "Sequence[float | SymbolicSize]"
"""One that may change is the bits of its float64."""


def as_sizes(value: Value) -> Sizes:
    """The elements as sizes. They stay symbolic, also where they come from data."""
    limits.check(value.size, limits.LIST_LENGTH, "the length of a parameter")
    integers = cast(value, int64) if is_float(value.dtype) else value
    array = folding.contents(integers, Trace.current().weight_readers)
    if array is None:
        return Trace.current().read_sizes(value)
    return [item if isinstance(item, SymbolicSize) else int(item) for item in array.flat]


def read_signed(value: Value) -> Sizes:
    """Integers from data, which stay symbolic whatever their signs."""
    limits.check(value.size, limits.LIST_LENGTH, "the length of a parameter")
    count, zero = int(value.size), constant(0, int64)
    vector = elementwise("maximum", cast(value, int64).reshape(count), constant(1 - 2**63, int64))
    sides = [elementwise("maximum", side, zero) for side in (vector, -vector)]
    read = Trace.current().read_sizes(Concat(0)(*sides))
    return [above - below for above, below in zip(read[:count], read[count:], strict=True)]


def as_scales(value: Value, may_be_negative: bool = False) -> Scales:
    limits.check(value.size, limits.LIST_LENGTH, "the length of a parameter")
    bits = folding.float_bits(value, Trace.current().weight_readers)
    if bits is None:
        read = read_signed if may_be_negative else Trace.current().read_sizes
        words = read(Bitcast(float32, int32)(cast(value, float32)))
        bits = [calculated("from_bits", float32, x) for x in words]
    return [x if isinstance(x, SymbolicSize) else floats.number_of(x) for x in bits]


def on_host(value: Value) -> Array:
    """The contents. The program then serves these contents alone."""
    limits.check(value.size, limits.LIST_LENGTH, "the length of a parameter")
    array = folding.present_contents(value, Trace.current().weight_readers)
    return Trace.current().read_array(value) if array is None else array
