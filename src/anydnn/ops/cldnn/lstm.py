"""clDNN's LSTM, whole and in its two halves."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from anydnn.errors import ShapeError
from anydnn.expr.size import Shape, Size, same
from anydnn.graph import compute
from anydnn.graph.compute import typed_like, widen
from anydnn.graph.node import Value
from anydnn.graph.primitive import primitive
from anydnn.ops.choices import check_choice
from anydnn.ops.cldnn.named_activations import activation
from anydnn.ops.linear import linear
from anydnn.ops.recurrent import IS_BACKWARD, Cell, Direction, LstmState, over_time
from anydnn.ops.shapes import moveaxis, swapaxes, zeros
from anydnn.tensor import dtype as dtypes

_USUAL = ("logistic", "hyperbolic_tan", "hyperbolic_tan")


def _cell(
    activations: Sequence[Any], gate_order: str, clip: float | None, input_forget: bool
) -> Cell:
    if not isinstance(gate_order, str) or sorted(gate_order) != sorted("iofz"):
        raise ShapeError(f"gate_order must have each of i, o, f and z once, got {gate_order!r}")
    if clip is not None and not clip > 0:
        raise ShapeError(f"clip must be positive, or None for no clipping; got {clip}")
    if isinstance(activations, str) or len(activations) != 3:
        raise ShapeError(f"there must be three activations, got {activations!r}")

    def function(choice: Any) -> Callable[[Value], Value]:
        return lambda x: activation(x, *([choice] if isinstance(choice, str) else choice))

    return Cell(list(map(function, activations)), clip, gate_order, input_forget)


def shaped(name: str, operand: Value, shape: Shape, meaning: str) -> Value:
    """The operand in this shape, from which it may differ by axes of size 1 alone."""
    own, wanted = ([n for n in sizes if not same(n, 1)] for sizes in (operand.shape, shape))
    if own != wanted and operand.shape != shape:
        raise ShapeError(f"{name} must be {meaning}, which is {shape}; got {operand.shape}")
    return operand.reshape(shape)


def checked_weights(
    weights: Value, recurrence: Value, bias: Value | None
) -> tuple[Value, Value, Value | None]:
    """The three, each with an axis for the directions first."""
    if min(weights.ndim, recurrence.ndim) < 2:
        raise ShapeError(f"weights {weights.shape} and recurrence {recurrence.shape} need matrices")
    units, ways = recurrence.shape[-1], recurrence.shape[-3] if recurrence.ndim > 2 else 1
    rows, meaning = (ways, 4 * units), "(directions, 4 * units"
    return (
        shaped("weights", weights, (*rows, weights.shape[-1]), meaning + ", features)"),
        shaped("recurrence", recurrence, (*rows, units), meaning + ", units)"),
        None if bias is None else shaped("bias", bias, rows, meaning + ")"),
    )


def checked_state(name: str, state: Value, batch: Size, recurrence: Value) -> Value:
    shape = (batch, recurrence.shape[0], recurrence.shape[2])
    return shaped(name, state, shape, "(batch, directions, units)")


def checked_peepholes(peepholes: Value, recurrence: Value) -> Value:
    shape = (recurrence.shape[0], 3 * recurrence.shape[2])
    return shaped("peepholes", peepholes, shape, "(directions, 3 * units)")


def inputs_by_direction(x: Value, weights: Value) -> list[Value]:
    """(batch, time, features), once if the directions share it and otherwise for each."""
    ways, _, features = weights.shape
    if x.ndim not in (3, 4) or x.shape[-1] != features or x.shape[2:-1] not in ((), (1,), (ways,)):
        raise ShapeError(
            f"the input must be (batch, time, {features}), or (batch, time, {ways}, {features}) "
            f"with one for each direction; got {x.shape}"
        )
    return [x] if x.ndim == 3 else [x[:, :, way] for way in range(x.shape[2])]


def direction_of(direction: Direction | None, weights: Value) -> Direction:
    direction = direction or ("bidirectional" if weights.shape[0] == 2 else "forward")
    check_choice("direction", direction, IS_BACKWARD)
    if len(IS_BACKWARD[direction]) != weights.shape[0]:
        raise ShapeError(f"weights for {weights.shape[0]} direction(s) cannot run {direction}")
    return direction


class LstmResult(NamedTuple):
    sequence: Value
    hidden: Value
    cell: Value


@primitive
def lstm(
    x: Value,
    weights: Value,
    recurrence: Value,
    bias: Value | None = None,
    initial_hidden: Value | None = None,
    initial_cell: Value | None = None,
    peepholes: Value | None = None,
    lengths: Value | None = None,
    clip: float | None = None,
    input_forget: bool = False,
    activations: Sequence[Any] = _USUAL,
    gate_order: str = "iofz",
    direction: Direction | None = None,
) -> LstmResult:
    """An LSTM over x (batch, time, features), or (batch, time, directions, features).

    `weights` is (directions, 4 * units, features), `recurrence` (directions, 4 * units, units),
    `bias` (directions, 4 * units), `peepholes` (directions, 3 * units) and each state (batch,
    directions, units); axes of size 1 may be added or left out. Weights for two directions make it
    bidirectional. `sequence` is (batch, time, directions, units), with zeros beyond a sample's
    length. The other parameters are those of `lstm_elt`.
    """
    finish = _cell(activations, gate_order, clip, input_forget).lstm
    weights, recurrence, bias = checked_weights(weights, recurrence, bias)
    direction = direction_of(direction, weights)
    sources = [swapaxes(source, 0, 1) for source in inputs_by_direction(x, weights)]
    peepholes = None if peepholes is None else checked_peepholes(peepholes, recurrence)[:, None]
    dtype = compute.common_dtype(x, weights, recurrence)
    if not dtypes.is_float(dtype):
        raise ShapeError(f"the input or the weights must be floats, not {dtype}")

    def start(name: str, given: Value | None) -> Value:
        if given is None:
            return zeros((weights.shape[0], x.shape[0], recurrence.shape[2]), dtype)
        return swapaxes(checked_state(name, given, x.shape[0], recurrence), 0, 1).astype(dtype)

    def step(given: Value, hidden: Value, cell: Value) -> LstmState:
        return finish(given + hidden @ swapaxes(recurrence, 1, 2), cell, peepholes)

    states = [start("initial_hidden", initial_hidden), widen(start("initial_cell", initial_cell))]
    every, *finals = over_time(step, sources, weights, bias, states, lengths, direction)
    sequence = moveaxis(every, 2, 0)
    return LstmResult(sequence, *(swapaxes(state, 0, 1).astype(dtype) for state in finals))


@primitive
def lstm_gemm(
    x: Value,
    weights: Value,
    recurrence: Value,
    bias: Value | None = None,
    hidden: Value | None = None,
    direction: int = 0,
) -> Value:
    """One step's sums for the four gates, (batch, 4 * units): x @ Wᵀ + hidden @ Rᵀ + bias.

    The weights are as for `lstm`, and `direction` picks from them. x is (batch, features) and
    `hidden` is (batch, units); either may have an axis for the directions before its last.
    """
    weights, recurrence, bias = checked_weights(weights, recurrence, bias)
    ways = weights.shape[0]
    if not isinstance(direction, int) or not 0 <= direction < ways:
        raise ShapeError(f"the weights have {ways} direction(s), so there is none at {direction!r}")

    def own(name: str, operand: Value, matrix: Value, last: str) -> Value:
        held = ways if operand.ndim > 2 and operand.shape[-2] != 1 else 1
        shape = (*x.shape[:1], held, matrix.shape[2])
        return shaped(name, operand, shape, f"(batch, directions, {last})")[:, direction % held]

    offset = None if bias is None else bias[direction]
    sums = linear(own("the input", x, weights, "features"), weights[direction], offset)
    if hidden is None:
        return sums
    return sums + linear(own("hidden", hidden, recurrence, "units"), recurrence[direction])


@primitive
def lstm_elt(
    gates: Value,
    cell: Value | None = None,
    peepholes: Value | None = None,
    clip: float | None = None,
    input_forget: bool = False,
    activations: Sequence[Any] = _USUAL,
    gate_order: str = "iofz",
) -> LstmState:
    """One step's states from its sums (..., 4 * units): cell = f * cell + i * z, hidden = o * cell.

    `gate_order` spells the order of the input, output and forget gates and the candidate z
    (PyTorch's is "ifzo"); `peepholes` has the gates in that order too. The three `activations`
    serve the gates, z, and the cell before it meets o. Each is a name from `activation`, or a
    tuple of one with its parameters. `clip` bounds each sum, and `input_forget` makes f = 1 - i.
    """
    finish = _cell(activations, gate_order, clip, input_forget).lstm
    if gates.ndim == 0 or gates.shape[-1] % 4 != 0:
        raise ShapeError(f"the gates must be (..., 4 * units), got {gates.shape}")
    shape = (*gates.shape[:-1], gates.shape[-1] // 4)
    cell = zeros(shape) if cell is None else shaped("cell", cell, shape, "(..., units)")
    if peepholes is not None:
        peepholes = shaped("peepholes", peepholes, (3 * shape[-1],), "(3 * units,)")
    return LstmState(*(typed_like(x, gates) for x in finish(widen(gates), cell, peepholes)))
