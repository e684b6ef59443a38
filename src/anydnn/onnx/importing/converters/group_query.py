"""onnxruntime's GroupQueryAttention, with the three kinds of cache that it keeps."""

from __future__ import annotations

import math

import numpy as np

from anydnn import ops
from anydnn.errors import ShapeError, UnsupportedError
from anydnn.expr import index
from anydnn.expr.size import Size, maximum, present, same, unguarded
from anydnn.graph.compute import require
from anydnn.graph.leaves import as_value
from anydnn.graph.node import Value
from anydnn.onnx.importing import folding
from anydnn.onnx.importing.caches import written_into
from anydnn.onnx.importing.converters.quantization import quantize_linear
from anydnn.onnx.importing.converters.rotary import rotated
from anydnn.onnx.importing.fields import joined_fields, split_fields
from anydnn.onnx.importing.heads import by_head, joined_heads
from anydnn.onnx.importing.items import Tensor, numbers_of, typed_as
from anydnn.onnx.reading.tensors import code_of
from anydnn.onnx.registry import MICROSOFT, choose, converts
from anydnn.ops.attention import Scoring, attend
from anydnn.ops.shapes import along
from anydnn.records import record
from anydnn.tensor.dtype import DType

_IS_QUANTISED = {"NONE": False, "PER_TENSOR": True, "PER_CHANNEL": True}
_STAGES = {1: "scores", 2: "weights"}


@record
class _Coding:
    """How a cache holds keys or values: as they are, or in steps of a scale."""

    dtype: DType
    scale: Value | None = None
    is_four_bits: bool = False

    @staticmethod
    def of(new: Value, past: Tensor | None, scale: Value | None, kind: str, bits: int) -> _Coding:
        if not choose("a cache's quantisation", kind.upper(), _IS_QUANTISED, UnsupportedError):
            return _Coding(new.dtype)
        if past is None or scale is None:
            raise ShapeError("a quantised cache needs a past and a scale")
        shape = () if same(scale.size, 1) else (1, new.shape[1], 1, new.shape[3])
        is_four_bits = choose("kv_cache_bit_width", bits, {4: True, 8: False})
        return _Coding(past.dtype, scale.reshape(shape), is_four_bits)

    def encoded(self, x: Value) -> Value:
        if self.scale is None:
            return x
        if self.is_four_bits:
            codes = ops.clip(ops.round(x / self.scale), -8, 7) + 8
            return joined_fields(codes.astype(np.uint8), 4)
        return numbers_of(quantize_linear(x, self.scale, output_dtype=code_of(self.dtype)))

    def decoded(self, held: Value, dtype: DType) -> Value:
        if self.scale is None:
            return held
        steps = split_fields(held, 4).astype(np.int8) - 8 if self.is_four_bits else held
        return (steps.astype(self.scale.dtype) * self.scale).astype(dtype)


@record
class _Window:
    """A cache of a fixed capacity that holds the latest tokens, in order and from its first row.

    When it is full, it drops at once all those that have left the window.
    """

    size: int
    capacity: Size

    def dropped(self, tokens: Value) -> Value:
        """How many of a sample's tokens are gone."""
        run = self.capacity - self.size + 1
        return (ops.maximum(tokens - self.capacity, 0) + (run - 1)) // run * run

    def rows(self, past: Value, new: Value, starts: Value, first: Value, count: Size) -> Value:
        """`count` tokens from each sample's `first` on, of the past's and the new ones."""
        dropped = self.dropped(starts)
        zeros = require(starts - dropped <= past.shape[2], "the past lacks tokens of the window")
        token = along(first + zeros, 0, 4) + along(ops.arange(count), 2, 4)
        among_new = token - along(starts, 0, 4)
        taken = ops.take_along_axis(new, ops.clip(among_new, 0, new.shape[2] - 1), 2)
        room = ops.pad(past, [0, 0, (0, self.capacity - past.shape[2]), 0])
        among_past = ops.minimum(token - along(dropped, 0, 4), self.capacity - 1)
        old = ops.take_along_axis(room, among_past, 2)
        return ops.where(among_new < 0, old, ops.where(among_new < new.shape[2], taken, 0))


def _as_size(counts: Value) -> Value:
    """Where sizes alone give every sample's count, no kernel has to work it out."""
    known = folding.uniform(counts)
    return counts if known is None else ops.broadcast(as_value(known), counts.shape)


def _are_all(counts: Value, size: Size) -> bool:
    return (known := folding.uniform(counts)) is not None and same(known, size)


def _columns(bias: Value, first: Value | None, count: Size) -> Value:
    """The columns of a bias that go with `count` keys from each sample's `first` on."""
    if first is None:
        return ops.pad(bias[..., :count], [0, 0, 0, (0, maximum(count - bias.shape[3], 0))])
    token = along(first, 0, 4) + ops.arange(count)
    return ops.take_along_axis(bias, ops.minimum(token, bias.shape[3] - 1), 3)


@converts("GroupQueryAttention", domain=MICROSOFT)
def group_query_attention(
    query: Value,
    key: Value | None = None,
    value: Value | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    last_places: Value | None = None,
    total_length: Size | None = None,
    cos: Value | None = None,
    sin: Value | None = None,
    positions: Value | None = None,
    bias: Value | None = None,
    sinks: Value | None = None,
    key_scale: Value | None = None,
    value_scale: Value | None = None,
    query_norm: Value | None = None,
    key_norm: Value | None = None,
    query_lengths: Value | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    causal: int = 1,
    do_rotary: int = 0,
    k_norm_epsilon: float | None = None,
    k_quant_type: str = "NONE",
    kv_cache_bit_width: int = 0,
    local_window_size: int = -1,
    long_angles_from: int = 0,
    q_norm_epsilon: float | None = None,
    qk_norm_epsilon: float = 1e-6,
    qk_output: int = 0,
    rotary_interleaved: int = 0,
    scale: float = 0.0,
    sliding_window_cache: int = 0,
    smooth_softmax: int = -1,
    softcap: float = 0.0,
    v_quant_type: str = "NONE",
    outputs: int,
) -> tuple[Tensor, ...]:
    """A prompt that is shorter than the batch's is padded on its right."""
    rotates, has_window = do_rotary == 1, local_window_size > 0
    if last_places is None or total_length is None or (rotates and (cos is None or sin is None)):
        raise ShapeError("it needs seqlens_k, total_sequence_length, and angles if it rotates")
    if (past_key is None) != (past_value is None) or (query_norm is None) != (key_norm is None):
        raise ShapeError("past_key goes with past_value, and q_norm_weight with k_norm_weight")
    if (has_window and not causal) or (sliding_window_cache and not has_window):
        raise ShapeError("sliding_window_cache needs a local_window_size, and that needs causal=1")
    if key is None or value is None:
        packed = by_head(query, num_heads + 2 * kv_num_heads)
        query, key, value = ops.split(packed, [num_heads, num_heads + kv_num_heads], 1)
    query = by_head(query, num_heads)
    key, value = by_head(key, kv_num_heads), by_head(value, kv_num_heads)
    if query_norm is not None and key_norm is not None:
        query = ops.rms_norm(query, query_norm, -1, q_norm_epsilon or qk_norm_epsilon)
        key = ops.rms_norm(key, key_norm, -1, k_norm_epsilon or qk_norm_epsilon)

    # A layer that shares another's cache has no keys of its own, and its past holds them all.
    length, adds = query.shape[2], key.shape[2] != 0
    if adds and key.shape[2] != length:
        raise ShapeError(f"there must be {present(length)} new keys, or none")
    ends = _as_size(ops.flatten(last_places).astype("int64") + 1)
    starts = _as_size(ops.maximum(ends - (length if query_lengths is None else query_lengths), 0))
    is_padded = query_lengths is not None and not _are_all(query_lengths, length)
    if rotates and cos is not None and sin is not None:
        places = starts[:, None] + ops.arange(length) if positions is None else positions
        if query_lengths is not None and is_padded:  # padding may lie beyond the tables
            places = ops.where(ops.arange(length) < query_lengths[:, None], places, 0)
        elif query_lengths is None and positions is not None:
            # Of a first prompt's positions only the first counts.
            is_first = as_value(total_length) == length
            places = ops.where(is_first, positions[:1, :1] + ops.arange(length), positions)
        if long_angles_from:  # once any position is beyond the short angles, all take the long
            is_long = ops.any(places >= long_angles_from)
            places = ops.where(is_long, places + long_angles_from, places)
        query = rotated(query, places, cos, sin, rotary_interleaved)
        key = rotated(key, places, cos, sin, rotary_interleaved) if adds else key

    held = 0 if past_key is None else numbers_of(past_key).shape[2]
    window = None
    if sliding_window_cache:
        window = _Window(local_window_size, unguarded(index.maximum, held, local_window_size))
    elif query_lengths is None and total_length > held + key.shape[2]:
        raise ShapeError(
            f"total_sequence_length is {present(total_length)}, "
            f"but there are {present(held)} past keys and {present(length * adds)} new ones"
        )
    # A single query's window lies within the present cache. Earlier queries need more of the past.
    sees_present = window is None or not adds or same(length, 1)
    first = None if window is None else window.dropped(ends if sees_present else starts)

    def extended(
        given: Tensor | None, new: Value, step: Value | None, kind: str
    ) -> tuple[Value, Tensor]:
        """What the queries attend to, and the present cache."""
        coding = _Coding.of(new, given, step, kind, kv_cache_bit_width)
        past, codes = None if given is None else numbers_of(given), coding.encoded(new)
        if not adds and past is not None:
            seen = kept = past
        elif window is None or first is None:
            seen = kept = written_into(past, codes, starts, maximum(total_length, held))
        else:
            past = codes[:, :, :0] if past is None else past
            seen = kept = window.rows(past, codes, starts, window.dropped(ends), window.capacity)
            if not sees_present:
                seen = window.rows(past, codes, starts, first, window.capacity + length)
        return coding.decoded(seen, query.dtype), typed_as(kept, coding.dtype)

    keys, present_key = extended(past_key, key, key_scale, k_quant_type)
    values, present_value = extended(past_value, value, value_scale, v_quant_type)
    mask = None if bias is None else _columns(bias, first, keys.shape[2])
    start, counted = (starts, ends) if first is None else (starts - first, ends - first)
    # With nothing beyond the lengths, matrix units need no copy of the values in which it is zero.
    lengths = None if not is_padded and _are_all(counted, keys.shape[2]) else counted
    before = local_window_size - 1 if has_window else None
    is_last = same(length, 1) and _are_all(start + 1, keys.shape[2])  # so nothing lies after it
    after = 0 if causal and not is_last else None
    scoring = Scoring(scale or None, max(softcap, 0.0), before, after)
    sinks = as_value(0.0) if sinks is None and smooth_softmax == 1 else sinks

    def part(name: str) -> Value:
        return attend(query, keys, values, mask, scoring, start, lengths, name, sinks=sinks)

    results = joined_heads(part("result")), present_key, present_value
    if outputs < 4:
        return results
    if window is not None:
        raise UnsupportedError("output_qk is not implemented with sliding_window_cache")
    scores = part(choose("qk_output", qk_output, _STAGES))[..., :total_length]
    return *results, ops.where(scores == -math.inf, 0, scores).astype(query.dtype)
