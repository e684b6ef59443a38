"""Where only one token of a sequence is used, as a decoder uses its last and a classifier its
first, the products that lead up to it are computed for that token alone."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from anydnn.compiler.rewrite import rewrite
from anydnn.compiler.settings import Settings
from anydnn.expr import index
from anydnn.expr.index import Index
from anydnn.expr.size import index_of, indices_of, present, same
from anydnn.graph import movement
from anydnn.graph.compute import Cast, Map, Matmul, Reduce, Select
from anydnn.graph.movement import Permute, Reshape, Slice
from anydnn.graph.node import Node, Value, with_axis
from anydnn.graph.trace import Graph

_FEWEST_ON_A_GPU = 2**32
"""Fewer multiplications do not repay the launches that would part a chain."""


class _Need(NamedTuple):
    """An axis is so many `sequences` of this length, and one position of each is needed."""

    axis: int
    sequences: Index
    length: Index
    position: Index


def _before_reshape(need: _Need, value: Value, x: Value) -> _Need | None:
    shape = indices_of(x.shape)
    total = index.product(indices_of(value.shape[: need.axis + 1]))
    for axis, extent in enumerate(shape):
        sequences = index.divide_exactly(extent, need.length)
        if sequences is not None and index.product(shape[: axis + 1]) == total:
            return need._replace(axis=axis, sequences=sequences)
    return None


def _passed_on(node: Node, need: _Need) -> list[_Need | None] | None:
    """What it needs of each operand, with None for all of it. None if it cannot be narrowed."""
    op, value = node.op, node.results[0]
    if isinstance(op, Map | Select | Cast):
        axes = [(x, need.axis - value.ndim + x.ndim) for x in node.operands]
        own = [None if a < 0 or same(x.shape[a], 1) else need._replace(axis=a) for x, a in axes]
        sizes = (x.shape[n.axis] for x, n in zip(node.operands, own, strict=True) if n)
        if all(same(size, value.shape[need.axis]) for size in sizes):
            return own
    elif isinstance(op, Reduce) or (isinstance(op, Matmul) and need.axis == 1):
        return [need, *[None] * isinstance(op, Matmul)]
    elif isinstance(op, Permute):
        return [need._replace(axis=op.axes[need.axis])]
    elif isinstance(op, Reshape) and (earlier := _before_reshape(need, value, node.operands[0])):
        return [earlier]
    return None


def _narrowed_nodes(graph: Graph) -> dict[Node, tuple[_Need | None, list[_Need | None]]]:
    """Each with what is needed of it, and what it needs. A slice that asks is itself whole."""
    needs: dict[Value, _Need | None] = dict.fromkeys(graph.roots)
    found: dict[Node, tuple[_Need | None, list[_Need | None]]] = {}
    for node in reversed(graph.nodes()):
        op, need = node.op, needs.get(node.results[0])
        own = _passed_on(node, need) if need and not node.loops else None
        if own:
            found[node] = need, own
        elif isinstance(op, Slice) and same(op.size, 1) and not node.loops:
            length = index_of(node.operands[0].shape[op.axis])
            if length != 1:
                own = [_Need(op.axis, 1, length, index_of(op.start))]
                found[node] = None, own
        for x, asked in zip(node.operands, own or [None] * len(node.operands), strict=True):
            needs[x] = asked if needs.get(x, asked) == asked else None
    return found


def narrow_to_one_token(graph: Graph, settings: Settings) -> Graph:
    narrowed, size = _narrowed_nodes(graph), graph.scope.size
    products = {node: need for node, (need, _) in narrowed.items() if isinstance(node.op, Matmul)}
    is_fixed = all(need and isinstance(need.length, int) for need in products.values())
    terms = sum(present(x.results[0].size * x.operands[0].shape[2]) for x in products)
    if not products or (is_fixed and settings.target.kind == "gpu" and terms < _FEWEST_ON_A_GPU):
        return graph

    def taken(old: Value, x: Value, need: _Need | None) -> Value:
        if need is None or narrowed.get(old.node, (None,))[0]:
            return x
        axis, (sequences, length, position) = need.axis, map(size, need[1:])
        apart = movement.reshape(x, with_axis(x.shape, axis, sequences, length))
        one = movement.narrow(apart, axis + 1, position, 1)
        return movement.reshape(one, with_axis(x.shape, axis, sequences))

    def rule(node: Node, operands: Sequence[Value]) -> Value | None:
        if node not in narrowed:
            return None
        need, own = narrowed[node]
        first, *others = map(taken, node.operands, operands, own)
        if need is None:
            return first
        if isinstance(node.op, Reshape):
            return movement.reshape(
                first, with_axis(node.op.shape, need.axis, size(need.sequences))
            )
        return node.op.apply(first, *others)[0]

    return rewrite(graph, rule)
