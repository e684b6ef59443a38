"""Has attention write its heads side by side, for a product that wants a plain matrix."""

from __future__ import annotations

from collections.abc import Sequence

from anydnn.compiler.formats import choose_formats
from anydnn.compiler.markers import Attend
from anydnn.compiler.rewrite import rebuilt, rewrite, users_of
from anydnn.compiler.settings import Settings
from anydnn.graph.movement import Arrange, Permute, Reshape
from anydnn.graph.node import Node, Value
from anydnn.graph.trace import Graph
from anydnn.tensor.dtype import float16
from anydnn.tensor.layout import Format


def join_heads(graph: Graph, settings: Settings) -> Graph:
    if not settings.product_needs(settings.precision or float16).plain_matrices:
        return graph
    users, formats = users_of(graph), choose_formats(graph.nodes())

    def is_attention_alone(x: Value) -> bool:
        """With a second user, it would be stored twice."""
        while len(users[x]) == 1 and isinstance(x.op, Permute | Reshape):
            x = x.operands[0]
        return len(users[x]) == 1 and isinstance(x.op, Attend)

    def rule(node: Node, operands: Sequence[Value]) -> Value | None:
        if not (isinstance(node.op, Permute) and is_attention_alone(node.operands[0])):
            return None
        (x,) = rebuilt(node, operands)
        is_merged = all(user and isinstance(user.op, Reshape) for user in users[node.results[0]])
        keeps_lines = formats[node.results[0]].order[-1] == x.ndim - 1
        return Arrange(Format.row_major(x.ndim))(x) if is_merged and keeps_lines else None

    return rewrite(graph, rule)
