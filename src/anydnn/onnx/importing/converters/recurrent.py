"""RNN, GRU and LSTM. One product serves the inputs of all steps; only the recurrence is a loop."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from anydnn import ops
from anydnn.errors import ShapeError
from anydnn.graph.node import Value
from anydnn.onnx.importing.parameters import Floats
from anydnn.onnx.registry import choose, converts
from anydnn.ops.recurrent import IS_BACKWARD, LstmCell, checked_lengths, over_time, reversed_in_time

Activation = Callable[[Value], Value]

# Each function, with the defaults of the alpha and beta that it takes.
_ACTIVATIONS: dict[str, tuple[Callable[..., Value], tuple[float, ...]]] = {
    "relu": (ops.relu, ()),
    "tanh": (ops.tanh, ()),
    "sigmoid": (ops.sigmoid, ()),
    "softsign": (ops.softsign, ()),
    "softplus": (ops.softplus, ()),
    "leakyrelu": (ops.leaky_relu, (0.01,)),
    "elu": (ops.elu, (1.0,)),
    "thresholdedrelu": (lambda x, alpha: ops.where(x > alpha, x, 0), (1.0,)),
    "hardsigmoid": (ops.hard_sigmoid, (0.2, 0.5)),
    "affine": (lambda x, alpha, beta: x * alpha + beta, (1.0, 0.0)),
    "scaledtanh": (lambda x, alpha, beta: ops.tanh(x * beta) * alpha, (1.0, 1.0)),
}


class Direction(NamedTuple):
    """What a cell needs to run in one direction."""

    number: int
    recurrence: Value
    bias: Value
    activations: Sequence[Activation]
    clip: float | None

    def clipped(self, x: Value) -> Value:
        return x if self.clip is None else ops.clip(x, -self.clip, self.clip)


def _activations(names: Sequence[str], alphas: Floats, betas: Floats) -> Iterator[Activation]:
    supplies = iter(alphas), iter(betas)
    for name in names:
        function, defaults = choose("activations", name.lower(), _ACTIVATIONS)
        given = [next(supply, default) for supply, default in zip(supplies, defaults, strict=False)]
        yield partial(lambda function, given, x: function(x, *given), function, given)


def layer(
    cell: Callable[..., Sequence[Value]],
    operands: tuple[Value, Value, Value, Value | None, Value | None],
    initial: Sequence[Value | None],
    defaults: Sequence[str],
    *,
    activations: list[str] | None = None,
    activation_alpha: Floats | None = None,
    activation_beta: Floats | None = None,
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    layout: int = 0,
) -> tuple[Value, ...]:
    """Runs `cell(direction, projected input, *states)` over time, in each direction."""
    x, weights, recurrence, bias, lengths = operands
    backward, width = choose("direction", direction, IS_BACKWARD), recurrence.shape[2]
    if weights.shape[0] != len(backward) or hidden_size not in (None, width):
        raise ShapeError(
            f"the weights {recurrence.shape} do not fit {direction} and {hidden_size} units"
        )
    if clip is not None and not clip >= 0:
        raise ShapeError(f"clip must be positive, or 0 for no clipping; got {clip}")
    clip = clip or None
    x = ops.swapaxes(x, 0, 1) if layout else x
    lengths = None if lengths is None else checked_lengths(lengths, x.shape[1], x.shape[0])
    names = activations or [*defaults] * len(backward)
    functions = list(_activations(names, activation_alpha or [], activation_beta or []))
    bias = ops.zeros((len(backward), 2 * weights.shape[1]), x.dtype) if bias is None else bias
    states = [
        ops.zeros((len(backward), x.shape[1], width), x.dtype)
        if state is None
        else ops.swapaxes(state, 0, layout)
        for state in initial
    ]

    results = []
    for number, is_backward in enumerate(backward):
        input_bias, recurrent_bias = ops.split(bias[number], 2)
        own = functions[number * len(defaults) :][: len(defaults)]
        inputs = ops.linear(
            reversed_in_time(x, lengths) if is_backward else x, weights[number], input_bias
        )
        one_way = partial(cell, Direction(number, recurrence[number], recurrent_bias, own, clip))
        y, *finals = over_time(one_way, inputs, [state[number] for state in states], lengths)
        results.append([reversed_in_time(y, lengths) if is_backward else y, *finals])
    ys, *last = zip(*results, strict=True)
    return ops.moveaxis(ops.stack(ys, 1), 2, 0 if layout else 2), *(
        ops.stack(h, layout) for h in last
    )


@converts("RNN", forwards_to=layer)
def rnn(
    x: Value,
    weights: Value,
    recurrence: Value,
    bias: Value | None = None,
    lengths: Value | None = None,
    initial_h: Value | None = None,
    **attributes: Any,
) -> tuple[Value, ...]:
    def cell(way: Direction, given: Value, h: Value) -> list[Value]:
        return [way.activations[0](way.clipped(given + ops.linear(h, way.recurrence, way.bias)))]

    return layer(cell, (x, weights, recurrence, bias, lengths), [initial_h], ["tanh"], **attributes)


@converts("GRU", forwards_to=layer)
def gru(
    x: Value,
    weights: Value,
    recurrence: Value,
    bias: Value | None = None,
    lengths: Value | None = None,
    initial_h: Value | None = None,
    *,
    linear_before_reset: int = 0,
    **attributes: Any,
) -> tuple[Value, ...]:
    def cell(way: Direction, given: Value, h: Value) -> list[Value]:
        (gate, squash), cut = way.activations, 2 * h.shape[1]
        gates = given[:, :cut] + ops.linear(h, way.recurrence[:cut], way.bias[:cut])
        update, reset = ops.split(gate(way.clipped(gates)), 2, 1)
        recall = partial(ops.linear, weights=way.recurrence[cut:], bias=way.bias[cut:])
        recalled = reset * recall(h) if linear_before_reset else recall(reset * h)
        return [(1 - update) * squash(way.clipped(given[:, cut:] + recalled)) + update * h]

    operands = x, weights, recurrence, bias, lengths
    return layer(cell, operands, [initial_h], ["sigmoid", "tanh"], **attributes)


@converts("LSTM", forwards_to=layer)
def lstm(
    x: Value,
    weights: Value,
    recurrence: Value,
    bias: Value | None = None,
    lengths: Value | None = None,
    initial_h: Value | None = None,
    initial_c: Value | None = None,
    peepholes: Value | None = None,
    *,
    input_forget: int = 0,
    **attributes: Any,
) -> tuple[Value, ...]:
    def cell(way: Direction, given: Value, h: Value, c: Value) -> list[Value]:
        finish = LstmCell(way.activations, "iofz", way.clip, bool(input_forget))
        sums = given + ops.linear(h, way.recurrence, way.bias)
        return list(finish(sums, c, None if peepholes is None else peepholes[way.number]))

    operands = x, weights, recurrence, bias, lengths
    return layer(cell, operands, [initial_h, initial_c], ["sigmoid", "tanh", "tanh"], **attributes)
