"""Attention and rotary position embedding."""

from __future__ import annotations

import math

from anydnn.errors import ShapeError
from anydnn.graph.compute import typed_like, widen
from anydnn.graph.node import Value
from anydnn.graph.primitive import primitive
from anydnn.ops.elementwise import rsqrt, tanh, where
from anydnn.ops.normalization import softmax
from anydnn.ops.shapes import concatenate, flatten, positions, stack, swapaxes
from anydnn.tensor import dtype as dtypes


@primitive
def scaled_dot_product_attention(
    query: Value,
    key: Value,
    value: Value,
    mask: Value | None = None,
    is_causal: bool = False,
    scale: float | None = None,
    softcap: float = 0.0,
) -> Value:
    """softmax(query @ keyᵀ * scale + mask) @ value, on (batch, heads, length, depth).

    A boolean mask is true where a query may attend. `is_causal` lets query i see keys 0 to i. With
    fewer heads in key and value, each serves a run of the query's. `softcap` bounds the scores.
    """
    shapes = f"{query.shape}, {key.shape} and {value.shape}"
    if {query.ndim, key.ndim, value.ndim} != {4} or key.shape[:3] != value.shape[:3]:
        raise ShapeError(
            f"query, key and value must be (batch, heads, length, depth), got {shapes}"
        )
    (batch, heads, length, depth), (_, groups, keys, _) = query.shape, key.shape
    if heads % groups != 0:
        raise ShapeError(f"the query's heads must be a multiple of the others', got {shapes}")
    rows = (batch, groups, heads // groups * length)
    scores = (query.reshape(*rows, depth) @ swapaxes(key, 2, 3)).reshape(batch, heads, length, keys)
    scores = widen(scores) * (rsqrt(depth) if scale is None else scale)
    if softcap:
        scores = tanh(scores / softcap) * softcap
    if mask is not None:
        scores = where(mask, scores, -math.inf) if mask.dtype == dtypes.bool_ else scores + mask
    if is_causal:
        scores = where(positions(scores, 3) <= positions(scores, 2), scores, -math.inf)
    weights = typed_like(softmax(scores), query).reshape(*rows, keys)
    return (weights @ value).reshape(batch, heads, length, value.shape[3])


@primitive
def rotary_embedding(x: Value, cos: Value, sin: Value, interleaved: bool = False) -> Value:
    """Rotates pairs of x's last axis, one for each element on the last axis of `cos` and `sin`.

    The pairs are neighbours if `interleaved`, and otherwise half of the rotated part apart.
    """
    pairs = cos.shape[-1]
    if 2 * pairs > x.shape[-1]:
        raise ShapeError(f"the angles {cos.shape} rotate more pairs than there are in {x.shape}")
    turning = x[..., : 2 * pairs]
    a, b = (
        (turning[..., ::2], turning[..., 1::2])
        if interleaved
        else (turning[..., :pairs], turning[..., pairs:])
    )
    turned = [a * cos - b * sin, a * sin + b * cos]
    joined = flatten(stack(turned, -1), -2) if interleaved else concatenate(turned, -1)
    return concatenate([typed_like(joined, x), x[..., 2 * pairs :]], -1)
