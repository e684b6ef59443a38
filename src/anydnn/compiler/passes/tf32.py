"""Rounds a convolution's factors to TF32 once, where that costs nothing: its weights beforehand,
and its input in the kernel that makes it. Tensor cores can then read both as they lie."""

from __future__ import annotations

from collections.abc import Sequence

from anydnn.compiler.markers import RoundedProduct
from anydnn.compiler.rewrite import base_of, known_before_the_run, rewrite, through_views, users_of
from anydnn.compiler.settings import Settings
from anydnn.expr.size import present
from anydnn.graph.compute import Map, Matmul
from anydnn.graph.movement import View, Window
from anydnn.graph.node import Node, Value
from anydnn.graph.trace import Graph
from anydnn.tensor.dtype import float32

_ROUND = Map("round_to_tf32", float32)


def round_factors(graph: Graph, settings: Settings) -> Graph:
    if not settings.tf32:
        return graph
    users, known = users_of(graph), known_before_the_run(graph)

    def are_own_windows(x: Value) -> bool:
        """With another user, the input would be stored twice."""
        overlaps = False
        while isinstance(x.op, View) and len(users[x]) == 1:
            overlaps |= isinstance(x.op, Window) and present(x.op.taps) > 1
            x = x.operands[0]
        return overlaps and len(users[x]) == 1 and x not in known

    def rule(node: Node, operands: Sequence[Value]) -> Value | None:
        if not (node.op == Matmul(float32) and settings.allows_tf32(node.label)):
            return None
        (windows, weights), (x, w) = node.operands, operands
        if not (weights in known and x.dtype == w.dtype == float32 and are_own_windows(windows)):
            return None
        return RoundedProduct(float32)(through_views(x, _ROUND(base_of(x))), _ROUND(w))

    return rewrite(graph, rule)
