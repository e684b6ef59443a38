"""Winograd's F(2 x 2, 3 x 3) for a CPU: 16 multiplications for four outputs, in place of 36.

Along one axis, the inputs (d0 - d2, d1 + d2, d2 - d1, d3 - d1) are multiplied by the taps
(g0, (g0 + g1 + g2) / 2, (g0 - g1 + g2) / 2, g2). Of these products, the outputs are m0 + m1 + m2
and m1 - m2 + m3. No output meets an input from outside its window. But infinities cancel to NaN on
the way, so an output that is not finite is computed again, directly.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from itertools import product
from operator import add

import numpy as np

from anydnn.compiler.markers import KernelEnd, Redone
from anydnn.compiler.rewrite import is_call, known_before_the_run, rewrite
from anydnn.compiler.settings import Settings
from anydnn.expr.size import ceil_divide, count, same, same_shape
from anydnn.graph import compute, movement
from anydnn.graph.leaves import constant
from anydnn.graph.movement import Arrange, Concat
from anydnn.graph.node import Node, Value
from anydnn.graph.trace import Graph
from anydnn.ops import spatial
from anydnn.ops.convolution import correlate
from anydnn.tensor.dtype import float32
from anydnn.tensor.layout import Format, Padding

_INPUT_SIGNS, _OUTPUT_SIGNS = (-1, 1, -1, -1), (1, -1)
# With fewer features the transforms cost what is saved, and with fewer tiles the larger weights do.
_FEWEST_FEATURES, _FEWEST_TILES = 128, 32
# Half as many features are enough while the transformed images stay in the last cache.
_CACHED_BYTES = 16 << 20


def _signed(x: Value, down: Sequence[int] = (1,), across: Sequence[int] = (1,)) -> Value:
    """Times a sign for each place along its first two axes."""
    signs = np.outer(down, across).reshape(len(down), len(across), *[1] * (x.ndim - 2))
    return x * constant(signs, float32) if signs.size > 1 else x


def _partners(tiles: Value, axis: int) -> Value:
    """(d2, d2, d1, d1), as a view."""
    middle = tiles[(*[slice(None)] * axis, slice(2, 0, -1), None)]
    twice = (*middle.shape[: axis + 1], 2, *middle.shape[axis + 2 :])
    return movement.broadcast(middle, twice).reshape(tiles.shape)


def _transformed_inputs(tiles: Value) -> Value:
    """From (4, 4, batch, down, across, depth). Tile by tile, each factor is a plain matrix."""
    below = _partners(tiles, 0)
    terms = [
        tiles,
        _signed(below, down=_INPUT_SIGNS),
        _signed(_partners(tiles, 1), across=_INPUT_SIGNS),
        _signed(_partners(below, 1), _INPUT_SIGNS, _INPUT_SIGNS),
    ]
    return Arrange(Format((2, 3, 4, 0, 1, 5)), required=True)(reduce(add, terms))


def _transformed_taps(taps: Value) -> Value:
    """From (3, 3, depth, features)."""
    for axis in range(2):
        first, middle, last = (movement.narrow(taps, axis, n, 1) for n in range(3))
        ends = first + last
        taps = Concat(axis)(first, (ends + middle) * 0.5, (ends - middle) * 0.5, last)
    return taps


def _outputs(products: Value) -> Value:
    """From (4, 4, ...) to (2, 2, ...)."""
    signs = [(1,), _OUTPUT_SIGNS, (1,)]
    corners = product(range(3), repeat=2)
    return reduce(
        add, (_signed(products[i : i + 2, j : j + 2], signs[i], signs[j]) for i, j in corners)
    )


def _convolve(x: Value, weights: Value, padding: Padding) -> Value:
    (batch, depth, *sizes), features = x.shape, weights.shape[0]
    height, width = (size + a + b - 2 for size, (a, b) in zip(sizes, padding, strict=True))
    down, across = ceil_divide(height, 2), ceil_divide(width, 2)
    spare = 2 * down - height, 2 * across - width
    margins = tuple((a, b + more) for (a, b), more in zip(padding, spare, strict=True))
    x, taps = spatial.channels_last(x), weights.transpose(2, 3, 1, 0)
    tiles = spatial.windows(x, (4, 4), (2, 2), (1, 1), margins)
    inputs = _transformed_inputs(tiles.transpose(4, 5, 0, 2, 3, 1))
    products = compute.Matmul(float32)(
        inputs.reshape(16, batch * down * across, depth),
        _transformed_taps(taps).reshape(16, depth, features),
    )
    y = _outputs(products.reshape(4, 4, batch, down, across, features)).transpose(2, 3, 0, 4, 1, 5)
    y = y.reshape(batch, 2 * down, 2 * across, features)[:, :height, :width]
    patches = spatial.windows(x, (3, 3), (1, 1), (1, 1), padding).transpose(0, 2, 3, 4, 5, 1)
    taps = Arrange(Format.row_major(4), required=True)(taps).transpose(3, 0, 1, 2)
    y = Redone()(y, patches[:, :, :, None], taps)
    return KernelEnd(Format.channels_last(4))(y.transpose(0, 3, 1, 2))


def use_winograd(graph: Graph, settings: Settings) -> Graph:
    if settings.target.kind != "cpu" or settings.precision or settings.kernels:
        return graph
    known = known_before_the_run(graph)

    def rule(node: Node, operands: Sequence[Value]) -> Value | None:
        if not is_call(node.op, correlate):
            return None
        given, (x, weights) = node.op.arguments(operands), operands
        steps = (*given["stride"], *given["dilation"], given["groups"])
        is_plain = same_shape(weights.shape[2:], (3, 3)) and all(same(n, 1) for n in steps)
        if not (is_plain and x.dtype == float32 and node.operands[1] in known):
            return None
        pixels = count(node.results[0].shape[2:])
        if not isinstance(pixels, int) or pixels < 4 * _FEWEST_TILES:
            return None
        transformed = 4 * x.dtype.itemsize * x.shape[0] * pixels * sum(weights.shape[:2])
        is_cached = isinstance(transformed, int) and transformed <= _CACHED_BYTES
        pays = min(weights.shape[:2]) >= _FEWEST_FEATURES // (2 if is_cached else 1)
        return _convolve(x, weights, given["padding"]) if pays else None

    return rewrite(graph, rule)
