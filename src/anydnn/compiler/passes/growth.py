"""Finds the outputs that are an input with more added, so that only what is added is written."""

from __future__ import annotations

from collections.abc import Sequence

from anydnn.compiler.markers import Grown, Inherited
from anydnn.compiler.rewrite import rewrite
from anydnn.compiler.settings import Settings
from anydnn.expr.index import Atom, Index, Symbol, ceil_divide, substitute
from anydnn.expr.size import Guard, index_of, present
from anydnn.graph.leaves import Input
from anydnn.graph.movement import Concat
from anydnn.graph.node import Node, Value
from anydnn.graph.trace import Graph
from anydnn.program.growth import Growth
from anydnn.tensor.layout import LINE_MULTIPLE


def _extends_an_input(value: Value) -> bool:
    """One whose length may change: any other is better off with no gaps."""
    if type(value.op) is not Concat or len(value.operands) < 2:
        return False
    first = value.operands[0]
    is_plain_input = isinstance(first.op, Input) and first.op.layout.is_plain
    return is_plain_input and not isinstance(first.shape[value.op.axis], int)


def grow_outputs(graph: Graph, settings: Settings) -> Graph:
    """Those that grow alike share a capacity, and so their kernels' sources."""
    chosen = {x.node for x in graph.outputs.values() if _extends_an_input(x)}
    symbols: dict[object, str] = {}

    def rule(node: Node, operands: Sequence[Value]) -> Value | None:
        if node not in chosen:
            return None
        first = operands[0].op
        assert isinstance(node.op, Concat) and isinstance(first, Input)
        axis, shape = node.op.axis, node.results[0].shape
        unit = LINE_MULTIPLE if axis == len(shape) - 1 else 1
        alike = axis, unit, index_of(first.layout.shape[axis]), index_of(shape[axis])
        name = symbols.setdefault(alike, f"capacity {len(symbols)}")
        units = graph.scope.symbol(name, -(-present(shape[axis]) // unit), lowest=0)
        inherited = Inherited(first.name, first.layout)()
        return Grown(axis, name, unit, units * unit - shape[axis])(inherited, *operands[1:])

    return rewrite(graph, rule) if chosen else graph


def growths_of(graph: Graph) -> tuple[Growth, ...]:
    growths: dict[str, Growth] = {}
    for name, value in graph.outputs.items():
        if isinstance(op := value.op, Grown):
            first = value.operands[0]
            assert isinstance(first.op, Inherited)
            kept, length = (index_of(x.shape[op.axis]) for x in (first, value))
            known = growths[op.capacity].sources if op.capacity in growths else {}
            sources = {**known, name: first.op.name}
            growths[op.capacity] = Growth(sources, op.axis, kept, length, op.capacity, op.unit)
    return tuple(growths.values())


def without_capacities(guard: Guard, growths: Sequence[Growth]) -> Guard:
    """A program is chosen before its capacities are. Only the width of indices depends on those,
    and spare room never changes it."""
    least: dict[Atom, Index] = {
        Symbol(x.capacity, 0): ceil_divide(x.length, x.unit) for x in growths
    }
    return Guard(substitute(guard.left, least), guard.relation, substitute(guard.right, least))
