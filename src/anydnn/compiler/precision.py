"""Gives every value the type that it has if it is stored. Arithmetic is float32 either way.

Deciding this before fusion keeps accuracy from hanging on where the kernels happen to be cut.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from types import UnionType

from anydnn.compiler.delicacy import Delicacy, has_halves
from anydnn.compiler.markers import Delivery, Grown, Part, Weight
from anydnn.compiler.rewrite import SEALED, downstream, factors_of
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


def _behind(values: Iterable[Value], through: type | UnionType) -> set[Value]:
    """These values, and what they are made from by such ops alone."""
    nodes = in_order(values, lambda node: node.operands if isinstance(node.op, through) else ())
    return {value for node in nodes for value in node.results}


def _read_by(nodes: Iterable[Node], through: type | UnionType) -> set[Value]:
    """The factors of the products among them, and what is behind those."""
    return _behind((x for node in nodes for x in factors_of(node)), through)


def _is_embedding(table: Value) -> bool:
    is_matrix = isinstance(table.op, Weight) and table.ndim > 1
    return is_matrix and table.shape[-1] >= _SHORTEST_EMBEDDING


def _worth_narrowing(nodes: Sequence[Node]) -> set[Value]:
    """Activations and the operands of products. Masks and positions stay as declared."""
    tables = (node.operands[0] for node in nodes if isinstance(node.op, Gather))
    embeddings = set(filter(_is_embedding, tables))
    return downstream(nodes, factors_of) | _read_by(nodes, View | Concat) | embeddings


def _kept(nodes: Sequence[Node], settings: Settings) -> set[Value]:
    """What the nodes that the user keeps in float32 read and write, through any views."""
    own = [node for node in nodes if node.label and not settings.precision_of(node.label)]
    kept = {value for node in own for value in (*node.operands, *node.results)}
    for node in reversed(nodes):
        if isinstance(node.op, View) and node.results[0] in kept:
            kept.update(node.operands)
    return kept


def _needing_float32(graph: Graph, settings: Settings) -> set[Value]:
    delicacy = Delicacy(graph)
    products = (n for n in delicacy.nodes if n.label and n.label.id in settings.wide_products)
    # A 16-bit result that is only moved loses nothing, and may be written where it belongs.
    results = {
        x
        for x in delicacy.results
        if not isinstance(x.op, Weight) and (x.dtype == dtypes.float32 or x in delicacy.computed_on)
    }
    # Gradients and the optimiser's arithmetic, back to the products and sums behind them.
    updating = _behind(graph.updates.values(), Elementwise | View | Replace)
    wide = delicacy.values | delicacy.scores | results | updating
    views = {x for x in _read_by(delicacy.nodes, View) if isinstance(x.op, View)}
    return (wide - views) | _read_by(products, View | Cast)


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
            parts = (x for x in node.operands if isinstance(x.op, Part))
            types |= dict.fromkeys(parts, types[node.results[0]])
    return types
