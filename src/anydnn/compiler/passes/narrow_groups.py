"""Joins a convolution's narrow groups, until they fill the tiles of matrix units or a CPU's vector.

The weights become blocks on a diagonal. Their zeros cost nothing that would not be wasted anyway,
but they carry a NaN or an infinity into other groups. So an output that is not finite is computed
again, from its own group alone.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from anydnn.compiler.markers import Redone
from anydnn.compiler.rewrite import MOST_GROWTH, is_call, rewrite
from anydnn.compiler.settings import Settings
from anydnn.graph import movement
from anydnn.graph.node import Node, Value
from anydnn.graph.trace import Graph
from anydnn.ops import spatial
from anydnn.ops.convolution import correlate, correlate_with_gradient
from anydnn.tensor.dtype import float32

_COLUMNS = 64


def _on_a_diagonal(weights: Value, joined: int, width: int) -> Value:
    """Each group's `width` outputs get zeros for the inputs of the groups that it is joined to.

    With `joined` blocks of zeros after each, and cut into rows of `joined`, blocks move one along.
    """
    features, depth, *taps = weights.shape
    bundles, block = features // (joined * width), (width, depth, *taps)
    spaced = weights.reshape(bundles, joined, 1, *block)
    while (length := int(spaced.shape[2])) <= joined:
        spaced = movement.pad_axis(spaced, 2, 0, min(MOST_GROWTH * length, joined + 1) - length)
    line = spaced.reshape(bundles, joined * (joined + 1), *block)
    square = movement.narrow(line, 1, 0, joined * joined).reshape(bundles, joined, joined, *block)
    return movement.move_axis(square, 3, 2).reshape(features, joined * depth, *taps)


def _forward(given: dict[str, Any], joined: int) -> Value:
    x, weights, groups = given["x"], given["weights"], given["groups"]
    (features, depth, *taps), rank = weights.shape, x.ndim - 2
    wide = _on_a_diagonal(weights, joined, features // groups)
    y = correlate.apply(given | {"weights": wide, "groups": groups // joined})
    geometry = given["stride"], given["dilation"], given["padding"]
    patches = spatial.windows(spatial.channels_last(x), taps, *geometry)
    batch, _, *rest = patches.shape
    by_group = patches.reshape(batch, groups, 1, depth, *rest)
    own = movement.broadcast(by_group, (batch, groups, features // groups, depth, *rest))
    inputs = movement.move_axis(own.reshape(batch, features, depth, *rest), 2, 2 + rank)
    return Redone()(y, inputs, weights.reshape(features, *[1] * rank, depth, *taps))


def _of_weights(given: dict[str, Any], joined: int) -> Value:
    """The blocks on the diagonal, which meet no other group."""
    wide = correlate_with_gradient.apply(given | {"groups": given["groups"] // joined})
    features, depths, *taps = wide.shape
    bundles, width, depth = given["groups"] // joined, features // given["groups"], depths // joined
    square = movement.move_axis(wide.reshape(bundles, joined, width, joined, depth, *taps), 3, 2)
    line = square.reshape(bundles, joined * joined, width, depth, *taps)
    return movement.narrow(line, 1, 0, joined, joined + 1).reshape(features, depth, *taps)


def _columns(node: Node, weights: Value, settings: Settings) -> int:
    """How many a product computes, however few it needs."""
    if settings.wants_stored_factors(node.label, weights.dtype):
        return _COLUMNS
    target = settings.target
    return target.vector_width if target.kind == "cpu" and weights.dtype == float32 else 1


def join_narrow_groups(graph: Graph, settings: Settings) -> Graph:
    def rule(node: Node, operands: Sequence[Value]) -> Value | None:
        op = node.op
        if not is_call(op, correlate, correlate_with_gradient):
            return None
        given, is_forward = op.arguments(operands), op.primitive is correlate
        weights, groups = operands[1] if is_forward else node.results[0], given["groups"]
        if groups == 1 or not isinstance(weights.size, int) or weights.shape[1] == 1:
            return None
        widest = max(int(weights.shape[0]) // groups, int(weights.shape[1]), 1)
        most = max(_columns(node, weights, settings) // widest, 1)
        joined = max(n for n in range(1, most + 1) if groups % n == 0)
        return (_forward if is_forward else _of_weights)(given, joined) if joined > 1 else None

    return rewrite(graph, rule)
