"""Layers of experts, in which each token meets only those that were chosen for it."""

from __future__ import annotations

from collections.abc import Callable

from anydnn.expr import index
from anydnn.expr.size import Size, ceil_divide, same, unguarded
from anydnn.graph import movement
from anydnn.graph.compute import Gather, cast
from anydnn.graph.node import Value
from anydnn.ops import elementwise, reductions
from anydnn.ops.shapes import arange, flatten, swapaxes
from anydnn.ops.sorting import argsort
from anydnn.tensor.dtype import int32

_MOST_TILE_ROWS = 128
_TILES_FOR_EACH_EXPERT = 2
"""More would decode each expert's weights more often; fewer would leave more rows unused."""

_at = Gather(0)


def expert_product(x: Value, experts: Value, weights: Value, bias: Value | None = None) -> Value:
    """Each tile of x (tiles, rows, depth) by its expert's `weights` (experts, outputs, depth).

    Weights that come from `ops.packed` are read where they lie. Others would be copied first.
    """
    y = x @ swapaxes(_at(weights, experts), 1, 2)
    return y if bias is None else y + _at(bias, experts)[:, None]


def by_experts(
    x: Value, chosen: Value, count: Size, layer: Callable[[Value, Value], Value]
) -> Value:
    """(tokens, choices, outputs), from x (tokens, depth) and `chosen` (tokens, choices).

    `layer` gets tiles of x's rows (tiles, rows, depth), and the one expert of each tile, which is
    below `count`. A few tokens get a tile for each choice. Many are sorted by expert, so that they
    share the reading of its weights. No shape depends on what was chosen, so the host never waits.
    """
    (tokens, choices), pairs = chosen.shape, chosen.size
    experts = cast(flatten(chosen), int32)
    share = ceil_divide(pairs, _TILES_FOR_EACH_EXPERT * count)
    rows = unguarded(lambda n: index.minimum(index.maximum(n, 1), _MOST_TILE_ROWS), share)
    if same(rows, 1):
        repeated = movement.broadcast(x[:, None], (tokens, choices, x.shape[1]))
        y = layer(repeated.reshape(pairs, 1, x.shape[1]), experts)
        return y.reshape(tokens, choices, y.shape[2])

    # Each expert's pairs start a tile. `shifts` lead from places in the sorted pairs to those rows.
    tiles = (pairs + count * (rows - 1)) // rows
    loads = reductions.sum(cast(experts == arange(count)[:, None], int32), 1)
    spans = (loads + (rows - 1)) // rows
    ends = reductions.cumsum(spans, 0)
    shifts = (ends - spans) * rows - (reductions.cumsum(loads, 0) - loads)
    owners = reductions.sum(cast(ends[: count - 1] <= arange(tiles)[:, None], int32), 1)
    order = argsort(experts)
    places = arange(tiles * rows).reshape(tiles, rows) - _at(shifts, owners)[:, None]
    y = layer(_at(x, _at(order, elementwise.minimum(places, pairs - 1)) // choices), owners)
    own_rows = argsort(order) + _at(shifts, experts)
    return _at(flatten(y, 0, 1), own_rows).reshape(tokens, choices, y.shape[2])
