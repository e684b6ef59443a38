"""OpenCL lets a GPU's quotient be 2.5 units off in the last place, so floor(21 / 7) may be 2.

A quotient or a root is corrected if it goes on to be rounded to a whole number, or to be read by
the host, which expects the bits that NumPy gave it while compiling. The others are left fast.
"""

from __future__ import annotations

from collections.abc import Sequence

from anydnn.compiler.rewrite import is_map, rewrite
from anydnn.compiler.settings import Settings
from anydnn.expr.size import present
from anydnn.graph.compute import Cast, Elementwise, Gather, Map, Reduce, Replace, Scan
from anydnn.graph.movement import Concat, View
from anydnn.graph.node import Node, Value, in_order
from anydnn.graph.trace import Graph
from anydnn.tensor.dtype import computed_as, float32, is_float, is_integer

_CORRECTED = {"divide": "divide_to_nearest", "sqrt": "sqrt_to_nearest"}
# Up to this size a tensor may well be part of the arithmetic on shapes, whatever is done with it.
_SMALL = 4096


def _rounds(node: Node) -> bool:
    if isinstance(node.op, Cast):
        return is_integer(node.op.dtype) and is_float(node.operands[0].dtype)
    return is_map(node.op, "floor", "ceil", "trunc", "round")


def _is_approximate(node: Node) -> bool:
    return is_map(node.op, *_CORRECTED) and computed_as(node.op.dtype) == float32


def _sources(node: Node) -> Sequence[Value]:
    """The operands whose last bits matter, if those of the node's results do."""
    if isinstance(node.op, Elementwise | View):
        return node.operands
    is_light = isinstance(node.op, Concat | Gather | Reduce | Replace | Scan)
    return [x for x in node.operands if is_light and present(x.size) <= _SMALL]


def correct_quotients(graph: Graph, settings: Settings) -> Graph:
    if settings.target.kind != "gpu":
        return graph
    exact = [node.results[0] for node in graph.nodes() if _rounds(node)]
    exact += [reading.value for reading in graph.readings]
    quotients = set(filter(_is_approximate, in_order(exact, _sources)))

    def rule(node: Node, operands: Sequence[Value]) -> Value | None:
        if node not in quotients:
            return None
        assert isinstance(node.op, Map)
        return Map(_CORRECTED[node.op.function], node.op.dtype)(*operands)

    return rewrite(graph, rule) if quotients else graph
