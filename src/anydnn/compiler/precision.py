"""Gives every value the type that it has if it is stored. Arithmetic is float32 either way.

Deciding this before fusion keeps accuracy from hanging on where the kernels happen to be cut.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from anydnn.compiler.markers import Attend, Delivery, Part, Weight
from anydnn.compiler.rewrite import SEALED, factors_of, keeps_elements
from anydnn.compiler.settings import Settings
from anydnn.expr.size import same
from anydnn.graph.compute import Bitcast, Cast, Elementwise, Gather, Map, Reduce
from anydnn.graph.control import Carried
from anydnn.graph.leaves import Stored
from anydnn.graph.movement import Concat, View, Window
from anydnn.graph.node import Node, Value, in_order
from anydnn.graph.trace import Graph
from anydnn.tensor import dtype as dtypes
from anydnn.tensor.dtype import DType

_AMPLIFYING = ("exp", "expm1", "power", "sinh", "cosh")
_DIVIDING = ("divide", "divide_to_nearest")
_TAMING = (*_DIVIDING, "tanh", "erf", "erf_plus_one", "log", "log1p", "log2", "sqrt", "rsqrt")


def _is_function(node: Node, *names: str) -> bool:
    return isinstance(node.op, Map) and node.op.function in names


def _is_square(node: Node) -> bool:
    return _is_function(node, "multiply") and node.operands[0] is node.operands[1]


def _needing_float32(nodes: Sequence[Node]) -> set[Value]:
    """Statistics, what lies between a square or an exp and its sum, and a softmax's scores."""
    amplified: set[Value] = set()
    windowed: set[Value] = set()
    statistics: set[Value] = set()
    for node in nodes:
        value, is_pointwise = node.results[0], isinstance(node.op, Elementwise | View)
        grows = _is_square(node) or _is_function(node, *_AMPLIFYING)
        if grows or (
            is_pointwise
            and not _is_function(node, *_TAMING)
            and amplified.intersection(node.operands)
        ):
            amplified.add(value)
        if isinstance(node.op, Window) or (is_pointwise and windowed.intersection(node.operands)):
            windowed.add(value)
        if isinstance(node.op, Reduce):
            if node.operands[0] not in windowed or node.operands[0] in amplified:
                statistics.add(value)
        elif isinstance(node.op, Attend):
            statistics.update(x for x in node.results if same(x.shape[2], 1))
        elif is_pointwise:
            aligned = [x for x in node.operands if keeps_elements(node, x) and x.operands]
            if aligned and statistics.issuperset(aligned):
                statistics.add(value)

    summed: set[Value] = set()
    scores: set[Value] = set()
    for node in reversed(nodes):
        value, is_pointwise = node.results[0], isinstance(node.op, Elementwise | View)
        if isinstance(node.op, Reduce) or (is_pointwise and value in summed and value in amplified):
            summed.update(node.operands)
        # A mask's lowest float must survive until the row's maximum has been subtracted.
        is_softmax = _is_function(node, "exp") and _is_function(node.operands[0].node, "subtract")
        if (is_softmax and value in summed) or (is_pointwise and value in scores):
            scores.update(node.operands)
        # A maximum that is compared with its candidates must equal one of them.
        if _is_function(node, "equal"):
            statistics.update(x for x in node.operands if isinstance(x.op, Reduce))
    # What a product reads has to fit 16 bits in any case.
    multiplied = {x for value in _factors(nodes) for x in value.operands}
    return statistics | ((summed & amplified) - multiplied) | scores


def _leading_to(updates: Iterable[Value]) -> set[Value]:
    """Gradients and the optimiser's arithmetic, back to the products and sums behind them."""
    nodes = in_order(
        updates, lambda node: node.operands if isinstance(node.op, Elementwise | View) else ()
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


def storage_types(graph: Graph, settings: Settings) -> dict[Value, DType]:
    nodes, precision = graph.nodes(), settings.precision
    wide = (_needing_float32(nodes) | _leading_to(graph.updates.values())) - _factors(nodes)
    narrowed = _worth_narrowing(nodes) - wide - _kept(nodes, settings) if precision else set()
    types: dict[Value, DType] = {}
    for node in nodes:
        is_declared = isinstance(node.op, (Stored, Delivery, Carried, Bitcast, *SEALED))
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
