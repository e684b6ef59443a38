"""Computes in float32 what a graph declares in 16 bits, where those would spoil it."""

from __future__ import annotations

from collections.abc import Container, Sequence
from dataclasses import replace

from anydnn.compiler.delicacy import Delicacy, factors, has_halves
from anydnn.compiler.passes.expand import expand_primitives, expand_whole_primitives
from anydnn.compiler.rewrite import rebuilt, rewrite
from anydnn.compiler.settings import Settings
from anydnn.graph.compute import (
    Bitcast,
    Cast,
    Elementwise,
    Gather,
    Map,
    Matmul,
    Reduce,
    Replace,
    Scan,
    Scatter,
    Select,
    cast,
)
from anydnn.graph.control import Carried, Cond, Loop
from anydnn.graph.leaves import Iota
from anydnn.graph.movement import Concat, View
from anydnn.graph.node import Node, Value, in_order
from anydnn.graph.trace import Graph
from anydnn.target import Target
from anydnn.tensor.dtype import HALVES, computed_as, float16, float32


def _retyped(graph: Graph, chosen: Container[Value], products: Container[Node]) -> Graph:
    """Each chosen 16-bit value gets a float32 twin, which all arithmetic on it then reads."""
    twins: dict[Value, Value] = {}

    def rule(node: Node, operands: Sequence[Value]) -> Sequence[Value]:
        op, value = node.op, node.results[0]
        best = [twins.get(old, new) for old, new in zip(node.operands, operands, strict=True)]
        is_moved = isinstance(op, View | Gather) and node.operands[0] in twins
        is_wanted = value.dtype in HALVES and (value in chosen or is_moved or node in products)
        if isinstance(op, Loop | Cond):
            return through_control(node, operands, best)
        if isinstance(op, Elementwise) and not isinstance(op, Bitcast):
            operands = best
        results = rebuilt(node, operands)
        if not is_wanted:
            return results
        wide = [cast(x, computed_as(x.dtype)) for x in best]
        if isinstance(op, Map | Select | Iota | Carried):
            twins[value] = replace(op, dtype=float32)(*best)
        elif isinstance(op, Cast):
            twins[value] = cast(best[0], float32)
        elif node in products:
            (twins[value],) = (Matmul(float32) if isinstance(op, Matmul) else op).apply(*wide)
        elif not (is_moved or isinstance(op, Concat | Reduce | Replace | Scan | Scatter)):
            twins[value] = cast(results[0], float32)
            return results
        else:
            (twins[value],) = op.apply(*wide)
        return results if isinstance(op, View | Cast) else [cast(twins[value], value.dtype)]

    def through_control(node: Node, operands: Sequence[Value], best: list[Value]) -> list[Value]:
        given = [
            cast(wide, computed_as(wide.dtype)) if (node, position) in entrances else plain
            for position, (plain, wide) in enumerate(zip(operands, best, strict=True))
        ]
        pairs = list(zip(node.results, node.op.apply(*given), strict=True))
        twins.update((old, new) for old, new in pairs if old.dtype != new.dtype)
        return [cast(new, old.dtype) for old, new in pairs]

    entrances = {
        (node, position)
        for node in graph.nodes()
        if isinstance(node.op, Loop | Cond)
        for position, result in _exits(node)
        if result in chosen
    }
    return rewrite(graph, rule)


def _exits(node: Node) -> list[tuple[int, Value]]:
    """The result that each operand of a loop or a branch becomes."""
    if isinstance(node.op, Loop):
        return list(enumerate([*node.results[: node.op.carried], *node.results]))
    return list(enumerate(node.results * 2, 1))


def _with_whole_slots(values: set[Value], delicacy: Delicacy) -> set[Value]:
    """What a loop carries has one type, on every step and after the last."""
    whole = set(values)
    for entering, leaving in delicacy.slots:
        if not values.isdisjoint([*entering, *leaving]):
            whole.update(leaving)
    return whole


def keep_delicate_values_wide(graph: Graph, settings: Settings) -> tuple[Graph, Settings]:
    """The settings then leave the products among them in float32, unless a kernel is forced."""
    if not (settings.precision or settings.tf32 or has_halves(graph.nodes())):
        return graph, settings
    delicacy = Delicacy(graph)
    products = delicacy.products | {
        node
        for node in delicacy.outsized_products
        if float16 in (settings.precision, node.results[0].dtype)
    }
    products = {node for node in products if not settings.forces_product(node.label)}
    graph = _retyped(graph, _with_whole_slots(delicacy.values, delicacy), products)
    ids = frozenset(node.label.id for node in products if node.label)
    return graph, replace(settings, wide_products=ids)


def computed_wide(graph: Graph) -> Graph:
    """For the reference, which must not share a wrong guess at what is delicate: nothing is
    rounded on its way to more arithmetic, but by a cast that is undone at once."""
    if not has_halves(in_order(graph.roots, lambda node: node.expansion or node.operands)):
        return graph
    anywhere = Settings(Target())
    graph = expand_whole_primitives(expand_primitives(graph, anywhere), anywhere)
    delicacy = Delicacy(graph)
    casts = {x for x in delicacy.computed_on if isinstance(x.op, Cast)}
    for node in delicacy.nodes:
        if isinstance(node.op, Cast) or node.results[0].dtype.kind == "b":
            casts.difference_update(node.operands)
    products = set(filter(factors, delicacy.nodes))
    graph = _retyped(graph, _with_whole_slots(delicacy.values | casts, delicacy), products)
    return expand_whole_primitives(graph, anywhere)
