"""Replaces primitives by the ops that they are written with."""

from __future__ import annotations

from collections.abc import Sequence

from anydnn.compiler.rewrite import rewrite
from anydnn.compiler.settings import Settings
from anydnn.graph.node import Node, Value
from anydnn.graph.primitive import Call, values_in
from anydnn.graph.trace import Graph


def _opens(node: Node) -> bool:
    return isinstance(node.op, Call) and not node.op.primitive.whole


def expand_primitives(graph: Graph, settings: Settings) -> Graph:
    return rewrite(
        graph,
        lambda node, expansion: expansion if _opens(node) else None,
        lambda node: node.expansion if _opens(node) else node.operands,
    )


def expand_whole_primitives(graph: Graph, settings: Settings) -> Graph:
    """Their operands have been rewritten since they were called, so their bodies run again."""

    def rule(node: Node, operands: Sequence[Value]) -> Sequence[Value] | None:
        if not isinstance(node.op, Call):
            return None
        return list(values_in(node.op.primitive.body(**node.op.arguments(operands))))

    return rewrite(graph, rule)
