"""`ops.lstm` as ONNX's LSTM."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from anydnn import ops
from anydnn.graph.node import Value
from anydnn.onnx.exporting.operators import operators, retyped
from anydnn.ops.cldnn import lstm as operands
from anydnn.ops.recurrent import Direction
from anydnn.tensor import dtype as dtypes

_ACTIVATIONS = {"logistic": "Sigmoid", "hyperbolic_tan": "Tanh", "relu": "Relu"}
_GATES = "iofz"


def _reordered(x: Value, order: str) -> Value:
    """Axis 1 holds a part for each gate in `order`."""
    wanted = [gate for gate in _GATES if gate in order]
    if list(order) == wanted:
        return x
    parts = dict(zip(order, ops.split(x, len(order), 1), strict=True))
    return ops.concatenate([parts[gate] for gate in wanted], 1)


def lstm(
    y: Value,
    x: Value,
    weights: Value,
    recurrence: Value,
    bias: Value | None,
    initial_hidden: Value | None,
    initial_cell: Value | None,
    peepholes: Value | None,
    lengths: Value | None,
    clip: float | None,
    input_forget: bool,
    activations: Sequence[Any],
    gate_order: str,
    direction: Direction | None,
) -> list[Value] | None:
    if not all(isinstance(name, str) and name in _ACTIVATIONS for name in activations):
        return None
    weights, recurrence, bias = operands.checked_weights(weights, recurrence, bias)
    direction = operands.direction_of(direction, weights)
    (batch, steps), (ways, _, units) = x.shape[:2], recurrence.shape
    if not isinstance(units, int):
        return None
    if bias is not None:  # ONNX has a second bias, for the recurrence
        bias = ops.pad(_reordered(bias, gate_order), [0, (0, 4 * units)])
    if peepholes is not None:
        peepholes = operands.checked_peepholes(peepholes, recurrence)
        peepholes = _reordered(peepholes, gate_order.replace("z", ""))
    states = [
        None
        if state is None
        else operands.checked_state("", state, batch, recurrence).transpose(1, 0, 2)
        for state in (initial_hidden, initial_cell)
    ]
    by_way = [
        _reordered(weights, gate_order),
        _reordered(recurrence, gate_order),
        bias,
        *states,
        peepholes,
    ]

    def layer(source: Value, own: slice, direction: str) -> tuple[Value, ...]:
        held = len(range(ways)[own])
        w, r, b, *others = (v if v is None or held == ways else v[own] for v in by_way)
        counts = None if lengths is None else retyped(lengths, dtypes.int32)
        state = (held, batch, units)
        return operators(
            "LSTM",
            [source.transpose(1, 0, 2), w, r, b, counts, *others],
            [((steps, *state), x.dtype), (state, x.dtype), (state, x.dtype)],
            hidden_size=units,
            direction=direction,
            activations=[_ACTIVATIONS[name] for name in activations] * held,
            clip=None if clip is None else float(clip),
            input_forget=bool(input_forget),
        )

    sources = operands.inputs_by_direction(x, weights)
    if len(sources) == 1:
        sequence, *finals = layer(sources[0], slice(None), direction)
    else:  # ONNX's two directions share their input
        both = map(layer, sources, (slice(0, 1), slice(1, 2)), ("forward", "reverse"))
        sequence, *finals = (ops.concatenate(pair, -3) for pair in zip(*both, strict=True))
    return [sequence.transpose(2, 0, 1, 3), *(state.transpose(1, 0, 2) for state in finals)]
