"""Hands our own attention op, and its gradients, to the attention kernels."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial

from anydnn.compiler.markers import Attend, Recomputed
from anydnn.compiler.passes.attention.forms import is_served, with_nan_rows, without_scales
from anydnn.compiler.passes.empties import is_empty
from anydnn.compiler.rewrite import is_call, rewrite
from anydnn.compiler.settings import Settings
from anydnn.graph import movement
from anydnn.graph.compute import cast, widen
from anydnn.graph.node import Node, Value
from anydnn.graph.trace import Graph
from anydnn.ops.attention import Attention, Softmax, attention_part, attention_result
from anydnn.ops.elementwise import exp, log, maximum, where
from anydnn.ops.shapes import along, flatten

_NEVER_STORING = ("result", "log_sums", "of_query", "of_key", "of_value", "of_sinks")


@dataclass(frozen=True, eq=False)
class _Fused(Attention):
    wants_bytes: bool = False
    """Matrix units copy the values as they lie, so those beyond a length are zeroed beforehand."""

    def inner(self, a: Value, b: Value) -> Value:
        return without_scales(Recomputed(a.dtype), [a, b], [0, 1])[0]

    def weighted(self, weights: Value, values: Value, transposed: bool) -> Value:
        return without_scales(Attend(values.dtype, transposed), [weights, values], [1])[0]

    @cached_property
    def _attended(self) -> Sequence[Value]:
        """The product, each row's maximum and its sum: all as if there were no sinks."""
        is_mended = self._may_zero or self.sinks is not None
        op = Attend(self.value.dtype, softmax=True, zeroes_nan_rows=is_mended)
        lengths = None if self.wants_bytes else self._read_lengths
        values = self._as_read(self.value) if self.wants_bytes else self.value
        operands = [self._matrices(self.scores), self._matrices(values)]
        if lengths is not None:
            operands.append(flatten(movement.broadcast(along(lengths, 0, 2), self.key.shape[:2])))
        return [self._by_head(x) for x in without_scales(op, operands, [1])]

    @cached_property
    def _statistics(self) -> tuple[Value, Value, Value]:
        """The maximum and the sum with the sinks, and the keys' part of that sum."""
        _, highest, total = self._attended
        if self.sinks is None:
            return highest, total, total
        sinks = along(self.sinks, 1, 4)
        top = maximum(highest, sinks)
        origin = where(top == -math.inf, 0, top)
        of_keys = total * exp(highest - origin)
        return top, of_keys + exp(sinks - origin), of_keys

    @cached_property
    def _softmax(self) -> Softmax:
        highest, total, _ = self._statistics
        weights = exp(self.scores - highest) * (1.0 / total)
        return Softmax(weights, highest + log(total), total == 0)

    @cached_property
    def result(self) -> Value:
        weighted, (_, total, of_keys) = self._attended[0], self._statistics
        if self.sinks is not None:
            return cast(widen(weighted) * self._zeroed(of_keys / total), weighted.dtype)
        return with_nan_rows(weighted, total, ~self._is_zeroed) if self._may_zero else weighted


def lower_attention(graph: Graph, settings: Settings) -> Graph:
    """Each gradient spells the forward pass out again, and `simplify` merges the copies."""
    calls = {
        node: node.op
        for node in graph.nodes()
        if is_call(node.op, attention_result, attention_part)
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
        arguments, (query, _, value, *_) = calls[node].arguments(operands), operands
        is_fused = (
            settings.optimize
            and node.operands[0] not in stored
            and all(is_served(x.shape[3], x.dtype) and not is_empty(x) for x in (query, value))
        )
        part = arguments.pop("part")
        needs = settings.product_needs(settings.precision_of(node.label) or value.dtype)
        form = partial(_Fused, wants_bytes=needs.stored_operands) if is_fused else Attention
        found: Value = getattr(form(**arguments), part)
        return found

    return rewrite(graph, rule) if calls else graph
