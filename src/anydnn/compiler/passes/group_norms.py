"""Keeps a group norm in the shape of its images, whose features lie innermost.

Exporters reshape to (batch, groups, the rest), where a row is spread thinly over the whole image.
Here each feature is summed over the pixels instead, and then each group over its features.
"""

from __future__ import annotations

from collections.abc import Sequence

from anydnn.compiler.formats import choose_formats
from anydnn.compiler.rewrite import rewrite
from anydnn.compiler.settings import Settings
from anydnn.expr.size import Shape, count, present, same, same_shape
from anydnn.graph import compute, movement
from anydnn.graph.compute import Elementwise, Reduce
from anydnn.graph.movement import Arrange, Broadcast, Reshape
from anydnn.graph.node import Node, Value
from anydnn.graph.trace import Graph
from anydnn.ops.spatial import channels_last
from anydnn.tensor.dtype import float32
from anydnn.tensor.layout import Format

_FEWEST_ON_A_GPU = 2**22
"""Fewer elements do not repay the further launches."""


def _sums_groups(node: Node) -> bool:
    if not isinstance(node.op, Reduce) or (x := node.operands[0]).dtype != float32:
        return False
    return x.ndim > 2 and node.op == Reduce("add", tuple(range(2, x.ndim)))


def _is_grouped(x: Value) -> bool:
    """Whether it is a reshape that cuts the features into groups."""
    if not isinstance(x.op, Reshape) or (images := x.operands[0]).ndim < 3:
        return False
    groups, features = x.shape[1], images.shape[1]
    if not (isinstance(groups, int) and isinstance(features, int) and 0 < groups < features):
        return False
    return features % groups == 0 and same(x.shape[0], images.shape[0])


def _for_images(x: Value, grouped: Shape, images: Shape) -> Value | None:
    """An operand of a grouped value, as an operand of the images."""
    if same(x.size, 1):
        return x.reshape(())
    x, (_, features, *pixels) = x.reshape(*[1] * (len(grouped) - x.ndim), *x.shape), images
    if same_shape(x.shape, grouped):
        return channels_last(x.reshape(images))
    depth = features // grouped[1]
    has_features = len(grouped) > 3 and same_shape(x.shape[2:3] + grouped[2:3], (depth, depth))
    if not same(count(x.shape[2 + has_features :]), 1):
        return None
    batch = x.shape[0]
    each = movement.broadcast(x.reshape(*x.shape[:2], x.shape[2]), (batch, grouped[1], depth))
    stored = Arrange(Format.row_major(2), required=True)(each.reshape(batch, features))
    return stored.reshape(batch, features, *[1] * len(pixels))


def keep_groups_in_images(graph: Graph, settings: Settings) -> Graph:
    summed = {node.operands[0] for node in graph.nodes() if _sums_groups(node)}
    fewest = _FEWEST_ON_A_GPU * (settings.target.kind == "gpu")
    if not (starts := {x for x in summed if _is_grouped(x) and present(x.size) >= fewest}):
        return graph
    formats = choose_formats(graph.nodes())

    def has_features_last(x: Value) -> bool:
        """Repeating pixels, as a Resize does, hides the order of what is repeated."""
        while formats[x].order[-1:] != (1,) and isinstance(x.op, Reshape | Broadcast):
            x = x.operands[0]
        return formats[x].order[-1:] == (1,)

    shapes = {x: x.operands[0].shape for x in starts if has_features_last(x.operands[0])}

    def rule(node: Node, operands: Sequence[Value]) -> Value | None:
        value, given = node.results[0], next((x for x in node.operands if x in shapes), None)
        if given is None:
            return None
        images = shapes[given]
        if _sums_groups(node):
            sums = compute.reduce(
                "add", channels_last(operands[0].reshape(images)), range(2, len(images))
            )
            by_group = sums.reshape(*given.shape[:2], images[1] // given.shape[1])
            return compute.reduce("add", by_group, [2]).reshape(value.shape)
        if not (isinstance(node.op, Elementwise) and same_shape(value.shape, given.shape)):
            return None
        parts = [y for x in operands if (y := _for_images(x, given.shape, images)) is not None]
        if len(parts) < len(operands):
            return None
        shapes[value] = images
        return node.op(*parts).reshape(value.shape)

    return rewrite(graph, rule)
