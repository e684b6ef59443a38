"""The standard's attention operator, and onnxruntime's."""

from __future__ import annotations

import math
from typing import Any

from anydnn import ops
from anydnn.errors import ShapeError, UnsupportedError
from anydnn.expr.size import Size, maximum, same
from anydnn.graph.compute import widen
from anydnn.graph.leaves import as_value
from anydnn.graph.node import Value
from anydnn.onnx.importing.parameters import Ints
from anydnn.onnx.reading.tensors import dtype_of
from anydnn.onnx.registry import MICROSOFT, choose, converts, require_defaults
from anydnn.ops.attention import Scoring, attend
from anydnn.ops.shapes import along
from anydnn.tensor import dtype as dtypes

_STAGES = dict(enumerate(["scaled", "capped", "scores", "weights"]))


def _by_head(x: Value, heads: Size) -> Value:
    """(batch, length, heads * depth) as (batch, heads, length, depth), unless it is so already."""
    if x.ndim == 4:
        return x
    batch, length, width = x.shape
    return ops.swapaxes(x.reshape(batch, length, heads, width // heads), 1, 2)


def _joined(x: Value) -> Value:
    return ops.flatten(ops.swapaxes(x, 1, 2), 2)


@converts("Attention")
def standard_attention(
    query: Value,
    key: Value,
    value: Value,
    mask: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    lengths: Value | None = None,
    *,
    is_causal: int = 0,
    kv_num_heads: int = 0,
    left_window_size: int = -1,
    q_num_heads: int = 0,
    qk_matmul_output_mode: int = 0,
    right_window_size: int = -1,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int = 1,
    outputs: int,
) -> tuple[Value, ...]:
    if (past_key is None) != (past_value is None) or not (past_key is None or lengths is None):
        raise ShapeError("past_key needs past_value, and neither goes with nonpad_kv_seqlen")
    if query.ndim == 3 and not (q_num_heads and kv_num_heads):
        raise ShapeError("inputs with three axes need q_num_heads and kv_num_heads")
    if min(left_window_size, right_window_size) < -1:
        raise ShapeError("a window's size must be at least 0, or -1 for none")
    heads = _by_head(query, q_num_heads)
    key, value = _by_head(key, kv_num_heads), _by_head(value, kv_num_heads)
    start = None if lengths is None else lengths - heads.shape[2]
    if past_key is not None and past_value is not None:
        start = as_value(past_key.shape[2])
        key, value = ops.concatenate([past_key, key], 2), ops.concatenate([past_value, value], 2)
    if mask is not None and mask.shape[-1] < key.shape[2]:
        mask, hidden = (mask, False) if mask.dtype == dtypes.bool_ else (widen(mask), -math.inf)
        spare = (0, key.shape[2] - mask.shape[-1])
        mask = ops.pad(mask, [*[0] * (mask.ndim - 1), spare], value=hidden)
    before, after = (None if n < 0 else n for n in (left_window_size, right_window_size))
    scoring = Scoring(scale, max(softcap, 0.0), before, 0 if is_causal else after, True, "masked")
    heads = heads.astype(dtypes.float64) if dtype_of(softmax_precision) == dtypes.float64 else heads

    def part(name: str) -> Value:
        return attend(heads, key, value, mask, scoring, start, lengths, name).astype(query.dtype)

    results = part("result") if query.ndim == 4 else _joined(part("result")), key, value
    if outputs < 4:
        return results
    return *results, part(choose("qk_matmul_output_mode", qk_matmul_output_mode, _STAGES))


def _is_visible(mask: Value, batch: Size, keys: Size) -> Value:
    """Any form of padding mask as booleans that broadcast to (batch, heads, queries, keys)."""
    key = ops.arange(keys)
    if mask.ndim == 1 and mask.shape[0] == batch:
        return key < along(mask, 0, 4)
    if mask.ndim == 1 and mask.shape[0] == 2 * batch:
        return (key < along(mask[:batch], 0, 4)) & (key >= along(mask[batch:], 0, 4))
    if mask.ndim in (2, 3):
        return (mask[:, None, None] if mask.ndim == 2 else mask[:, None]) > 0
    raise UnsupportedError(f"a mask of the shape {mask.shape} is not implemented")


@converts("MultiHeadAttention", domain=MICROSOFT)
def multi_head_attention(
    query: Value,
    key: Value | None = None,
    value: Value | None = None,
    bias: Value | None = None,
    padding_mask: Value | None = None,
    attention_bias: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    *,
    num_heads: int,
    mask_filter_value: float = -10000.0,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> tuple[Value, Value, Value]:
    if key is None:  # Packed inputs are (batch, length, heads, kinds, depth).
        query, key, value = (ops.flatten(query[:, :, :, kind], 2) for kind in range(3))
    elif value is None:
        key, value = (ops.flatten(key[:, :, :, kind], 2) for kind in range(2))
    if bias is not None:
        width = query.shape[2]
        query = query + bias[:width]
        if key.ndim == 3:  # keys that are already split by head have had theirs
            key, value = key + bias[width : 2 * width], value + bias[2 * width :]
    query, key, value = (_by_head(x, num_heads) for x in (query, key, value))
    if past_key is not None and past_value is not None:
        key, value = ops.concatenate([past_key, key], 2), ops.concatenate([past_value, value], 2)
    (batch, _, queries, _), keys, mask = query.shape, key.shape[2], attention_bias
    if padding_mask is not None:
        penalty = ops.where(_is_visible(padding_mask, batch, keys), 0, mask_filter_value)
        mask = penalty if mask is None else mask + penalty
    past, after = 0 if past_key is None else past_key.shape[2], 0 if unidirectional == 1 else None
    if after == 0 and keys > past + queries:  # onnxruntime hides nothing from the last query
        place = ops.arange(queries)[:, None]
        is_seen, after = (ops.arange(keys) <= place + past) | (place == queries - 1), None
        mask = is_seen if mask is None else ops.where(is_seen, mask, -math.inf)
    y = attend(query, key, value, mask, Scoring(scale or None, after=after), as_value(past))
    return _joined(y), key, value


def attend_to_projections(
    projected: Value,
    mask: Value | None,
    past: Value | None,
    attention_bias: Value | None,
    *,
    num_heads: int,
    do_rotary: int = 0,
    mask_filter_value: float = -10000.0,
    past_present_share_buffer: int = 0,
    qkv_hidden_sizes: Ints | None = None,
    rotary_embedding_dim: int = 0,
    scale: float = 0.0,
    unidirectional: int = 0,
    outputs: int,
) -> tuple[Value, ...]:
    require_defaults(
        do_rotary=(do_rotary, 0), past_present_share_buffer=(past_present_share_buffer, 0)
    )
    widths = qkv_hidden_sizes
    query, key, value = ops.split(projected, [widths[0], sum(widths[:2])] if widths else 3, 2)
    y, *present = multi_head_attention(
        query,
        key,
        value,
        None,
        mask,
        attention_bias,
        *(() if past is None else past),
        num_heads=num_heads,
        mask_filter_value=mask_filter_value,
        scale=scale,
        unidirectional=unidirectional,
    )
    return (y,) if outputs == 1 else (y, ops.stack(present))


@converts("Attention", domain=MICROSOFT, forwards_to=attend_to_projections)
def attention(
    x: Value,
    weights: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    past: Value | None = None,
    attention_bias: Value | None = None,
    **attributes: Any,
) -> tuple[Value, ...]:
    projected = ops.linear(x, weights.T, bias)
    return attend_to_projections(projected, mask, past, attention_bias, **attributes)


def _rotated(x: Value, places: Value, cos: Value, sin: Value, interleaved: int) -> Value:
    return ops.rotary_embedding(x, cos[places][:, None], sin[places][:, None], bool(interleaved))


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
    heads = _by_head(x, num_heads or x.shape[-1] // (2 * cos.shape[1]))
    if places.ndim < 2:  # the position of the first token
        places = ops.arange(heads.shape[2])[None] + places
    pairs = (rotary_embedding_dim or heads.shape[3]) // 2
    y = _rotated(heads, places, cos[:, :pairs], sin[:, :pairs], interleaved)
    return y if x.ndim == 4 else _joined(y)


def _written_into(past: Value | None, new: Value, starts: Value, capacity: Size) -> Value:
    """A cache with each sample's new entries after its own past ones."""
    if past is None or same(past.shape[2], 0):
        past = ops.zeros((*new.shape[:2], 0, new.shape[3]), new.dtype)
    room = ops.pad(past, [0, 0, (0, capacity - past.shape[2]), 0])
    source = along(ops.arange(capacity), 2, 4) - along(starts, 0, 4)
    is_new = (source >= 0) & (source < new.shape[2])
    return ops.where(
        is_new, ops.take_along_axis(new, source * is_new, 2), ops.where(source < 0, room, 0)
    )


@converts("GroupQueryAttention", domain=MICROSOFT)
def group_query_attention(
    query: Value,
    key: Value | None = None,
    value: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    last_places: Value | None = None,
    total_length: Size | None = None,
    cos: Value | None = None,
    sin: Value | None = None,
    positions: Value | None = None,
    attention_bias: Value | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    do_rotary: int = 0,
    local_window_size: int = -1,
    rotary_interleaved: int = 0,
    scale: float = 0.0,
    smooth_softmax: int = 0,
    softcap: float = 0.0,
) -> tuple[Value, Value, Value]:
    require_defaults(smooth_softmax=(smooth_softmax == 1, False))
    rotates = do_rotary == 1
    if last_places is None or total_length is None or (rotates and (cos is None or sin is None)):
        raise ShapeError("it needs seqlens_k, total_sequence_length, and angles if it rotates")
    if key is None or value is None:
        packed = _by_head(query, num_heads + 2 * kv_num_heads)
        query, key, value = ops.split(packed, [num_heads, num_heads + kv_num_heads], 1)
    query = _by_head(query, num_heads)
    key = _by_head(key, kv_num_heads)
    value = _by_head(value, kv_num_heads)
    length, ends = query.shape[2], ops.flatten(last_places).astype("int64") + 1
    starts = ops.maximum(ends - length, 0)  # a first prompt may be padded on its right
    places = starts[:, None] + ops.arange(length)
    if rotates and cos is not None and sin is not None:
        turns = places
        if positions is not None:  # of a first prompt's positions only the first counts
            is_first = as_value(total_length) == length
            turns = ops.where(is_first, positions[:1, :1] + ops.arange(length), positions)
        query, key = (_rotated(x, turns, cos, sin, rotary_interleaved) for x in (query, key))
    capacity = total_length if past_key is None else maximum(total_length, past_key.shape[2])
    key = _written_into(past_key, key, starts, capacity)
    value = _written_into(past_value, value, starts, capacity)
    if attention_bias is not None:
        attention_bias = ops.pad(attention_bias, [0, 0, 0, (0, capacity - attention_bias.shape[3])])
    before = local_window_size - 1 if local_window_size > 0 else None
    scoring = Scoring(scale or None, max(softcap, 0.0), before, after=0)
    return _joined(attend(query, key, value, attention_bias, scoring, starts, ends)), key, value
