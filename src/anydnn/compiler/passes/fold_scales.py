"""Folds batch normalisation, and any per-feature scale and shift, into the weights before it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from anydnn.compiler.rewrite import known_before_the_run, rebuilt, rewrite, users_of
from anydnn.compiler.settings import Settings
from anydnn.expr.size import same, same_shape
from anydnn.graph.compute import Map, Matmul
from anydnn.graph.evaluate import evaluate
from anydnn.graph.leaves import Stored
from anydnn.graph.movement import Reshape
from anydnn.graph.node import Node, Value, in_order, labelled
from anydnn.graph.primitive import Call
from anydnn.graph.trace import Graph
from anydnn.ops.convolution import correlate
from anydnn.tensor.dtype import Array, computed_as, float32, float64, is_float


@dataclass(frozen=True)
class _Affine:
    """A convolution or a matrix product with known weights, plus a known bias."""

    product: Node
    axis: int
    """The features' axis in the result."""
    bias: Value | None = None

    def scaled(self, factor: Value) -> _Affine:
        x, weights = self.product.operands
        if isinstance(self.product.op, Matmul):
            weights = weights * factor.reshape(-1)
        else:
            weights = weights * factor.reshape(-1, *[1] * (weights.ndim - 1))
        with labelled(self.product.label):
            product = rebuilt(self.product, [x, weights])[0].node
        return _Affine(product, self.axis, None if self.bias is None else self.bias * factor)

    def shifted(self, shift: Value) -> _Affine:
        return replace(self, bias=shift if self.bias is None else self.bias + shift)

    def value(self, like: Value) -> Value:
        product = self.product.results[0].reshape(like.shape)
        return product if self.bias is None else product + self.bias


def _is_per_feature(operand: Value, y: Value, axis: int) -> bool:
    others = (size for a, size in enumerate(operand.shape, y.ndim - operand.ndim) if a != axis)
    return operand.ndim <= y.ndim and all(same(size, 1) for size in others)


def _may_be_infinite(factor: Value, settings: Settings) -> bool:
    """Weights times an infinity would sum to NaN. Variables may change, and are tried at zero,
    which is where a variance with no epsilon fails. Only vectors are watched for infinities."""
    if any(isinstance(node.op, Call) for node in in_order([factor])):
        return False

    def trial(leaf: Stored) -> Array:
        shape = [int(n) for n in leaf.layout.shape]
        is_matrix = is_float(leaf.layout.dtype) and sum(n > 1 for n in shape) > 1
        is_infinite = is_matrix or leaf.name in settings.infinite
        number = np.array(np.inf if is_infinite else 0, computed_as(leaf.layout.dtype))
        return np.broadcast_to(number, shape)

    return not np.isfinite(evaluate([factor], trial)[0]).all()


def fold_scales(graph: Graph, settings: Settings) -> Graph:
    known, users = known_before_the_run(graph), users_of(graph)
    affine: dict[Value, _Affine] = {}

    def rule(node: Node, operands: Sequence[Value]) -> Value | None:
        op, value = node.op, node.results[0]
        if value.dtype not in (float32, float64):
            return None  # scaled 16-bit weights would be rounded a second time
        is_convolution = isinstance(op, Call) and op.primitive is correlate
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
            if (
                isinstance(op, Reshape)
                and form.bias is None
                and isinstance(form.product.op, Matmul)
            ):
                if value.ndim and same(value.shape[-1], y.shape[-1]):
                    affine[value] = replace(form, axis=value.ndim - 1)
            elif isinstance(op, Map) and len(operands) == 2 and same_shape(y.shape, value.shape):
                other = operands[1 - position]
                if node.operands[1 - position] in known and _is_per_feature(other, y, form.axis):
                    if op.function == "multiply" and not _may_be_infinite(other, settings):
                        affine[value] = form.scaled(other)
                    elif op.function == "add" or (op.function == "subtract" and position == 0):
                        affine[value] = form.shifted(other if op.function == "add" else -other)
                    return affine[value].value(value) if value in affine else None
        return None

    return rewrite(graph, rule)
