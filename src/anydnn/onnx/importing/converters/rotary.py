"""onnxruntime's rotary embeddings."""

from __future__ import annotations

import numpy as np

from anydnn import ops
from anydnn.errors import ShapeError
from anydnn.expr.size import Size
from anydnn.graph.leaves import constant
from anydnn.graph.node import Value
from anydnn.onnx.importing.heads import by_head, joined_heads
from anydnn.onnx.importing.parameters import Ints
from anydnn.onnx.registry import MICROSOFT, choose, converts, require_defaults
from anydnn.tensor import dtype as dtypes

_NEOX_BASE = 10000.0


def rotated(x: Value, places: Value, cos: Value, sin: Value, interleaved: int) -> Value:
    """Heads turned by the tables' rows at `places`, which are (batch, length)."""
    return ops.rotary_embedding(x, cos[places][:, None], sin[places][:, None], bool(interleaved))


def rotated_as_in_neox(x: Value, first_place: Size, width: Size) -> Value:
    """Heads whose first `width` features are turned by GPT-NeoX's fixed frequencies."""
    exponents = np.arange(0, int(width), 2) / int(width)
    frequencies = constant(_NEOX_BASE**-exponents, dtypes.float32)
    angles = (ops.arange(x.shape[2]) + first_place).astype(dtypes.float32)[:, None] * frequencies
    return ops.rotary_embedding(x, ops.cos(angles), ops.sin(angles))


@converts("RotaryEmbedding", domain=MICROSOFT)
def rotary_embedding(
    x: Value,
    places: Value,
    cos: Value,
    sin: Value,
    *,
    interleaved: int = 0,
    is_packed_batching: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Value:
    require_defaults(is_packed_batching=(is_packed_batching, 0), scale=(scale, 1.0))
    heads = by_head(x, num_heads or x.shape[-1] // (2 * cos.shape[1]))
    if places.ndim < 2:  # the position of the first token
        places = ops.arange(heads.shape[2])[None] + places
    pairs = (rotary_embedding_dim or heads.shape[3]) // 2
    y = rotated(heads, places, cos[:, :pairs], sin[:, :pairs], interleaved)
    return y if x.ndim == 4 else joined_heads(y)


@converts("MRotaryEmbedding", domain=MICROSOFT)
def multimodal_rotary_embedding(
    x: Value,
    places: Value,
    cos: Value,
    sin: Value,
    *,
    mrope_section: Ints,
    interleaved: int = 0,
    is_packed_batching: int = 0,
    mrope_layout: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Value:
    """A token has a place in time, height and width, and each pair is turned by one of those."""
    require_defaults(is_packed_batching=(is_packed_batching, 0), scale=(scale, 1.0))
    heads = by_head(x, num_heads or x.shape[-1] // (2 * cos.shape[1]))
    pairs = int((rotary_embedding_dim or heads.shape[3]) // 2)
    if len(mrope_section) != 3 or min(mrope_section) < 0 or sum(mrope_section) != pairs:
        raise ShapeError(f"mrope_section must share {pairs} pairs in three, got {mrope_section}")
    pair = np.arange(pairs)
    in_turn = np.where(pair // 3 < np.take(mrope_section, pair % 3), pair % 3, 0)
    axes = choose("mrope_layout", mrope_layout, {0: np.repeat(range(3), mrope_section), 1: in_turn})
    rows = ops.moveaxis(places[constant(axes, dtypes.int32)], 0, -1).reshape(-1, pairs)
    angles = (
        ops.take_along_axis(table[:, :pairs], rows, 0).reshape(heads.shape[0], 1, -1, pairs)
        for table in (cos, sin)
    )
    y = ops.rotary_embedding(heads, next(angles), next(angles), bool(interleaved))
    return y if x.ndim == 4 else joined_heads(y)
