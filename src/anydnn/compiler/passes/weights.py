"""Takes what is known before the run out of the graph, as recipes for the weight store."""

from __future__ import annotations

from collections.abc import Sequence

from anydnn.compiler.formats import choose_formats
from anydnn.compiler.markers import Weight
from anydnn.compiler.rewrite import known_before_the_run, rebuilt, rewrite
from anydnn.compiler.settings import Settings
from anydnn.graph.custom import Custom
from anydnn.graph.leaves import Constant, Stored, Variable
from anydnn.graph.movement import Broadcast, Packed
from anydnn.graph.node import Node, Value, in_order
from anydnn.graph.recipes import recipe_of
from anydnn.graph.trace import Graph
from anydnn.tensor.layout import Layout


def weight_of(value: Value) -> Weight:
    nodes, (recipe, constants) = in_order([value]), recipe_of(value)
    if isinstance(value.op, Variable):
        layout = value.op.layout
    else:
        layout = Layout(value.dtype, value.shape, choose_formats(nodes)[value])
    return Weight(recipe, layout, constants, tuple(node.label for node in nodes if node.label))


def _is_tensor(value: Value) -> bool:
    """Single numbers and ranges cost a kernel nothing to compute."""
    leaves = (node for node in in_order([value]) if not node.operands)
    return any(
        isinstance(n.op, Variable) or (isinstance(n.op, Constant) and n.op.array.size > 1)
        for n in leaves
    )


def extract_weights(graph: Graph, settings: Settings) -> Graph:
    known = known_before_the_run(graph)
    weights: dict[Value, Value] = {}
    live: set[Node] = set()

    def as_weight(value: Value, otherwise: Value) -> Value:
        if value not in weights:
            weights[value] = weight_of(value)() if _is_tensor(value) else otherwise
        return weights[value]

    def rule(node: Node, operands: Sequence[Value]) -> Value | Sequence[Value] | None:
        value = node.results[0]
        if value in known and not node.operands:
            return as_weight(value, value)
        is_live = isinstance(node.op, Stored | Packed | Custom) or bool(node.loops)
        is_live = is_live or (isinstance(node.op, Broadcast) and value not in known)
        if is_live or any(x.node in live for x in node.operands):
            live.add(node)
        if node not in live or not settings.optimize:
            return None
        pairs = zip(node.operands, operands, strict=True)
        return rebuilt(node, [as_weight(old, new) if old in known else new for old, new in pairs])

    return rewrite(graph, rule)
