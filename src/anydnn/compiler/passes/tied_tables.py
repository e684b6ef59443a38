"""Lets an embedding read its rows from the packed weights of the product that it is tied to."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import replace

from anydnn.compiler.passes.weights import weight_of
from anydnn.compiler.rewrite import known_before_the_run, rewrite
from anydnn.compiler.settings import Settings
from anydnn.expr.index import Coordinate, Index
from anydnn.graph import movement
from anydnn.graph.compute import Gather, Matmul
from anydnn.graph.movement import Arrange, At, Permute, Reshape
from anydnn.graph.node import Node, Value
from anydnn.graph.trace import Graph
from anydnn.kernels.layouts import packed_layout
from anydnn.kernels.template import Site, Workspace
from anydnn.program.parts import is_too_large
from anydnn.tensor.dtype import is_float
from anydnn.tensor.layout import Format

# Smaller weights are packed to suit the number of rows, and a second copy costs little.
_FEWEST_BYTES = 1 << 20


def _origin(x: Value, at: At) -> Hashable:
    """Which element of which tensor this one is."""
    while isinstance(op := x.op, Reshape | Permute):
        x, at = x.operands[0], op.source(at, x.operands[0].shape)
    return x.node, x.position, at


def _entry(rows: Value, row_axis: int) -> tuple[Index, Index]:
    """Any row of a table, and any of its features. They lie on the last two axes."""
    sizes = int(rows.shape[row_axis]), int(rows.shape[-3 - row_axis])
    return Coordinate("row", sizes[0]).index, Coordinate("feature", sizes[1]).index


def share_tied_tables(graph: Graph, settings: Settings) -> Graph:
    """Should the product come to want another layout, there are two copies, as without this."""
    known, tied = known_before_the_run(graph), dict[Hashable, Value]()

    def is_large(x: Value) -> bool:
        if x not in known or is_too_large([int(x.size)], x.dtype, settings.target.max_buffer_bytes):
            return False
        return is_float(x.dtype) and x.size * x.dtype.itemsize >= _FEWEST_BYTES

    for node in graph.nodes():
        if isinstance(node.op, Matmul) and is_large(b := node.operands[1]) and b.shape[0] == 1:
            row, feature = _entry(b, -1)
            tied[_origin(b, (0, feature, row))] = b

    def rule(node: Node, operands: Sequence[Value]) -> Value | None:
        if node.op != Gather(0) or node.results[0] in known:
            return None
        if (table := node.operands[0]).ndim != 2 or not is_large(table):
            return None
        if (b := tied.get(_origin(table, _entry(table, -2)))) is None:
            return None
        site = Site(settings.target, graph.scope, Workspace())
        layout = packed_layout(b.dtype, int(b.shape[1]), int(b.shape[2]), site)
        columns = Gather(2)(replace(weight_of(b), layout=layout)(), operands[1])
        rows = movement.move_axis(columns.reshape(columns.shape[1:]), 0, columns.ndim - 2)
        # A row lies scattered there, so it is fetched once for all its users.
        return Arrange(Format.row_major(rows.ndim), required=True)(rows)

    return rewrite(graph, rule) if tied else graph
