"""onnxruntime's operators for hybrid decoders, whose layers keep a state of a fixed size."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from anydnn import ops
from anydnn.errors import ShapeError
from anydnn.expr.size import same
from anydnn.graph.compute import Gather, widen
from anydnn.graph.leaves import constant
from anydnn.graph.node import Value
from anydnn.onnx.importing.heads import by_head
from anydnn.onnx.registry import MICROSOFT, choose, converts, require_defaults
from anydnn.tensor.dtype import int64

_SWISH: dict[str, Callable[[Value], Value]] = dict.fromkeys(("silu", "swish"), ops.silu)
_RULES = {
    "linear": (False, False),
    "gated": (True, False),
    "delta": (False, True),
    "gated_delta": (True, True),
}
"""Whether each lets the state decay, and whether it writes only what the state does not recall."""


@converts("CausalConvWithState", domain=MICROSOFT)
def causal_conv_with_state(
    x: Value,
    weights: Value,
    bias: Value | None = None,
    past: Value | None = None,
    *,
    activation: str = "none",
    channels_last: int = 0,
    dilation: int = 1,
    input_channel_offset: int = 0,
    input_channels: int = 0,
    ndim: int = 1,
    state_channels_last: int = -1,
    state_length: int = 0,
    state_update_capacity: int = 0,
    state_window: int = 0,
) -> tuple[Value, Value]:
    require_defaults(
        channels_last=(channels_last, 0),
        input_channel_offset=(input_channel_offset, 0),
        input_channels=(input_channels, 0),
        ndim=(ndim, 1),
        state_channels_last=(state_channels_last, -1),
        state_length=(state_length, 0),
        state_update_capacity=(state_update_capacity, 0),
        state_window=(state_window, 0),
    )
    (batch, channels, length), reach = x.shape, (weights.shape[2] - 1) * dilation
    past = ops.zeros((batch, channels, reach), x.dtype) if past is None else past
    if past.shape != (batch, channels, reach):
        raise ShapeError(f"the state must be {batch, channels, reach}, got {past.shape}")
    whole = ops.concatenate([past, x], 2)
    y = ops.convolution(whole, weights, bias, dilation=dilation, groups=int(channels))
    activate = choose("activation", activation, {"none": lambda y: y, **_SWISH})
    return activate(y), whole[..., length:]


@converts("LinearAttention", domain=MICROSOFT)
def linear_attention(
    query: Value,
    key: Value,
    value: Value,
    past: Value | None = None,
    decay: Value | None = None,
    rate: Value | None = None,
    *,
    q_num_heads: int,
    kv_num_heads: int,
    chunk_size: int = 64,
    scale: float = 0.0,
    state_window: int = 0,
    update_rule: str = "gated_delta",
) -> tuple[Value, Value]:
    """Each head of the values has a matrix as its state. `chunk_size` is a hint for speed."""
    require_defaults(state_window=(state_window, 0))
    decays, corrects = choose("update_rule", update_rule, _RULES)
    if (decays and decay is None) or (corrects and rate is None):
        raise ShapeError(f"the rule {update_rule} lacks its decay or its beta")
    (batch, length, width), heads = query.shape, kv_num_heads
    depth = width // q_num_heads

    def by_token(x: Value, own_heads: int) -> Value:
        """(length, batch, heads, any, depth): a head serves several states, or shares one."""
        parts = ops.repeat(by_head(widen(x), own_heads), max(heads // own_heads, 1), 1)
        return ops.moveaxis(parts.reshape(batch, heads, -1, *parts.shape[2:]), 3, 0)

    queries = by_token(query, q_num_heads) * (scale or int(depth) ** -0.5)
    keys, values = by_token(key, int(key.shape[2] // depth)), by_token(value, heads)

    def recalled(state: Value, rows: Value) -> Value:
        return ops.sum(rows[..., None] * state[:, :, None], 3)

    def step(number: Value, state: Value) -> tuple[Sequence[Value], Sequence[Value]]:
        def now(x: Value) -> Value:
            return Gather(0)(x, number)

        written = now(values)
        if decays and decay is not None:
            state = state * ops.exp(ops.swapaxes(now(by_token(decay, heads)), 2, 3))
        if corrects and rate is not None:
            rates = now(by_token(rate, int(rate.shape[2])))
            written = rates * (written - recalled(state, now(keys)))
        state = state + ops.swapaxes(now(keys), 2, 3) * written
        return [state], [recalled(state, now(queries))]

    first = ops.zeros((batch, heads, depth, values.shape[4])) if past is None else widen(past)
    if same(length, 1):
        (state,), (y,) = step(constant(0, int64), first)
    else:
        (state,), (rows,) = ops.loop(length, step, [first])
        y = ops.swapaxes(rows, 0, 1)
    state = state.astype(query.dtype if past is None else past.dtype)
    return y.reshape(batch, length, -1).astype(query.dtype), state


@converts("LinearAttentionGate", domain=MICROSOFT)
def linear_attention_gate(
    x: Value, bias: Value, scale: Value, rate: Value | None = None
) -> tuple[Value, ...]:
    decay = (scale * ops.softplus(widen(x) + bias)).astype(x.dtype)
    return (decay,) if rate is None else (decay, ops.sigmoid(rate))


@converts("GatedRMSNorm", domain=MICROSOFT)
def gated_rms_norm(
    x: Value, scale: Value, gate: Value, *, activation: str = "silu", epsilon: float = 1e-5
) -> Value:
    activate = choose("activation", activation, {"sigmoid": ops.sigmoid, **_SWISH})
    groups = widen(x).reshape(*x.shape[:-1], -1, scale.size)
    y: Value = ops.rms_norm(groups, scale, -1, epsilon).reshape(x.shape) * activate(widen(gate))
    return y.astype(x.dtype)


@converts("GatedAdd", domain=MICROSOFT)
def gated_add(x: Value, y: Value, gate: Value) -> Value:
    return x + y * gate
