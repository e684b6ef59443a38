"""Gives every value the type that it has if it is stored. Arithmetic is float32 either way.

Deciding this before fusion keeps accuracy from hanging on where the kernels happen to be cut.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from anydnn.compiler.delicacy import Delicacy, has_halves
from anydnn.compiler.markers import Delivery, Grown, Part, Weight
from anydnn.compiler.rewrite import SEALED, factors_of
from anydnn.compiler.settings import Settings
from anydnn.graph.compute import Bitcast, Cast, Elementwise, Gather, Replace
from anydnn.graph.control import Carried
from anydnn.graph.leaves import Stored
from anydnn.graph.movement import Concat, View
from anydnn.graph.node import Node, Value, in_order
from anydnn.graph.trace import Graph
from anydnn.tensor import dtype as dtypes
from anydnn.tensor.dtype import DType

# A table with shorter rows holds coordinates, not embeddings.
_SHORTEST_EMBEDDING = 17


def _leading_to(updates: Iterable[Value]) -> set[Value]:
    """Gradients and the optimiser's arithmetic, back to the products and sums behind them."""
    nodes = in_order(
        updates,
        lambda node: node.operands if isinstance(node.op, Elementwise | View | Replace) else (),
    )
    return {value for node in nodes for value in node.results}


def _factors(nodes: Sequence[Node]) -> set[Value]:
    """The views through which products read their operands."""
    views: set[Value] = set()
    for node in reversed(nodes):
        read = node.operands if node.results[0] in views else factors_of(node)
        views.update(x for x in read if isinstance(x.op, View))
    return views


def _worth_narrowing(nodes: Sequence[Node]) -> set[Value]:
    """Activations and the operands of products. Masks and positions stay as declared."""
    chosen: set[Value] = set()
    for node in reversed(nodes):
        is_read_through = node.results[0] in chosen and isinstance(node.op, View | Concat)
        chosen.update(factors_of(node))
        if is_read_through:
            chosen.update(node.operands)
        elif (
            isinstance(node.op, Gather)
            and isinstance(node.operands[0].op, Weight)
            and node.operands[0].ndim > 1
            and node.operands[0].shape[-1] >= _SHORTEST_EMBEDDING
        ):
            chosen.add(node.operands[0])
    downstream: set[Value] = set()
    for node in nodes:
        if factors_of(node) or downstream.intersection(node.operands):
            downstream.update(node.results)
    return chosen | downstream


def _kept(nodes: Sequence[Node], settings: Settings) -> set[Value]:
    """What the nodes that the user keeps in float32 read and write, through any views."""
    own = [node for node in nodes if node.label and not settings.precision_of(node.label)]
    kept = {value for node in own for value in (*node.operands, *node.results)}
    for node in reversed(nodes):
        if isinstance(node.op, View) and node.results[0] in kept:
            kept.update(node.operands)
    return kept


def _read_by(products: Iterable[Node]) -> set[Value]:
    nodes = in_order(
        (x for node in products for x in factors_of(node)),
        lambda node: node.operands if isinstance(node.op, View | Cast) else (),
    )
    return {value for node in nodes for value in node.results}


def _needing_float32(graph: Graph, settings: Settings) -> set[Value]:
    delicacy = Delicacy(graph)
    products = (n for n in delicacy.nodes if n.label and n.label.id in settings.wide_products)
    # A 16-bit result that is only moved loses nothing, and may be written where it belongs.
    results = {
        x
        for x in delicacy.results
        if not isinstance(x.op, Weight) and (x.dtype == dtypes.float32 or x in delicacy.computed_on)
    }
    wide = delicacy.values | delicacy.scores | results | _leading_to(graph.updates.values())
    return (wide - _factors(delicacy.nodes)) | _read_by(products)


def storage_types(graph: Graph, settings: Settings) -> dict[Value, DType]:
    nodes, precision = graph.nodes(), settings.precision
    if not (precision or has_halves(nodes)):
        return {value: value.dtype for node in nodes for value in node.results}
    wide = _needing_float32(graph, settings)
    narrowed = _worth_narrowing(nodes) - wide - _kept(nodes, settings) if precision else set()
    types: dict[Value, DType] = {}
    for node in nodes:
        is_declared = isinstance(node.op, (Stored, Delivery, Grown, Carried, Bitcast, *SEALED))
        for value in node.results:
            types[value] = value.dtype
            if is_declared:
                continue
            if precision and value.dtype == dtypes.float32 and value in narrowed:
                types[value] = precision
            elif value in wide and not isinstance(node.op, Cast | Weight):
                types[value] = dtypes.computed_as(value.dtype)
        if isinstance(node.op, Concat):
            types.update(
                (part, types[node.results[0]])
                for part in node.operands
                if isinstance(part.op, Part)
            )
    return types
