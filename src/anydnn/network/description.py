"""`describe()`: what the compiler made of each node that the user wrote."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from typing import Any

from anydnn.compiler.program import Implementation
from anydnn.expr.size import Scope, index_of, same_shape
from anydnn.graph.leaves import Constant, Input, Stored
from anydnn.graph.movement import Arrange
from anydnn.graph.node import Label, Value, in_order
from anydnn.graph.trace import Graph
from anydnn.tensor.layout import Layout


def _layout_block(layout: Layout, scope: Scope) -> dict[str, Any]:
    def numbers(sizes: Sequence[Any]) -> list[int]:
        return [scope.present(index_of(size)) for size in sizes]

    lower, upper = ([pair[side] for pair in layout.margins] for side in (0, 1))
    return {
        "data type": str(layout.dtype),
        "format": str(layout.format),
        "size": numbers(layout.shape),
        "padding info": {"lower size": numbers(lower), "upper size": numbers(upper)},
    }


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
    if isinstance(op, Stored | Constant):
        kind = (
            "an input"
            if isinstance(op, Input)
            else "a variable"
            if isinstance(op, Stored)
            else "a constant"
        )
        return f"none: {kind}"
    if not values:
        return "none: evaluated on the host while compiling"
    return "none: folded, or merged with an equal node" if is_needed else "none: no output needs it"


def describe(
    results: Mapping[Label, Sequence[Value]],
    graph: Graph,
    implementations: Mapping[Label, Implementation],
    values: Mapping[str, int],
) -> list[dict[str, Any]]:
    scope = Scope({**graph.scope.values, **values})
    needed = {node.label for node in in_order(graph.roots)}
    users: dict[str, list[str]] = {label.id: [] for label in results}
    for label in results:
        for dependency in dict.fromkeys(label.dependencies):
            users.setdefault(dependency, []).append(label.id)
    nodes = []
    for label, produced in results.items():
        found = implementations.get(label) if produced and produced[0].operands else None
        node = {
            "id": label.id,
            "type": label.type,
            "dependencies": list(label.dependencies),
            "users": users[label.id],
            "output layout": _layout_block(_layout(produced[0], found), scope)
            if produced
            else None,
            "implementation": found.name if found else _why_no_kernel(produced, label in needed),
        }
        if found and found.verdicts:
            node["kernels considered"] = dict(found.verdicts)
        nodes.append(node | copy.deepcopy(label.info))
    return nodes
