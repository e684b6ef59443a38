"""Folds batch normalisation, and any per-feature scale and shift, into the weights before it.

Terms times an outsized factor would overflow one by one and sum to NaN, where the sum times that
factor is a number or an infinity. So the graph lists the factors, and its program checks them.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from anydnn.compiler.rewrite import is_call, known_before_the_run, rebuilt, rewrite, users_of
from anydnn.compiler.settings import Settings
from anydnn.expr.size import same, same_shape
from anydnn.graph.compute import Map, Matmul, cast, elementwise
from anydnn.graph.leaves import Constant
from anydnn.graph.movement import Concat, Reshape, reshape
from anydnn.graph.node import Node, Value, in_order, labelled
from anydnn.graph.primitive import Call
from anydnn.graph.trace import Graph
from anydnn.ops.convolution import correlate
from anydnn.program.recipe import is_outsized
from anydnn.tensor.dtype import Array, float32, float64


@dataclass(frozen=True)
class _Affine:
    """A convolution or a matrix product with known weights, plus a known bias."""

    product: Node
    axis: int
    """The features' axis in the result."""
    bias: Value | None = None
    factor: Value | None = None
    """The product of all that have been folded in."""

    def scaled(self, factor: Value) -> _Affine:
        x, weights = self.product.operands
        if isinstance(self.product.op, Matmul):
            weights = weights * factor.reshape(-1)
        else:
            weights = weights * factor.reshape(-1, *[1] * (weights.ndim - 1))
        with labelled(self.product.label):
            product = rebuilt(self.product, [x, weights])[0].node
        bias = None if self.bias is None else self.bias * factor
        total = factor
        if self.factor is not None:
            total = elementwise("multiply", _flat(self.factor), _flat(factor))
        return _Affine(product, self.axis, bias, total)

    def shifted(self, shift: Value) -> _Affine:
        return replace(self, bias=shift if self.bias is None else self.bias + shift)

    def value(self, like: Value) -> Value:
        product = self.product.results[0].reshape(like.shape)
        return product if self.bias is None else product + self.bias


def _flat(x: Value) -> Value:
    return reshape(x, [x.size])


def _is_per_feature(operand: Value, y: Value, axis: int) -> bool:
    others = (size for a, size in enumerate(operand.shape, y.ndim - operand.ndim) if a != axis)
    return operand.ndim <= y.ndim and all(same(size, 1) for size in others)


def _numbers_of(factor: Value) -> Array | None:
    """Unless they can change, or are no part of the program's key."""
    return factor.op.array if isinstance(factor.op, Constant) and not factor.op.name else None


def fold_scales(graph: Graph, settings: Settings) -> Graph:
    known, users = known_before_the_run(graph), users_of(graph)
    affine: dict[Value, _Affine] = {}

    def is_foldable(factor: Value) -> bool:
        if (numbers := _numbers_of(factor)) is not None:
            return not is_outsized(numbers.astype(float64))
        is_whole = any(isinstance(node.op, Call) for node in in_order([factor]))
        return not (is_whole or settings.has_outsized_factor)

    def rule(node: Node, operands: Sequence[Value]) -> Value | None:
        op, value = node.op, node.results[0]
        if value.dtype not in (float32, float64):
            return None  # scaled 16-bit weights would be rounded a second time
        is_convolution = is_call(op, correlate)
        if (is_convolution or isinstance(op, Matmul)) and node.operands[1] in known:
            (product,) = rebuilt(node, operands)
            affine[value] = _Affine(product.node, 1 if is_convolution else 2)
            return product
        for position, y in enumerate(node.operands):
            if y not in affine or len(users[y]) > 1:
                continue
            form = affine[y]
            if settings.precision_of(node.label) != settings.precision_of(form.product.label):
                continue  # the user keeps one of the two in float32
            is_bare_product = form.bias is None and isinstance(form.product.op, Matmul)
            if isinstance(op, Reshape) and is_bare_product:
                if value.ndim and same(value.shape[-1], y.shape[-1]):
                    affine[value] = replace(form, axis=value.ndim - 1)
            elif isinstance(op, Map) and len(operands) == 2 and same_shape(y.shape, value.shape):
                other = operands[1 - position]
                if node.operands[1 - position] in known and _is_per_feature(other, y, form.axis):
                    if op.function == "multiply" and is_foldable(other):
                        affine[value] = form.scaled(other)
                    elif op.function == "add" or (op.function == "subtract" and position == 0):
                        shift = cast(other, value.dtype)
                        affine[value] = form.shifted(shift if op.function == "add" else -shift)
                    return affine[value].value(value) if value in affine else None
        return None

    graph = rewrite(graph, rule)
    factors = dict.fromkeys(form.factor for form in affine.values() if form.factor is not None)
    watched = [cast(_flat(x), float32) for x in factors if _numbers_of(x) is None]
    return replace(graph, factors=Concat(0)(*watched)) if watched else graph
