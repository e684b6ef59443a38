"""Hands our own attention op, and its gradients, to the attention kernels."""

from __future__ import annotations

from collections.abc import Sequence

from anydnn.compiler.markers import Attend, Recomputed
from anydnn.compiler.passes.attention.forms import has_enough_rows, is_served, without_scales
from anydnn.compiler.passes.empties import is_empty
from anydnn.compiler.rewrite import rewrite
from anydnn.compiler.settings import Settings
from anydnn.graph.node import Node, Value
from anydnn.graph.primitive import Call
from anydnn.graph.trace import Graph
from anydnn.ops.attention import Attention, Softmax, attention_part, attention_result
from anydnn.ops.elementwise import exp, log

_NEVER_STORING = ("result", "log_sums", "of_query", "of_key", "of_value")


class _Fused(Attention):
    def inner(self, a: Value, b: Value) -> Value:
        return without_scales(Recomputed(a.dtype), [a, b], [0, 1])[0]

    def weighted(self, weights: Value, values: Value, transposed: bool) -> Value:
        return without_scales(Attend(values.dtype, transposed), [weights, values], [1])[0]

    def normalised(self, scores: Value, values: Value) -> Softmax:
        op = Attend(values.dtype, softmax=True)
        weighted, highest, total = without_scales(op, [scores, values], [1])
        weights = exp(scores - highest) * (1.0 / total)
        return Softmax(weighted, weights, highest + log(total), total == 0)


def lower_attention(graph: Graph, settings: Settings) -> Graph:
    """Each gradient spells the forward pass out again, and `simplify` merges the copies."""
    calls = {
        node: node.op
        for node in graph.nodes()
        if isinstance(node.op, Call) and node.op.primitive in (attention_result, attention_part)
    }
    # Where scores or their gradient are wanted whole, computing them again would only add work.
    stored = {
        node.operands[0]
        for node, op in calls.items()
        if op.arguments(node.operands)["part"] not in _NEVER_STORING
    }

    def rule(node: Node, operands: Sequence[Value]) -> Value | None:
        if node not in calls:
            return None
        arguments, (query, key, value, *_) = calls[node].arguments(operands), operands
        is_fused = (
            settings.optimize
            and node.operands[0] not in stored
            and all(is_served(x.shape[3], x.dtype) and not is_empty(x) for x in (query, value))
            and has_enough_rows(query.shape[1] // key.shape[1] * query.shape[2], settings)
        )
        part = arguments.pop("part")
        found: Value = getattr((_Fused if is_fused else Attention)(**arguments), part)
        return found

    return rewrite(graph, rule) if calls else graph
