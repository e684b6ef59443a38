"""Unpacks a matrix once, before a loop whose every step would do so, as a chunked loss's steps do.

A loop with several such matrices is left alone, since they would all take room at once.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from anydnn.compiler.rewrite import base_of, decoded_weights, rebuilt, rewrite, through_views
from anydnn.compiler.settings import Settings
from anydnn.expr.size import present
from anydnn.graph.compute import Matmul
from anydnn.graph.movement import Arrange
from anydnn.graph.node import Node, Value
from anydnn.graph.trace import Graph
from anydnn.kernels.gemm import has_room_to_unpack
from anydnn.tensor.layout import Format

_MANY_ROWS = 256


def unpack_before_loops(graph: Graph, settings: Settings) -> Graph:
    nodes = graph.nodes()
    decoded = decoded_weights(nodes)
    by_loop: dict[object, list[Node]] = defaultdict(list)
    for node in nodes:
        if isinstance(node.op, Matmul) and node.operands[1] in decoded:
            for loop in node.loops:
                by_loop[loop].append(node)

    def gains(node: Node) -> bool:
        x, weights = node.operands
        (batch, m, k), n = map(present, x.shape), present(weights.shape[2])
        return (
            not weights.node.loops
            and batch == 1
            and m >= _MANY_ROWS
            and has_room_to_unpack(m, n, k)
            and 2 * present(base_of(weights).size) < settings.target.max_buffer_bytes
            and settings.wants_stored_factors(node.label, weights.dtype)
        )

    refused = {
        node
        for products in by_loop.values()
        if len({base_of(x.operands[1]) for x in products}) > 1 or not all(map(gains, products))
        for node in products
    }
    chosen = {node for products in by_loop.values() for node in products} - refused
    unpacked: dict[Value, Value] = {}

    def rule(node: Node, operands: Sequence[Value]) -> Value | None:
        if node not in chosen:
            return None
        x, weights = operands
        if (base := base_of(weights)) not in unpacked:
            unpacked[base] = Arrange(Format.row_major(base.ndim), required=True)(base)
        return rebuilt(node, [x, through_views(weights, unpacked[base])])[0]

    return rewrite(graph, rule) if chosen else graph
