"""Ops that exist only inside the compiler."""

from __future__ import annotations

from dataclasses import dataclass, field

from anydnn.graph.movement import Arrange
from anydnn.graph.node import CoreOp, Label, TensorType, Value
from anydnn.tensor.layout import Layout


@dataclass(frozen=True)
class Weight(CoreOp):
    """A tensor that the host prepares from constants and variables, and keeps until they change."""

    key: str
    """Equal for equal recipes, whichever program they come from."""
    layout: Layout
    recipe: Value = field(compare=False)
    variables: tuple[str, ...] = field(compare=False)
    labels: tuple[Label, ...] = field(compare=False)

    def result_type(self) -> TensorType:
        return self.layout.shape, self.layout.dtype


@dataclass(frozen=True)
class Placed(Arrange):
    """A value that must be written to a particular place."""

    required: bool = True
    loops: frozenset[object] = frozenset()
    """The loops on each of whose steps it is written, even if it does not change."""

    def enclosing_loops(self, inherited: frozenset[object]) -> frozenset[object]:
        return inherited | self.loops


class Delivery(Placed):
    """An output, a next state, or what a loop or branch hands on. It keeps its declared type."""


class Part(Placed):
    """An operand of a concatenation, written straight into the concatenation's buffer."""
