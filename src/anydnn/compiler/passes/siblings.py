"""Makes one product of several that share their input and are then cut into heads: Q, K and V."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from anydnn.compiler.rewrite import known_before_the_run, rewrite, users_of
from anydnn.compiler.settings import Settings
from anydnn.expr.size import same, same_shape
from anydnn.graph.compute import Map, Matmul
from anydnn.graph.leaves import constant
from anydnn.graph.movement import Concat, Permute, Reshape, reshape, split
from anydnn.graph.node import Node, Value, labelled
from anydnn.graph.trace import Graph

_VECTOR = 16


@dataclass(eq=False)
class _Projection:
    product: Value
    bias: Value | None
    end: Value


def _merged(family: Sequence[_Projection], x: Value, *others: Value) -> list[Value]:
    """Each one's columns of one product. After `x` come all their weights, and then the biases."""
    weights, biases, first = others[: len(family)], iter(others[len(family) :]), family[0].product
    widths = [int(p.product.shape[2]) for p in family]
    with labelled(first.node.label):
        y = Matmul(first.dtype)(x, Concat(2)(*weights))
    if any(p.bias is not None for p in family):
        rows = (
            constant(np.zeros(n), y.dtype) if p.bias is None else reshape(next(biases), [n])
            for p, n in zip(family, widths, strict=True)
        )
        y = y + Concat(0)(*rows)
    return split(y, 2, widths)


def merge_sibling_products(graph: Graph, settings: Settings) -> Graph:
    users, known = users_of(graph), known_before_the_run(graph)

    def after_reshapes(x: Value) -> tuple[Value, Node | None]:
        """The last of a chain of reshapes, and its only user."""
        while len(users[x]) == 1 and (user := users[x][0]) and isinstance(user.op, Reshape):
            x = user.results[0]
        return x, users[x][0] if len(users[x]) == 1 else None

    def projection(product: Value) -> _Projection | None:
        found, columns = _Projection(product, None, product), product.shape[2]
        x, user = after_reshapes(product)
        if user and user.op == Map("add", x.dtype) and same_shape(user.results[0].shape, x.shape):
            bias = user.operands[user.operands[0] is x]
            is_by_column = all(same(n, columns) for n in (bias.size, *bias.shape[-1:], x.shape[-1]))
            if bias in known and is_by_column and bias.dtype == product.dtype:
                found = _Projection(product, bias, user.results[0])
                _, user = after_reshapes(found.end)
        # Any other use could have been an epilogue, which cannot follow a slice.
        if not (user and isinstance(user.op, Permute)) or columns % _VECTOR:
            return None
        # A convolution's result is permuted too, but with its columns whole.
        return None if same(user.operands[0].shape[-1], columns) else found

    families: dict[Hashable, list[_Projection]] = defaultdict(list)
    for node in graph.nodes():
        is_linear = isinstance(node.op, Matmul) and node.operands[1] in known
        if node.label and node.label.id in settings.kernels:
            continue  # a kernel is forced on this product alone
        if is_linear and node.results[0] not in known and (found := projection(node.results[0])):
            x = node.operands[0]
            precisions = map(settings.precision_of, (node.label, found.end.node.label))
            types = node.operands[1].dtype, found.product.dtype
            families[x.node, x.position, *types, *precisions].append(found)
    family_of = {
        p.end.node: family for family in families.values() if len(family) > 1 for p in family
    }
    if not family_of:
        return graph
    merged: dict[_Projection, Value] = {}

    def needs(node: Node) -> Sequence[Value]:
        if not (family := family_of.get(node)):
            return node.operands
        weights = [p.product.operands[1] for p in family]
        biases = [p.bias for p in family if p.bias is not None]
        return [family[0].product.operands[0], *weights, *biases]

    def rule(node: Node, operands: Sequence[Value]) -> Value | None:
        if not (family := family_of.get(node)):
            return None
        if family[0] not in merged:
            merged.update(zip(family, _merged(family, *operands), strict=True))
        own = next(p for p in family if p.end.node is node)
        return reshape(merged[own], own.end.shape)

    return rewrite(graph, rule, needs)
