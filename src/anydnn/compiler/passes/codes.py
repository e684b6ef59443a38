"""Multiplies a QDQ file's 8-bit codes themselves, on a CPU that has an instruction for them.

Such a file decodes both factors of each product. The codes' exact sum, times both scales, is the
same number with fewer roundings.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from anydnn.compiler.rewrite import is_call, known_before_the_run, rewrite
from anydnn.compiler.settings import Settings
from anydnn.expr.size import count, same, same_shape
from anydnn.graph.compute import Matmul, widen
from anydnn.graph.movement import Permute, Reshape
from anydnn.graph.node import Node, Value
from anydnn.graph.primitive import Call
from anydnn.graph.trace import Graph
from anydnn.ops.channels import one_or_per_channel
from anydnn.ops.convolution import correlate
from anydnn.ops.quantized import decoded_from, integer_convolution, integer_matmul
from anydnn.tensor.dtype import float32

_MOST_TERMS = 2**31 // 255**2


class _Codes(NamedTuple):
    """They stand for (numbers - zero) * scale. All three have the same rank."""

    numbers: Value
    scale: Value
    zero: Value

    def varies_only_on(self, axis: int) -> bool:
        return all(same(x.size, x.shape[axis]) for x in (self.scale, self.zero))

    @property
    def has_one_scale(self) -> bool:
        return same(self.scale.size, 1) and same(self.zero.size, 1)

    def viewed(self, view: Permute | Reshape) -> _Codes | None:
        numbers, parameters = view(self.numbers), (self.scale, self.zero)
        if isinstance(view, Permute):
            return _Codes(numbers, *map(view, parameters))
        if self.has_one_scale:
            return _Codes(numbers, *(x.reshape([1] * numbers.ndim) for x in parameters))
        if same_shape(numbers.shape, (1, *self.numbers.shape)):
            return _Codes(numbers, *(x[None] for x in parameters))
        return None


def _convolution(op: Call, x: _Codes, w: _Codes) -> Value | None:
    given = op.arguments([x.numbers, w.numbers])
    terms, is_depthwise = count(w.numbers.shape[1:]), given["groups"] > 1 == w.numbers.shape[1]
    if is_depthwise or terms > _MOST_TERMS or not w.varies_only_on(0):
        return None
    sums = integer_convolution(**given, x_zero=x.zero.reshape(()), weights_zero=w.zero.reshape(-1))
    scale = x.scale.reshape(()) * w.scale.reshape(-1)
    return widen(sums) * one_or_per_channel("scale", scale, sums)


def _product(x: _Codes, w: _Codes) -> Value | None:
    if w.numbers.shape[1] > _MOST_TERMS or not w.varies_only_on(2):
        return None
    return widen(integer_matmul(x.numbers, w.numbers, x.zero, w.zero)) * (x.scale * w.scale)


def multiply_codes(graph: Graph, settings: Settings) -> Graph:
    """Whatever else it does, it leaves no `decoded_from` in the graph."""
    if not any(is_call(node.op, decoded_from) for node in graph.nodes()):
        return graph
    target, known = settings.target, known_before_the_run(graph)
    # Training's gradients read the decoded weights, which would then be held twice.
    is_plain = settings.optimize and not (settings.precision or settings.kernels or graph.updates)
    pays = is_plain and target.kind == "cpu" and target.instruction_for("uint8", "int8")
    codes: dict[Value, _Codes] = {}
    weights: set[Value] = set()

    def rule(node: Node, operands: Sequence[Value]) -> Value | None:
        op, value = node.op, node.results[0]
        if is_call(op, decoded_from):
            if pays and value.dtype == float32 and known.issuperset(node.operands[2:]):
                codes[value] = _Codes(*operands[1:])
                weights.update([value] * (node.operands[1] in known))
            return operands[0]
        if not node.operands or (x := codes.get(node.operands[0])) is None:
            return None
        if isinstance(op, Permute | Reshape):
            if viewed := x.viewed(op):
                codes[value] = viewed
                weights.update([value] * (node.operands[0] in weights))
        elif x.has_one_scale and node.operands[-1] in weights:
            if is_call(op, correlate):
                return _convolution(op, x, codes[node.operands[1]])
            if isinstance(op, Matmul):
                return _product(x, codes[node.operands[1]])
        return None

    return rewrite(graph, rule)
