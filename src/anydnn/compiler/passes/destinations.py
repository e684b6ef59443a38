"""Gives a node of its own to each value that must end up in a particular place."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from anydnn.compiler.markers import Delivery, Grown, KernelEnd, Part, is_written_in_parts
from anydnn.compiler.rewrite import ANCHORS, keeps_elements, rebuilt, rewrite, users_of
from anydnn.compiler.settings import Settings
from anydnn.graph.compute import Replace
from anydnn.graph.control import Cond, Loop
from anydnn.graph.custom import Custom
from anydnn.graph.leaves import Stored
from anydnn.graph.movement import Arrange, Concat
from anydnn.graph.node import Node, Value, labelled
from anydnn.graph.trace import Graph
from anydnn.tensor.layout import Format, Layout

_MOST_SELECTED_PARTS = 4
_LONGEST_EPILOGUE = 16


def _delivery(
    value: Value, layout: Layout | None = None, loops: frozenset[object] = frozenset()
) -> Value:
    layout = layout or Layout.plain(value.dtype, value.shape)
    with labelled(value.node.label):
        return Delivery(layout.format, layout.padding, loops=loops)(value)


def _next_state(
    value: Value, layout: Layout | None = None, loops: frozenset[object] = frozenset()
) -> Value:
    """Of one that replaces a slice, only the slice and its start are computed."""
    if not isinstance(value.op, Replace):
        return _delivery(value, layout, loops)
    x, *others = value.operands
    with labelled(value.node.label):
        return value.op(x, *(_delivery(y, loops=loops) for y in others))


def _ends_a_kernel(value: Value) -> bool:
    """Whether a kernel's epilogue can produce it, wherever it is to be written."""
    for _ in range(_LONGEST_EPILOGUE):
        if isinstance(value.op, (*ANCHORS, KernelEnd)):
            return True
        aligned = [x for x in value.operands if keeps_elements(value.node, x)]
        if not aligned:
            break
        value = aligned[0]
    return False


def mark_destinations(graph: Graph, settings: Settings) -> Graph:
    users = users_of(graph)

    def parts_of(node: Node, operands: Sequence[Value]) -> list[Value]:
        parts: list[Value] = []
        for old, new in zip(node.operands, operands, strict=True):
            is_shared_prefix = not parts and is_written_in_parts(new.node) and settings.optimize
            is_nested = new.op == node.op and (len(users[old]) == 1 or is_shared_prefix)
            parts += (
                [x.operands[0] if isinstance(x.op, Part) else x for x in new.operands]
                if is_nested
                else [new]
            )
        return parts

    def rule(node: Node, operands: Sequence[Value]) -> Value | Sequence[Value] | None:
        if isinstance(node.op, Loop):
            initial = [_delivery(x, loops=node.loops) for x in operands[: node.op.carried]]
            inside = node.loops | {node.op.loop}
            each_step = [_next_state(x, loops=inside) for x in operands[node.op.carried :]]
            return rebuilt(node, initial + each_step)
        if isinstance(node.op, Cond):
            return rebuilt(node, [_delivery(x, loops=node.loops) for x in operands])
        if isinstance(node.op, Custom):
            placed = [
                x if isinstance(x.op, Stored) and x.op.layout == layout else _delivery(x, layout)
                for x, layout in zip(operands, node.op.inputs, strict=True)
            ]
            return rebuilt(node, placed)
        if isinstance(node.op, Grown):
            inherited, *added = operands
            return node.op(inherited, *(Part(Format.row_major(x.ndim))(x) for x in added))
        if isinstance(node.op, Concat):
            parts = parts_of(node, operands)
            if len(parts) > _MOST_SELECTED_PARTS or all(map(_ends_a_kernel, parts)):
                parts = [Part(Format.row_major(x.ndim), loops=node.loops)(x) for x in parts]
            return node.op(*parts)
        return None

    delivered: set[Value] = set()

    def output(value: Value) -> Value:
        if isinstance(value.op, Grown) and value not in delivered:
            delivered.add(value)
            return value
        if isinstance(value.op, Arrange) and value.op.required:
            layout = Layout(value.dtype, value.shape, value.op.format, value.op.padding)
            return _delivery(value.operands[0], layout)
        return _delivery(value)

    graph = rewrite(graph, rule)
    return replace(
        graph,
        outputs={name: output(value) for name, value in graph.outputs.items()},
        updates={
            name: _next_state(value, graph.variables[name]) for name, value in graph.updates.items()
        },
        readings=[replace(reading, value=_delivery(reading.value)) for reading in graph.readings],
    )
