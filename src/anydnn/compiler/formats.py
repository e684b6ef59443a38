"""Chooses the order in memory of every value's axes.

A kernel's result lies the way the kernel produces it, and other ops keep the order that they are
given. A convolution's features thus stay innermost through a whole network, with no reordering.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from anydnn.compiler.markers import Attend, Grown, Part, Redone, Weight
from anydnn.expr.index import product
from anydnn.expr.size import Shape, indices_of, same
from anydnn.graph.compute import Elementwise, Gather, Matmul, Reduce
from anydnn.graph.custom import Custom
from anydnn.graph.leaves import Stored
from anydnn.graph.movement import Arrange, Broadcast, Concat, Permute, Reshape, View, Window
from anydnn.graph.node import Node, Value
from anydnn.tensor.layout import Format


class _Preference(NamedTuple):
    firmness: int
    """0 if any order would do, 1 for data that happens to lie so, 2 for what a kernel needs."""
    order: Sequence[int]


def _reshaped(order: Sequence[int], source: Shape, target: Shape) -> list[int]:
    """Each run of axes that a reshape merges or splits stays where its fastest axis was."""
    old, new = indices_of(source), indices_of(target)
    places: list[int] = []
    start = 0
    for end in range(1, len(old) + 1):
        size, first = product(old[start:end]), len(places)
        stop = next(
            (s for s in range(first + 1, len(new) + 1) if product(new[first:s]) == size), None
        )
        if size != 1 and stop is not None:
            fastest = max(order.index(a) for a in range(start, end) if old[a] != 1)
            places += [fastest] * (stop - first)
            start = end
    places += [len(order)] * (len(new) - len(places))
    return sorted(range(len(new)), key=places.__getitem__)


def _widened(order: Sequence[int], rank: int) -> list[int]:
    added = rank - len(order)
    return [*range(added), *(axis + added for axis in order)]


def _preference(node: Node, value: Value, given: Sequence[_Preference]) -> _Preference:
    op, plain = node.op, range(value.ndim)
    if isinstance(op, Stored | Weight):
        return _Preference(1, op.layout.format.order)
    if isinstance(op, Grown):
        return _Preference(1, plain)
    if isinstance(op, Custom):
        return _Preference(2, op.outputs[value.position].format.order)
    if isinstance(op, Elementwise | Concat):
        # The operand that spans the most axes has the most to say about their order.
        spans = [sum(not same(size, 1) for size in x.shape) for x in node.operands]
        best = max(zip(spans, given, strict=True), key=lambda pair: (pair[0], pair[1].firmness))[1]
        firmness = best.firmness if len(best.order) == value.ndim else 0
        return _Preference(firmness, _widened(best.order, value.ndim))
    if not isinstance(op, View | Reduce | Gather | Redone):
        return _Preference(
            2 if isinstance(op, Matmul | Attend) else 1 if node.operands else 0, plain
        )
    (firmness, order), x = given[0], node.operands[0]
    match op:
        case Arrange() if not isinstance(op, Part):
            return _Preference(2, op.format.order)
        case Permute():
            order = [op.axes.index(axis) for axis in order]
        case Reshape():
            order = _reshaped(order, x.shape, value.shape)
        case Broadcast():
            firmness, order = min(firmness, int(x.ndim == value.ndim)), _widened(order, value.ndim)
        case Window():
            order = [axis for a in order for axis in ([x.ndim, a] if a == op.axis else [a])]
        case Gather():
            added = node.operands[1].ndim - 1
            runs = (
                range(a, a + added + 1) if a == op.axis else [a + added * (a > op.axis)]
                for a in order
            )
            order = [axis for run in runs for axis in run]
    return _Preference(firmness, order)


def choose_formats(nodes: Iterable[Node]) -> dict[Value, Format]:
    preferences: dict[Value, _Preference] = {}
    for node in nodes:
        given = [preferences[x] for x in node.operands]
        preferences.update((value, _preference(node, value, given)) for value in node.results)
    return {value: Format(tuple(preference.order)) for value, preference in preferences.items()}


def lie_alike(a: Format, b: Format, shape: Shape) -> bool:
    """Axes of size 1 may stand anywhere."""
    first, second = ([axis for axis in f.order if not same(shape[axis], 1)] for f in (a, b))
    return first == second and a.blocks == b.blocks
