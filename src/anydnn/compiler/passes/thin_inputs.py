"""Makes a convolution over few features, such as an image's three, load whole vectors.

In channels-last a window's last axis and the features form one contiguous run. The input is stored
once with its padding, and zero weights round that run up to a multiple of the vector width.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import product

from anydnn.compiler.rewrite import rewrite
from anydnn.compiler.settings import Settings
from anydnn.graph import movement
from anydnn.graph.movement import Arrange
from anydnn.graph.node import Node, Value
from anydnn.graph.primitive import Call
from anydnn.graph.trace import Graph
from anydnn.ops.convolution import correlate
from anydnn.tensor.dtype import HALVES
from anydnn.tensor.layout import Format


def widen_thin_inputs(graph: Graph, settings: Settings) -> Graph:
    on_cpu = settings.target.kind == "cpu"

    def rule(node: Node, operands: Sequence[Value]) -> Value | None:
        if not (isinstance(node.op, Call) and node.op.primitive is correlate):
            return None
        given = node.op.arguments(operands)
        x, weights, stride = given["x"], given["weights"], given["stride"][-1]
        features, taps = weights.shape[1], weights.shape[-1]
        is_half = settings.precision is not None or x.dtype in HALVES
        width = 8 if on_cpu or (is_half and settings.target.nvidia_sm >= 80) else 4
        if (
            not all(isinstance(size, int) for size in (features, taps, stride))
            or given["groups"] != 1
        ):
            return None
        if features % width == 0 or features > 2 * width:
            return None
        # Extra taps read neighbouring pixels. An infinity there becomes a NaN one output early.
        more_taps = range(width if given["dilation"][-1] == 1 and taps > 1 else 1)
        extra_features, extra_taps = min(
            (
                (f, t)
                for f, t in product(range(width), more_taps)
                if (features + f) * (taps + t) % width == 0
                and (len(more_taps) > 1 or (features + f) % width == 0)
                and (on_cpu or (features + f) * stride % width == 0)
            ),
            key=lambda extra: ((features + extra[0]) * (taps + extra[1]), extra[1]),
        )
        *outer, (lower, upper) = given["padding"]
        line = x.shape[-1] + lower + upper + extra_taps
        # Each line of pixels must start on a whole vector too.
        multiple = next(
            n for n in range(1, width + 1) if n * (features + extra_features) % width == 0
        )
        spare = (line + multiple - 1) // multiple * multiple - line
        x = movement.pad(
            x, [(0, 0), (0, extra_features), *outer, (lower, upper + extra_taps + spare)]
        )
        x = Arrange(Format.channels_last(x.ndim), required=True)(x)
        x = movement.narrow(x, x.ndim - 1, 0, line)
        weights = movement.pad(
            weights, [(0, 0), (0, extra_features), *[(0, 0)] * len(outer), (0, extra_taps)]
        )
        return correlate(
            **given | {"x": x, "weights": weights, "padding": ((0, 0),) * (x.ndim - 2)}
        )

    return rewrite(graph, rule)
