"""Lets a concatenation lie at the start of a longer one, as each of a dense block's does. Every
part is then written once, and not into each concatenation that follows it."""

from __future__ import annotations

from collections.abc import Container, Iterable

from anydnn.compiler.homes import Buffers
from anydnn.compiler.markers import is_written_in_parts
from anydnn.graph.movement import Concat
from anydnn.graph.node import Node, Value


def longer_concatenations(
    nodes: Iterable[Node], buffers: Buffers, pinned: Container[Value]
) -> dict[Value, Value]:
    """For each that has one, the next that starts with all its parts. None is `pinned`."""
    longer: dict[Value, Value] = {}
    latest: dict[tuple[object, ...], Node] = {}
    for node in nodes:
        value = node.results[0]
        if type(node.op) is not Concat or not is_written_in_parts(node) or value in pinned:
            continue
        kind = node.op, buffers.types[value], buffers.formats[value], _parts(node)[0]
        if shorter := latest.get(kind):
            count = len(shorter.operands)
            if _parts(node)[:count] != _parts(shorter):
                continue
            longer[shorter.results[0]] = value
        latest[kind] = node
    return longer


def _parts(node: Node) -> list[tuple[Node, int]]:
    """In a form that can be compared."""
    return [(x.operands[0].node, x.operands[0].position) for x in node.operands]
