"""Leaves a `Replace` only where it gives the next state of its own operand: of a variable, or of
what a loop carries. The State step writes those in place. Every other reader selects."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from anydnn.compiler.rewrite import rebuilt, rewrite
from anydnn.compiler.settings import Settings
from anydnn.graph.compute import Replace
from anydnn.graph.control import Carried, Loop
from anydnn.graph.leaves import Variable
from anydnn.graph.node import Node, Op, Value
from anydnn.graph.trace import Graph


def _replaced_in(value: Value) -> Op | None:
    return value.operands[0].op if isinstance(value.op, Replace) else None


def lower_replacements(graph: Graph, settings: Settings) -> Graph:
    if not any(isinstance(node.op, Replace) for node in graph.nodes()):
        return graph
    kept: dict[Value, Value] = {}

    def rule(node: Node, operands: Sequence[Value]) -> Value | Sequence[Value] | None:
        if isinstance(op := node.op, Replace):
            (kept[node.results[0]],) = rebuilt(node, operands)
            return op.selected(*operands)
        if not isinstance(op, Loop):
            return None
        operands = list(operands)
        for place, following in enumerate(op.split(node.operands)[1]):
            x = _replaced_in(following)
            if isinstance(x, Carried) and x.loop is op.loop and x.position == place + 1:
                operands[op.carried + place] = kept[following]
        return rebuilt(node, operands)

    lowered = rewrite(graph, rule)
    in_place = {
        name: kept[value]
        for name, value in graph.updates.items()
        if isinstance(x := _replaced_in(value), Variable) and x.name == name
    }
    return replace(lowered, updates={**lowered.updates, **in_place})
