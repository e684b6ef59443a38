"""OpenCL lets a GPU's quotient be 2.5 units off in the last place, so floor(21 / 7) may be 2.

A quotient that goes on to be rounded to a whole number is corrected. The others are left fast.
"""

from __future__ import annotations

from collections.abc import Sequence

from anydnn.compiler.rewrite import rewrite
from anydnn.compiler.settings import Settings
from anydnn.graph.compute import Cast, Elementwise, Map
from anydnn.graph.movement import View
from anydnn.graph.node import Node, Value, in_order
from anydnn.graph.trace import Graph
from anydnn.tensor.dtype import computed_as, float32, is_float, is_integer


def _rounds(node: Node) -> bool:
    if isinstance(node.op, Cast):
        return is_integer(node.op.dtype) and is_float(node.operands[0].dtype)
    return isinstance(node.op, Map) and node.op.function in ("floor", "ceil", "trunc", "round")


def _divides(node: Node) -> bool:
    op = node.op
    return isinstance(op, Map) and op.function == "divide" and computed_as(op.dtype) == float32


def correct_quotients(graph: Graph, settings: Settings) -> Graph:
    if settings.target.kind != "gpu":
        return graph
    behind_roundings = in_order(
        [node.results[0] for node in graph.nodes() if _rounds(node)],
        lambda node: node.operands if isinstance(node.op, Elementwise | View) else (),
    )
    quotients = set(filter(_divides, behind_roundings))

    def rule(node: Node, operands: Sequence[Value]) -> Value | None:
        if node not in quotients:
            return None
        return Map("divide_to_nearest", node.results[0].dtype)(*operands)

    return rewrite(graph, rule) if quotients else graph
