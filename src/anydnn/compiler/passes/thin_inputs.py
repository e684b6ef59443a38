"""Makes a convolution over few features, such as an image's three, load whole vectors.

In channels-last a window's last axis and the features form one contiguous run. The input is stored
once with its padding, and zero weights round that run up to a multiple of the vector width. The
pixels under those are blanked as they are loaded, since an infinity times zero would be NaN. A
product that reads runs where they lie needs only the padding.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import product

from anydnn.compiler.markers import Blanked
from anydnn.compiler.rewrite import is_call, rewrite
from anydnn.compiler.settings import Settings
from anydnn.expr.size import ceil_divide
from anydnn.graph import movement
from anydnn.graph.compute import Matmul
from anydnn.graph.movement import Arrange
from anydnn.graph.node import Node, Value
from anydnn.graph.trace import Graph
from anydnn.ops.convolution import correlate, correlate_with_gradient, from_pixel_matrix
from anydnn.tensor.layout import Format, Padding


def _extras(
    features: int, taps: int, stride: int, is_dense: bool, width: int, aligned: bool
) -> tuple[int, int]:
    """The fewest features and taps to add."""
    fitting = (
        (f, t)
        for f, t in product(range(width), range(width if is_dense else 1))
        if (features + f) * (taps + t if is_dense else 1) % width == 0
        and (not aligned or (features + f) * stride % width == 0)
    )
    return min(fitting, key=lambda extra: ((features + extra[0]) * (taps + extra[1]), extra[1]))


def _padded_input(
    x: Value, padding: Padding, extra_features: int, extra_taps: int, width: int
) -> Value:
    *outer, (lower, upper) = padding
    line = x.shape[-1] + lower + upper + extra_taps
    # Each line of pixels must start on a whole vector too.
    multiple = width // math.gcd(width, int(x.shape[1]) + extra_features)
    spare = ceil_divide(line, multiple) * multiple - line
    x = movement.pad(x, [(0, 0), (0, extra_features), *outer, (lower, upper + extra_taps + spare)])
    x = Arrange(Format.channels_last(x.ndim), required=True)(x)
    return movement.narrow(x, x.ndim - 1, 0, line)


def _blanking(convolution: Value, real: int, extra: int) -> Value:
    """Its product, with the last elements of each run of the windows blanked."""
    (result,) = convolution.node.expansion
    while not isinstance(result.op, Matmul):
        (result,) = result.operands
    patches, weights = result.operands
    runs = patches.reshape(*patches.shape[:2], patches.shape[2] // (real + extra), real + extra)
    product = result.op(Blanked(real)(runs).reshape(patches.shape), weights)
    return from_pixel_matrix(product, convolution.shape)


def widen_thin_inputs(graph: Graph, settings: Settings) -> Graph:
    def rule(node: Node, operands: Sequence[Value]) -> Value | None:
        if not is_call(node.op, correlate, correlate_with_gradient):
            return None
        given, x = node.op.arguments(operands), operands[0]
        is_forward = node.op.primitive is correlate
        _, features, *outer_taps, taps = (operands[1] if is_forward else node.results[0]).shape
        needs = settings.product_needs(settings.precision or x.dtype)
        stride, width = given["stride"][-1], needs.load_width
        if not (isinstance(features, int) and isinstance(taps, int) and isinstance(stride, int)):
            return None
        if given["groups"] != 1 or features % width == 0 or features > 2 * width:
            return None
        is_dense = given["dilation"][-1] == 1 and taps > 1
        extra_features, extra_taps = _extras(
            features, taps, stride, is_dense, width, needs.aligned_loads
        )
        run = features * (taps if is_dense else 1)
        if is_forward and needs.shortest_run and run >= needs.shortest_run:
            extra_features, extra_taps, width = 0, 0, 1
        given["x"] = _padded_input(x, given["padding"], extra_features, extra_taps, width)
        given["padding"] = ((0, 0),) * (x.ndim - 2)
        if is_forward:
            zeros = [(0, 0), (0, extra_features), *[(0, 0)] * len(outer_taps), (0, extra_taps)]
            widened = correlate.apply(given | {"weights": movement.pad(operands[1], zeros)})
            depth = features + extra_features
            return _blanking(widened, depth * taps, depth * extra_taps) if extra_taps else widened
        widened = correlate_with_gradient.apply(given | {"taps": (*outer_taps, taps + extra_taps)})
        return movement.narrow(movement.narrow(widened, 1, 0, features), x.ndim - 1, 0, taps)

    return rewrite(graph, rule)
