"""Lets a tensor-core product's epilogue start the sums over its rows, which saves a pass over them.

Batch norm's statistics are such sums, and so are the gradients of biases, scales and shifts. Each
is cut into sums over blocks of rows, which a tile holds whole, and a small sum over the blocks.
"""

from __future__ import annotations

from collections.abc import Sequence

from anydnn.compiler.formats import choose_formats
from anydnn.compiler.rewrite import is_call, keeps_elements, rewrite
from anydnn.compiler.settings import Settings
from anydnn.expr.size import same
from anydnn.graph import movement
from anydnn.graph.compute import Matmul, Reduce
from anydnn.graph.leaves import constant
from anydnn.graph.node import Node, Value, in_order
from anydnn.graph.trace import Graph
from anydnn.kernels.problems import block_rows
from anydnn.ops.convolution import correlate
from anydnn.ops.normalization import rough_mean
from anydnn.tensor.dtype import float32

_FEWEST_ROWS = 512


def _epilogue_behind(x: Value) -> list[Node]:
    return in_order([x], lambda node: [y for y in node.operands if keeps_elements(node, y)])


def drop_centres(graph: Graph, settings: Settings) -> Graph:
    """A product's result is about to lose more in its rounding than uncentred moments would."""

    def rule(node: Node, operands: Sequence[Value]) -> Value | None:
        if not (is_call(node.op, rough_mean) and settings.sums_in_epilogues(node.label)):
            return None
        behind, centre = _epilogue_behind(node.operands[0]), node.results[0]
        if centre.dtype == float32 and any(is_call(other.op, correlate) for other in behind):
            return movement.broadcast(constant(0, centre.dtype), centre.shape)
        return None

    return rewrite(graph, rule) if settings.precision else graph


def split_column_sums(graph: Graph, settings: Settings) -> Graph:
    if not settings.sums_in_epilogues(None):
        return graph
    nodes = graph.nodes()
    places, formats = {node: place for place, node in enumerate(nodes)}, choose_formats(nodes)

    def ends_a_product(x: Value, columns: int) -> bool:
        behind = _epilogue_behind(x)
        products = (node for node in behind if isinstance(node.op, Matmul))
        product = max(products, key=places.__getitem__, default=None)
        if product is None or not all(map(same, product.results[0].shape[::2], (1, columns))):
            return False
        others = (
            y for n in behind for y in n.operands if not keeps_elements(n, y) and n is not product
        )
        return product not in in_order(
            others, lambda n: n.operands if places[n] > places[product] else ()
        )

    def rule(node: Node, operands: Sequence[Value]) -> Value | None:
        if not (isinstance(node.op, Reduce) and node.op.combine == "add"):
            return None
        (x,), sums = node.operands, node.results[0]
        if not (isinstance(x.size, int) and isinstance(sums.size, int) and x.dtype == float32):
            return None
        order = formats[x].order
        *slower, fastest = [axis for axis in order if x.shape[axis] != 1]
        rows = block_rows(height := x.size // sums.size)
        if sorted(slower) != list(node.op.axes) or not rows or height < _FEWEST_ROWS:
            return None
        if not ends_a_product(x, int(x.shape[fastest])):
            return None
        matrix = movement.reshape(
            movement.permute(operands[0], order), (height // rows, rows, sums.size)
        )
        return movement.reshape(Reduce("add", (0,))(Reduce("add", (1,))(matrix)), sums.shape)

    return rewrite(graph, rule)
