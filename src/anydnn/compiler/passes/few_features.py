"""A convolution into a few features, such as an image's three, which fill no vector or tile.

Each tap along the last axis becomes features of its own. An output is then the sum of one from
each, a dilation apart. Its terms are the convolution's own, so a NaN goes no further.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from operator import add

from anydnn.compiler.rewrite import is_call, rewrite
from anydnn.compiler.settings import Settings
from anydnn.expr.size import ceil_divide, count, same
from anydnn.graph import movement
from anydnn.graph.movement import Arrange
from anydnn.graph.node import Node, Value
from anydnn.graph.trace import Graph
from anydnn.ops.convolution import correlate
from anydnn.tensor.dtype import float32
from anydnn.tensor.layout import Format

_MOST_TAPS = 11
# Storing a number and reading it back takes about as long as this many steps of a product.
_STEPS_FOR_A_NUMBER = 4


def spread_few_features(graph: Graph, settings: Settings) -> Graph:
    if settings.kernels:
        return graph

    def rule(node: Node, operands: Sequence[Value]) -> Value | None:
        if not is_call(node.op, correlate):
            return None
        given, (x, weights) = node.op.arguments(operands), operands
        is_plain = given["groups"] == 1 and same(given["stride"][-1], 1) and x.dtype == float32
        needs = settings.product_needs(settings.precision_of(node.label) or x.dtype)
        if not (is_plain and isinstance(weights.size, int)):
            return None
        features, *others, taps = map(int, weights.shape)
        if taps == needs.shared_taps:
            return None
        width = needs.fewest_columns
        vectors, steps = ceil_divide(features * taps, width), count(others)
        cost = vectors * steps + features * taps * _STEPS_FOR_A_NUMBER
        if features >= width or taps > _MOST_TAPS or 3 * cost > 2 * taps * steps or not features:
            return None
        by_tap = movement.move_axis(weights, x.ndim - 1, 0).reshape(taps * features, *others, 1)
        by_tap = movement.pad_axis(by_tap, 0, 0, vectors * width - taps * features)
        parts = correlate.apply(given | {"weights": by_tap})
        parts = Arrange(Format.channels_last(x.ndim), required=True)(parts)
        length, gap = node.results[0].shape[-1], given["dilation"][-1]
        own = (movement.narrow(parts, 1, tap * features, features) for tap in range(taps))
        shifted = (movement.narrow(y, x.ndim - 1, tap * gap, length) for tap, y in enumerate(own))
        return reduce(add, shifted)

    return rewrite(graph, rule)
