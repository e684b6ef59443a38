"""Rewrites the attention that `matching` finds, so that no score is stored."""

from __future__ import annotations

from collections.abc import Sequence

from anydnn.compiler.markers import Attend, Recomputed
from anydnn.compiler.passes.attention.forms import with_nan_rows, without_scales
from anydnn.compiler.passes.attention.matching import TRANSPOSE, Match, matches_in
from anydnn.compiler.rewrite import rebuilt, rewrite
from anydnn.compiler.settings import Settings
from anydnn.expr.size import Shape
from anydnn.graph import movement
from anydnn.graph.compute import Reduce, Select, cast, reduce
from anydnn.graph.leaves import constant
from anydnn.graph.node import Node, Value
from anydnn.graph.trace import Graph
from anydnn.ops.attention import mean_of_weights
from anydnn.tensor.dtype import float32


def _attend(match: Match, scores: Value, values: Value, *others: Value) -> Sequence[Value]:
    """The product, the maximum and the sum, from the replacements of `forward_needs`."""
    assert match.forward is not None
    operands, supply = [movement.reshape(scores, match.shape), values], iter(others)
    selections = []
    if others:
        factor = movement.broadcast(constant(1, float32), scores.shape)
        for node, carrying in match.after_softmax:
            given = [factor if n == carrying else next(supply) for n in range(len(node.operands))]
            (factor,) = rebuilt(node, given)
            if isinstance(node.op, Select):
                selections.append((given[0] if carrying == 1 else ~given[0], factor.shape))
        operands.append(factor)
    # Selecting zeros for a whole row hides its NaN weights, which a factor cannot do.
    zeroes = match.zeroes_nan_rows or bool(selections)
    op = Attend(match.forward.results[0].dtype, softmax=True, zeroes_nan_rows=zeroes)
    product, highest, total = without_scales(op, operands, [1])
    if selections and not match.zeroes_nan_rows:
        product = with_nan_rows(product, total, _rows_that_keep_any(match, selections))
    return product, highest, total


def _rows_that_keep_any(match: Match, selections: Sequence[tuple[Value, Shape]]) -> Value:
    """Each selection has flags that broadcast to its shape."""
    (kept, shape), *later = selections
    for flags, reshaped in later:
        kept, shape = movement.reshape(movement.broadcast(kept, shape), reshaped) & flags, reshaped
    found = reduce("maximum", kept, range(kept.ndim)[-1:])
    return movement.reshape(movement.broadcast(found, (*shape[:-1], 1)), (*match.shape[:2], 1))


def fuse_attention(graph: Graph, settings: Settings) -> Graph:
    owners = {
        node: attention for attention in matches_in(graph, settings) for node in attention.rewritten
    }
    if not owners:
        return graph
    results: dict[Node, Sequence[Value]] = {}

    def needs(node: Node) -> Sequence[Value]:
        attention = owners.get(node)
        if attention is None or node not in attention.exits:
            return node.operands
        assert attention.forward is not None
        if node is attention.forward:
            return attention.forward_needs()
        if node in (attention.maximum, attention.total):
            return attention.forward.results
        if isinstance(node.op, Reduce):
            grad = attention.gradient_behind(node)
            return node.operands if grad is None else (grad, *attention.forward.results)
        side, scores, _ = attention.sides(node)
        return scores, node.operands[1 - side]

    def rule(node: Node, operands: Sequence[Value]) -> Value | None:
        attention, value = owners.get(node), node.results[0]
        if attention is None:
            return None
        if node not in attention.exits:
            return without_scales(Recomputed(value.dtype), operands, [0, 1])[0]
        if node is attention.forward:
            results[node] = _attend(attention, *operands)
            return results[node][0]
        if node in (attention.maximum, attention.total):
            assert attention.forward is not None
            statistic = results[attention.forward][1 if node is attention.maximum else 2]
            return movement.reshape(statistic, value.shape)
        if isinstance(node.op, Reduce) and len(operands) > 1:
            return cast(movement.reshape(mean_of_weights(*operands), value.shape), value.dtype)
        if isinstance(node.op, Reduce):
            batch, _, columns = attention.shape
            ones = movement.broadcast(constant(1, attention.products[0].dtype), (batch, columns, 1))
            (sums,) = Attend(float32).apply(movement.reshape(operands[0], attention.shape), ones)
            return cast(movement.reshape(sums, value.shape), value.dtype)
        (scores, other), (side, _, is_transposed) = operands, attention.sides(node)
        if side == 0:
            return without_scales(Attend(value.dtype, is_transposed), operands, [1])[0]
        swapped = [scores, TRANSPOSE(other)]
        return TRANSPOSE(without_scales(Attend(value.dtype, not is_transposed), swapped, [1])[0])

    return rewrite(graph, rule, needs)
