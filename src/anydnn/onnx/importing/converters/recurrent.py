"""RNN, GRU and LSTM."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from anydnn import ops
from anydnn.errors import ShapeError
from anydnn.graph.compute import widen
from anydnn.graph.node import Value
from anydnn.onnx.importing.parameters import Floats
from anydnn.onnx.registry import choose, converts
from anydnn.ops.recurrent import IS_BACKWARD, Cell, Direction, over_time
from anydnn.records import record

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


@record
class _Activation:
    function: Callable[..., Value]
    parameters: tuple[float, ...]

    def __call__(self, x: Value) -> Value:
        return self.function(x, *self.parameters)


def _activations(names: Sequence[str], alphas: Floats, betas: Floats) -> Iterator[Activation]:
    supplies = iter(alphas), iter(betas)
    for name in names:
        function, defaults = choose("activations", name.lower(), _ACTIVATIONS)
        yield _Activation(function, tuple(map(next, supplies, defaults)))


def _by_direction(functions: Sequence[Activation], x: Value) -> Value:
    return ops.stack([function(part) for function, part in zip(functions, x, strict=True)])


def layer(
    step: Callable[..., Sequence[Value]],
    defaults: Sequence[str],
    operands: Sequence[Any],
    *,
    activations: list[str] | None = None,
    activation_alpha: Floats | None = None,
    activation_beta: Floats | None = None,
    clip: float | None = None,
    direction: Direction = "forward",
    hidden_size: int | None = None,
    layout: int = 0,
) -> tuple[Value, ...]:
    """Runs `step(cell, projected input, *states)` over time. `operands` ends with the states."""
    x, weights, recurrence, bias, lengths, *initial = operands
    ways, units = len(choose("direction", direction, IS_BACKWARD)), recurrence.shape[2]
    if weights.shape[0] != ways or hidden_size not in (None, units):
        raise ShapeError(
            f"the weights {recurrence.shape} do not fit {direction} and {hidden_size} units"
        )
    if clip is not None and not clip >= 0:
        raise ShapeError(f"clip must be positive, or 0 for no clipping; got {clip}")
    names, each = activations or [*defaults] * ways, len(defaults)
    functions = list(_activations(names, activation_alpha or [], activation_beta or []))
    by_role = [functions[role : ways * each : each] for role in range(each)]
    if len(functions) < ways * each:
        raise ShapeError(f"it needs {ways * each} activations, got {names}")
    shared = [own[0] if len({*own}) == 1 else partial(_by_direction, own) for own in by_role]
    x = ops.swapaxes(x, 0, layout)
    hidden, *others = (
        ops.zeros((ways, x.shape[1], units), x.dtype) if h is None else ops.swapaxes(h, 0, layout)
        for h in initial
    )
    bias = None if bias is None else ops.add(*ops.split(bias, 2, 1))
    cell, states = partial(step, Cell(shared, clip or None)), [hidden, *map(widen, others)]
    y, *finals = over_time(cell, [x], weights, bias, states, lengths, direction)
    finals = [ops.swapaxes(state, 0, layout).astype(x.dtype) for state in finals]
    return ops.moveaxis(y, 2, 0 if layout else 2), *finals


def _filled(given: Sequence[Value | None], count: int) -> list[Value | None]:
    return [*given, *[None] * (count - len(given))]


@converts("RNN", forwards_to=layer)
def rnn(x: Value, w: Value, r: Value, *rest: Value | None, **attributes: Any) -> tuple[Value, ...]:
    def step(cell: Cell, given: Value, h: Value) -> list[Value]:
        return [cell.activated(0, given + h @ ops.swapaxes(r, 1, 2))]

    return layer(step, ["tanh"], [x, w, r, *_filled(rest, 3)], **attributes)


@converts("GRU", forwards_to=layer)
def gru(
    x: Value, w: Value, r: Value, *rest: Value | None, linear_before_reset: int = 0, **others: Any
) -> tuple[Value, ...]:
    (bias, lengths, initial), last, units = _filled(rest, 3), ops.zeros((), x.dtype), r.shape[2]
    if bias is not None:  # The last part stays with the recurrence, and the rest joins the input.
        bias, last = ops.pad(bias[:, :-units], [0, (0, units)]), bias[:, None, -units:]

    def step(cell: Cell, given: Value, h: Value) -> list[Value]:
        return [cell.gru(given, h, ops.swapaxes(r, 1, 2), last, bool(linear_before_reset))]

    return layer(step, ["sigmoid", "tanh"], [x, w, r, bias, lengths, initial], **others)


@converts("LSTM", forwards_to=layer)
def lstm(
    x: Value, w: Value, r: Value, *rest: Value | None, input_forget: int = 0, **others: Any
) -> tuple[Value, ...]:
    *optional, peepholes = _filled(rest, 5)

    def step(cell: Cell, given: Value, h: Value, c: Value) -> Sequence[Value]:
        sums = given + h @ ops.swapaxes(r, 1, 2)
        cell = cell._replace(input_forget=bool(input_forget))
        return cell.lstm(sums, c, None if peepholes is None else peepholes[:, None])

    return layer(step, ["sigmoid", "tanh", "tanh"], [x, w, r, *optional], **others)
