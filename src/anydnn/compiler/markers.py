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
class Delivery(Arrange):
    """An output, a next state, or what a loop or branch hands on: stored once, in its declared type."""

    loop: object = None
    """The loop on each of whose steps it is stored, even if it does not change."""

    def enclosing_loops(self, inherited: frozenset[object]) -> frozenset[object]:
        return inherited if self.loop is None else inherited | {self.loop}


class Part(Arrange):
    """An operand of a concatenation that is written straight into the concatenation's buffer."""
