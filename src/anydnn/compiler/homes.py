"""Buffers, and where in them each stored value lives."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

from anydnn.compiler.markers import Grown, Weight
from anydnn.expr.index import Index
from anydnn.expr.scalar import Buffer
from anydnn.expr.size import Shape, Size, ceil_divide, index_of, same
from anydnn.graph.custom import Custom
from anydnn.graph.leaves import Input, Stored
from anydnn.graph.movement import Arrange, At
from anydnn.graph.node import Label, Value, with_axis
from anydnn.kernels.template import Workspace
from anydnn.program import COUNTERS
from anydnn.tensor import dtype as dtypes
from anydnn.tensor.dtype import DType
from anydnn.tensor.layout import LINE_MULTIPLE, Format, Layout, Padding


@dataclass(frozen=True)
class Home:
    buffer: Buffer
    layout: Layout
    row: At = ()
    """Leading coordinates, for a value that is one row of the layout."""

    def offset(self, at: At) -> Index:
        return self.layout.offset((*self.row, *at))

    def reshaped(self, shape: Shape) -> Home:
        return Home(self.buffer, replace(self.layout, shape=shape))

    def part(self, axis: int, start: Size, size: Size) -> Home:
        """A slice of it, with the rest of the axis counted as padding."""
        (lower, upper), whole = self.layout.margins[axis], self.layout.shape[axis]
        padding = with_axis(
            self.layout.margins, axis, (lower + start, upper + whole - start - size)
        )
        shape = with_axis(self.layout.shape, axis, size)
        return Home(self.buffer, replace(self.layout, shape=shape, padding=padding))


def _aligning(shape: Shape, format: Format) -> Padding:
    """Starts each line on a whole vector when the lines' length may change, as attention's does."""
    axes = [axis for axis in format.order if not same(shape[axis], 1)]
    if len(axes) < 2 or isinstance(length := shape[axes[-1]], int):
        return ()
    spare = ceil_divide(length, LINE_MULTIPLE) * LINE_MULTIPLE - length
    return with_axis([(0, 0)] * len(shape), axes[-1], (0, spare))


class Buffers(Workspace):
    """Every buffer of one program. It serves the templates as their `Memory`, too."""

    def __init__(self, formats: dict[Value, Format], types: Mapping[Value, DType]) -> None:
        self.formats, self.types = formats, types
        self.nbytes: dict[Buffer, Index] = {}
        self.inputs: dict[str, Buffer] = {}
        self.variables: dict[str, Buffer] = {}
        self.weights: dict[Buffer, tuple[Weight, Layout]] = {}
        self.aliases: dict[Buffer, Buffer] = {}
        """Buffers that are written in place of another."""
        self._grown: dict[Value, Home] = {}
        """A branch may compute one too, and must do so where its input lies."""
        self.fault_word = self.scratch(dtypes.int32, 1)
        self.faults: dict[str, int] = {}
        self.counter_words: Buffer | None = None

    @property
    def lasting(self) -> list[Buffer]:
        """Those that exist before a run, and so have no place in an arena."""
        words = filter(None, [self.fault_word, self.counter_words])
        return [*self.inputs.values(), *self.variables.values(), *self.weights, *words]

    def scratch(self, dtype: DType, count: Index) -> Buffer:
        buffer = Buffer(len(self.nbytes), dtype)
        self.nbytes[buffer] = count * dtype.itemsize
        return buffer

    def counters(self) -> Buffer:
        self.counter_words = self.counter_words or self.scratch(dtypes.int32, COUNTERS)
        return self.counter_words

    def pack(self, weights: Buffer, layout: Layout) -> None:
        self.weights[weights] = self.weights[weights][0], layout

    def fault_code(self, label: Label | None, problem: str) -> int:
        return self.faults.setdefault(f"{label}: {problem}", len(self.faults) + 1)

    def layout_of(self, value: Value) -> Layout:
        op, dtype = value.op, self.types[value]
        if isinstance(op, Stored | Weight):
            return replace(op.layout, dtype=dtype)
        if isinstance(op, Custom):
            return op.outputs[value.position]
        if isinstance(op, Grown):
            padding = with_axis([(0, 0)] * value.ndim, op.axis, (0, op.spare))
            return Layout(dtype, value.shape, self.formats[value], padding)
        if isinstance(op, Arrange):
            return Layout(dtype, value.shape, op.format, op.padding)
        return Layout(
            dtype, value.shape, self.formats[value], _aligning(value.shape, self.formats[value])
        )

    def allocate(self, layout: Layout) -> Home:
        return Home(
            self.scratch(layout.dtype, index_of(layout.nbytes // layout.dtype.itemsize)), layout
        )

    def variable(self, name: str, layout: Layout) -> Home:
        if name not in self.variables:
            self.variables[name] = self.allocate(layout).buffer
        return Home(self.variables[name], layout)

    def new_home(self, value: Value) -> Home:
        op, layout = value.op, self.layout_of(value)
        if isinstance(op, Stored) and not isinstance(op, Input):
            return self.variable(op.name, layout)
        if value in self._grown:
            return self._grown[value]
        home = self.allocate(layout)
        if isinstance(op, Grown):
            self._grown[value] = home
        if isinstance(op, Input):
            return Home(self.inputs.setdefault(op.name, home.buffer), layout)
        if isinstance(op, Weight):
            self.weights[home.buffer] = op, layout
        return home
