"""`describe()`: each node that the user wrote, and what became of it."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from typing import Any

from anydnn.expr.size import Scope, index_of
from anydnn.records import record
from anydnn.tensor.layout import Layout


@record
class NodeDescription:
    id: str
    type: str
    dependencies: tuple[str, ...]
    info: Mapping[str, Any]
    layout: Layout | None
    """Of its first result."""
    implementation: str
    verdicts: Mapping[str, str] | None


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


def describe(nodes: Sequence[NodeDescription], scope: Scope) -> list[dict[str, Any]]:
    users: dict[str, list[str]] = {node.id: [] for node in nodes}
    for node in nodes:
        for dependency in dict.fromkeys(node.dependencies):
            users.setdefault(dependency, []).append(node.id)
    return [
        {
            "id": node.id,
            "type": node.type,
            "dependencies": list(node.dependencies),
            "users": users[node.id],
            "output layout": node.layout and _layout_block(node.layout, scope),
            "implementation": node.implementation,
            **({"kernels considered": dict(node.verdicts)} if node.verdicts else {}),
            **copy.deepcopy(node.info),
        }
        for node in nodes
    ]
