"""What the compiler made of each node that the user wrote."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from anydnn.expr.size import same_shape
from anydnn.graph.leaves import Constant, Input, Stored
from anydnn.graph.movement import Arrange
from anydnn.graph.node import Label, Value
from anydnn.graph.trace import Graph
from anydnn.program import NodeDescription
from anydnn.tensor.layout import Layout

Results = Mapping[Label, Sequence[Value]]
"""The user's nodes in order, each with the values that it gave."""


@dataclass(frozen=True)
class Implementation:
    """What became of one of the user's nodes."""

    name: str
    layouts: tuple[Layout, ...] = ()
    """Those of the kernel's results that reach memory."""
    verdicts: Mapping[str, str] | None = None


def _layout(value: Value, implementation: Implementation | None) -> Layout:
    if isinstance(value.op, Stored):
        return value.op.layout
    op = value.node.expansion[0].op if value.node.expansion else value.op
    if isinstance(op, Arrange) and op.required:
        return Layout(value.dtype, value.shape, op.format, op.padding)
    stored = implementation.layouts if implementation else ()
    return next(
        (x for x in stored if same_shape(x.shape, value.shape)),
        Layout.plain(value.dtype, value.shape),
    )


def _why_no_kernel(values: Sequence[Value], is_needed: bool) -> str:
    op = values[0].op if values else None
    if isinstance(op, Stored):
        return "none: an input" if isinstance(op, Input) else "none: a variable"
    if isinstance(op, Constant):
        return "none: a constant"
    if not values:
        return "none: evaluated on the host while compiling"
    return "none: folded, or merged with an equal node" if is_needed else "none: no output needs it"


def described(
    results: Results, graph: Graph, implementations: Mapping[Label, Implementation]
) -> tuple[NodeDescription, ...]:
    needed = {node.label for node in graph.nodes()}

    def of(label: Label, produced: Sequence[Value]) -> NodeDescription:
        found = implementations.get(label) if produced and produced[0].operands else None
        return NodeDescription(
            label.id,
            label.type,
            label.dependencies,
            label.info,
            _layout(produced[0], found) if produced else None,
            found.name if found else _why_no_kernel(produced, label in needed),
            found.verdicts if found else None,
        )

    return tuple(map(of, results, results.values()))
