"""Folds small constants, drops ops that do nothing, and merges common subexpressions."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

import numpy as np

from anydnn.compiler.markers import Recomputed
from anydnn.compiler.rewrite import is_concrete, is_map, rebuilt, rewrite
from anydnn.compiler.settings import Settings
from anydnn.expr.size import same_shape
from anydnn.graph import movement
from anydnn.graph.compute import Cast, Elementwise, Map
from anydnn.graph.evaluate import evaluate_node
from anydnn.graph.leaves import MOST_LITERAL_ELEMENTS, Constant, SizeValue, constant, single_number
from anydnn.graph.movement import Arrange, Broadcast, Concat, Packed, Permute, Reshape
from anydnn.graph.node import CoreOp, Node, Value
from anydnn.graph.trace import Graph
from anydnn.tensor.dtype import computed_as, float32


def _folded(node: Node) -> Value | None:
    constants = [x.op for x in node.operands if isinstance(x.op, Constant)]
    if len(constants) < len(node.operands) or not (constants or isinstance(node.op, SizeValue)):
        return None
    is_foldable = isinstance(node.op, CoreOp) and not isinstance(node.op, Recomputed | Packed)
    if not (is_foldable and is_concrete(node)):
        return None
    if isinstance(node.op, Arrange) and node.op.required:  # A constant has no format.
        return None
    value, given = node.results[0], sum(c.array.size for c in constants)
    if given > MOST_LITERAL_ELEMENTS or not 0 < value.size <= max(given, 1):
        return None
    (exact,) = evaluate_node(node, [c.array.astype(computed_as(c.array.dtype)) for c in constants])
    with np.errstate(over="ignore"):
        array = exact.astype(value.dtype)
    # A 16-bit value keeps more precision while it stays in a register than a constant could hold.
    is_exact = np.array_equal(array.astype(exact.dtype), exact, exact.dtype.kind == "f")
    return constant(array) if is_exact else None


def _shortened(node: Node) -> Value | None:
    op, value = node.op, node.results[0]
    x = node.operands[0] if node.operands else value
    if isinstance(op, Reshape) and (isinstance(x.op, Reshape) or same_shape(x.shape, op.shape)):
        return movement.reshape(x.operands[0] if isinstance(x.op, Reshape) else x, op.shape)
    if isinstance(op, Permute) and isinstance(x.op, Permute):
        return movement.permute(x.operands[0], [x.op.axes[axis] for axis in op.axes])
    if isinstance(op, Elementwise) and any(isinstance(y.op, Broadcast) for y in node.operands):
        narrow = (y.operands[0] if isinstance(y.op, Broadcast) else y for y in node.operands)
        return movement.broadcast(op(*narrow), value.shape)
    if isinstance(op, Concat) and len(node.operands) == 1:
        return x
    is_unchanged = x.dtype == value.dtype and same_shape(x.shape, value.shape)
    if isinstance(op, Cast) and is_unchanged and computed_as(x.dtype) == x.dtype:
        return x
    if is_map(op, "multiply", "divide") and is_unchanged:
        return x if single_number(node.operands[1]) == 1 else None
    if is_map(op, "add") and computed_as(op.dtype) == float32:
        for erf, one in (node.operands, node.operands[::-1]):
            if erf.op == Map("erf", op.dtype) and single_number(one) == 1:
                return movement.reshape(Map("erf_plus_one", op.dtype)(*erf.operands), value.shape)
    return None


def simplify(graph: Graph, settings: Settings) -> Graph:
    seen: dict[Hashable, Sequence[Value]] = {}

    def rule(node: Node, operands: Sequence[Value]) -> Sequence[Value]:
        results = rebuilt(node, operands)
        if not node.expansion:
            simpler = _folded(results[0].node)
            simpler = _shortened(results[0].node) if simpler is None else simpler
            results = results if simpler is None else [simpler]
        new = results[0].node
        if len(new.results) != len(results):
            return results
        return seen.setdefault((new.op, *map(id, new.operands)), results)

    return rewrite(graph, rule)
