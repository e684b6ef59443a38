"""Removes work on tensors that have no elements, so that no kernel is built for any."""

from __future__ import annotations

from collections.abc import Sequence

from anydnn.compiler.rewrite import rewrite
from anydnn.compiler.settings import Settings
from anydnn.expr.size import same
from anydnn.graph.compute import Matmul, Reduce, Scatter, identity_of
from anydnn.graph.leaves import constant
from anydnn.graph.movement import Broadcast, Concat, View
from anydnn.graph.node import CoreOp, Node, Value
from anydnn.graph.trace import Graph


def is_empty(value: Value) -> bool:
    return same(value.size, 0)


def _rule(node: Node, operands: Sequence[Value]) -> Value | None:
    op, value = node.op, node.results[0]

    def filled(number: float) -> Value:
        return Broadcast(value.shape)(constant(number, value.dtype))

    if not isinstance(op, CoreOp):
        return None
    if is_empty(value):
        return filled(0)
    if not any(map(is_empty, operands)):
        return None
    if isinstance(op, Concat):
        return op(*(part for part in operands if not is_empty(part)))
    if isinstance(op, Scatter):
        return operands[0]
    if isinstance(op, Reduce):
        return filled(identity_of(op.combine, value.dtype))
    return filled(op.fill if isinstance(op, View) else 0) if isinstance(op, View | Matmul) else None


def remove_empty_tensors(graph: Graph, settings: Settings) -> Graph:
    return rewrite(graph, _rule)
