"""The standard's attention operator, and onnxruntime's Attention and MultiHeadAttention."""

from __future__ import annotations

import math
from typing import Any

from anydnn import ops
from anydnn.errors import ShapeError, UnsupportedError
from anydnn.expr.size import Size, present
from anydnn.graph.compute import widen
from anydnn.graph.leaves import as_value
from anydnn.graph.node import Value
from anydnn.onnx.importing.converters.rotary import rotated_as_in_neox
from anydnn.onnx.importing.heads import by_head, joined_heads
from anydnn.onnx.importing.items import limits_of
from anydnn.onnx.importing.parameters import Ints
from anydnn.onnx.reading.tensors import dtype_of
from anydnn.onnx.registry import MICROSOFT, choose, converts
from anydnn.ops.attention import Scoring, attend
from anydnn.ops.shapes import along
from anydnn.tensor import dtype as dtypes

_STAGES = dict(enumerate(["scaled", "capped", "scores", "weights"]))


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
    heads = by_head(query, q_num_heads)
    key, value = by_head(key, kv_num_heads), by_head(value, kv_num_heads)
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

    results = part("result") if query.ndim == 4 else joined_heads(part("result")), key, value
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


def _extended(
    past: Value, new: Value, filled: Size | None, beams: Value | None
) -> tuple[Value, Value]:
    """The keys or values to attend to, and the present ones.

    A buffer that past and present share has only its first rows `filled`. In a beam search,
    `beams` (batch, width, length) says which of a sample's beams holds each earlier token.
    """
    if filled is None:
        whole = ops.concatenate([past, new], 2)
        return whole, whole
    end = filled + new.shape[2]
    if filled < 0 or end > past.shape[2]:
        raise ShapeError(f"the cache has no room after its first {present(filled)} rows")
    earlier = past[:, :, :filled]
    kept = ops.concatenate([earlier, new, past[:, :, end:]], 2)
    if beams is not None and new.shape[2] == 1 and beams.shape[1] > 1:
        by_beam = earlier.reshape(*beams.shape[:2], *earlier.shape[1:])
        taken = ops.take_along_axis(by_beam, beams[:, :, None, :filled, None], 1)
        return ops.concatenate([taken.reshape(earlier.shape), new], 2), kept
    return kept[:, :, :end], kept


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
    past_length: Size | None = None,
    beams: Value | None = None,
    *,
    num_heads: int,
    mask_filter_value: float = -10000.0,
    scale: float = 0.0,
    unidirectional: int = 0,
    outputs: int,
) -> tuple[Value, ...]:
    if key is None:  # Packed inputs are (batch, length, heads, kinds, depth).
        query, key, value = (ops.flatten(query[:, :, :, kind], 2) for kind in range(3))
    elif value is None:
        key, value = (ops.flatten(key[:, :, :, kind], 2) for kind in range(2))
    if bias is not None:
        width = query.shape[2]
        query = query + bias[:width]
        if key.ndim == 3:  # keys that are already split by head have had theirs
            key, value = key + bias[width : 2 * width], value + bias[2 * width :]
    query, key, value = (by_head(x, num_heads) for x in (query, key, value))
    past: Size = 0
    present_key, present_value = key, value
    if past_key is not None and past_value is not None:
        past = past_key.shape[2] if past_length is None else past_length
        key, present_key = _extended(past_key, key, past_length, beams)
        value, present_value = _extended(past_value, value, past_length, beams)
    (batch, _, queries, _), keys, mask = query.shape, key.shape[2], attention_bias
    if padding_mask is not None:
        penalty = ops.where(_is_visible(padding_mask, batch, keys), 0, mask_filter_value)
        mask = penalty if mask is None else mask + penalty
    after = 0 if unidirectional == 1 else None
    if after == 0 and keys > past + queries:  # onnxruntime hides nothing from the last query
        place = ops.arange(queries)[:, None]
        is_seen, after = (ops.arange(keys) <= place + past) | (place == queries - 1), None
        mask = is_seen if mask is None else ops.where(is_seen, mask, -math.inf)
    operands = query, key, value, mask, Scoring(scale or None, after=after), as_value(past)
    results = joined_heads(attend(*operands)), present_key, present_value
    if outputs < 4:
        return results
    least = float(limits_of(query.dtype).min)  # what onnxruntime gives a hidden key
    return *results, ops.maximum(attend(*operands, part="scores"), least).astype(query.dtype)


def attend_to_projections(
    projected: Value,
    mask: Value | None,
    past: Value | None,
    attention_bias: Value | None,
    past_length: Size | None = None,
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
    if past is None or not past_present_share_buffer:
        past_length = None
    elif past_length is None:
        raise ShapeError("past_present_share_buffer needs past_sequence_length")
    widths = qkv_hidden_sizes
    query, key, value = ops.split(projected, [widths[0], sum(widths[:2])] if widths else 3, 2)
    if do_rotary:
        first = 0 if past is None else past.shape[3] if past_length is None else past_length
        width = rotary_embedding_dim or query.shape[2] // num_heads
        query, key = (rotated_as_in_neox(by_head(x, num_heads), first, width) for x in (query, key))
    y, *caches = multi_head_attention(
        query,
        key,
        value,
        None,
        mask,
        attention_bias,
        None if past is None else past[0],
        None if past is None else past[1],
        past_length,
        num_heads=num_heads,
        mask_filter_value=mask_filter_value,
        scale=scale,
        unidirectional=unidirectional,
        outputs=3,
    )
    return (y,) if outputs == 1 else (y, ops.stack(caches))


@converts("Attention", domain=MICROSOFT, forwards_to=attend_to_projections)
def attention(
    x: Value,
    weights: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    past: Value | None = None,
    attention_bias: Value | None = None,
    past_length: Size | None = None,
    **attributes: Any,
) -> tuple[Value, ...]:
    projected = ops.linear(x, weights.T, bias)
    return attend_to_projections(projected, mask, past, attention_bias, past_length, **attributes)
