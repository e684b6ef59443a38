"""Follows values through a parsed graph, without running it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from anydnn.onnx.reading.parsing import Body, Step

SHAPES = "Shape", "Size"


class Flow:
    def __init__(self, body: Body) -> None:
        self.steps = list(_steps_in(body))
        """Those of subgraphs and functions too."""
        self.producers = {name: step for step in self.steps for name in step.outputs if name}
        self._initializers = body.initializers

    def of_kind(self, *operators: str) -> list[Step]:
        return [step for step in self.steps if step.operator in operators]

    def reached(self, names: Iterable[str], barriers: Sequence[str] = SHAPES) -> set[str]:
        """The values that depend on these, by way of any operators but the `barriers`."""
        found = set(names)
        for step in self.steps:
            if step.operator not in barriers and not found.isdisjoint(step.needs):
                found.update(filter(None, step.outputs))
        return found

    def constant(self, name: str) -> Any:
        """The array that the file holds under this name, or None."""
        if (step := self.producers.get(name)) and step.operator == "Constant":
            return step.attributes.get("value")
        return self._initializers.get(name)


def operand(step: Step, place: int) -> str:
    """Its name, which is empty if the operand is left out."""
    return step.inputs[place] if place < len(step.inputs) else ""


def _steps_in(body: Body) -> Iterator[Step]:
    for step in body.steps:
        for inner in (*step.attributes.values(), step.definition):
            if isinstance(inner, Body):
                yield from _steps_in(inner)
        yield step
