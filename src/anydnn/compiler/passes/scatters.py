"""Drops the sort before a scatter on a CPU, whose kernel takes keys in any order."""

from __future__ import annotations

from collections.abc import Sequence

from anydnn.compiler.rewrite import base_of, rewrite
from anydnn.compiler.settings import Settings
from anydnn.graph.compute import Gather, Scatter, Sort
from anydnn.graph.movement import Reshape
from anydnn.graph.node import Node, Value
from anydnn.graph.trace import Graph


def _rule(node: Node, operands: Sequence[Value]) -> Value | None:
    if not isinstance(node.op, Scatter) or any(x.op != Gather(0) for x in operands[1:]):
        return None
    (keys, order), (updates, same_order) = (x.operands for x in operands[1:])
    sort = base_of(order, Reshape)
    is_sorted = sort.op == Sort() and base_of(sort.operands[0], Reshape) is base_of(keys, Reshape)
    is_whole = is_sorted and sort.shape[0] == 1 and updates.shape[0] == keys.size
    return node.op(operands[0], keys, updates) if order is same_order and is_whole else None


def unsort_scatters(graph: Graph, settings: Settings) -> Graph:
    has_any = any(isinstance(node.op, Scatter) for node in graph.nodes())
    return rewrite(graph, _rule) if has_any and settings.target.kind == "cpu" else graph
