"""Replaces primitives by the ops that they are written with."""

from __future__ import annotations

from collections.abc import Sequence

from anydnn.compiler.rewrite import rewrite
from anydnn.compiler.settings import Settings
from anydnn.graph.node import Node, Value
from anydnn.graph.primitive import Call
from anydnn.graph.trace import Graph


def _expand(graph: Graph, keep_whole: bool) -> Graph:
    def opens(node: Node) -> bool:
        return isinstance(node.op, Call) and not (keep_whole and node.op.primitive.whole)

    def rule(node: Node, operands: Sequence[Value]) -> Sequence[Value] | None:
        return operands if opens(node) else None

    return rewrite(graph, rule, lambda node: node.expansion if opens(node) else node.operands)


def expand_primitives(graph: Graph, settings: Settings) -> Graph:
    return _expand(graph, keep_whole=True)


def expand_whole_primitives(graph: Graph, settings: Settings) -> Graph:
    return _expand(graph, keep_whole=False)
