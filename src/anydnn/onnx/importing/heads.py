"""The two forms in which operators take the heads of attention."""

from __future__ import annotations

from anydnn import ops
from anydnn.expr.size import Size
from anydnn.graph.node import Value


def by_head(x: Value, heads: Size) -> Value:
    """(batch, length, heads * depth) as (batch, heads, length, depth), unless it is so already."""
    if x.ndim == 4:
        return x
    batch, length, width = x.shape
    return ops.swapaxes(x.reshape(batch, length, heads, width // heads), 1, 2)


def joined_heads(x: Value) -> Value:
    return ops.flatten(ops.swapaxes(x, 1, 2), 2)
