"""An ONNX graph as one list of operations, with its functions and subgraphs written out."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from anydnn.onnx.reading.parsing import Body, Step
from anydnn.tensor.dtype import Array

_SCOPE_END = "\0"


def own_name(name: str) -> str:
    """As the file spells it, without the scope that keeps inner names apart."""
    return name.rpartition(_SCOPE_END)[2]


class Flattened:
    """For analysis alone. A subgraph's steps come before its node, which reads their outputs."""

    def __init__(self, body: Body) -> None:
        self.inputs, self.outputs = body.inputs, body.outputs
        self.steps: list[Step] = []
        self.tensors: dict[str, Array] = {}
        """The initializers and the values of Constant nodes, at any depth."""
        self._add(body, {}, "")

    def _add(self, body: Body, outer: Mapping[str, str], scope: str) -> list[str]:
        """Returns the names of its outputs."""
        own = {*body.inputs, *body.initializers, *(name for s in body.steps for name in s.outputs)}
        known = {name: scope + name for name in own if name} | dict(outer)
        self.tensors |= {known[name]: array for name, array in body.initializers.items()}
        for number, step in enumerate(body.steps):
            inputs, outputs = ([known.get(n, n) for n in s] for s in (step.inputs, step.outputs))
            if isinstance(function := step.definition, Body):
                bound = dict(zip(function.inputs, inputs, strict=False))
                bound |= dict(zip(function.outputs, outputs, strict=False))
                self._add(function, bound, f"{scope}{number}{_SCOPE_END}")
                continue
            if step.operator == "Constant" and "value" in step.attributes:
                self.tensors[outputs[0]] = step.attributes["value"]
                continue
            results = []
            for key, graph in step.attributes.items():
                if isinstance(graph, Body):
                    inner = f"{scope}{number}{key}{_SCOPE_END}"
                    self._feed(step, inputs, [inner + name for name in graph.inputs])
                    results += self._add(graph, {n: known.get(n, n) for n in graph.captures}, inner)
            self.steps.append(replace(step, inputs=[*inputs, *results], outputs=outputs))
        return [known.get(name, name) for name in body.outputs]

    def _feed(self, step: Step, inputs: Sequence[str], fed: Sequence[str]) -> None:
        scanned = step.attributes.get("num_scan_inputs", 0)
        self.steps.append(replace(step, inputs=inputs, outputs=fed[: len(fed) - scanned]))
        for whole, part in zip(inputs[::-1], fed[::-1][:scanned], strict=False):
            self.steps.append(replace(step, operator="Slice", inputs=[whole], outputs=[part]))

    def leading_to(
        self,
        ends: Collection[str],
        *,
        through: Collection[str] | None = None,
        avoiding: Collection[str] = (),
    ) -> set[str]:
        """The names from which a path of such operators leads to one of `ends`."""
        found = set(ends)
        for step in reversed(self.steps):
            is_open = step.operator not in avoiding and (not through or step.operator in through)
            if is_open and not found.isdisjoint(step.outputs):
                found.update(step.inputs)
        return found
