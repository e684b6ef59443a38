"""Recurrent layers. One product serves the inputs of all steps; only the recurrence is a loop."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

from anydnn.errors import ShapeError
from anydnn.expr.size import Size, same
from anydnn.graph import compute
from anydnn.graph.compute import typed_like, widen
from anydnn.graph.control import loop
from anydnn.graph.node import Value
from anydnn.ops import elementwise
from anydnn.ops.elementwise import where
from anydnn.ops.indexing import take_along_axis
from anydnn.ops.linear import linear
from anydnn.ops.shapes import along, flip, positions, split, stack, zeros
from anydnn.tensor import dtype as dtypes

Direction = Literal["forward", "reverse", "bidirectional"]
IS_BACKWARD = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}


def _checked_lengths(lengths: Value, batch: Size, steps: Size) -> Value:
    if lengths.shape != (batch,) or not dtypes.is_integer(lengths.dtype):
        raise ShapeError(
            f"lengths must be ({batch},) integers, got {lengths.dtype} {lengths.shape}"
        )
    lengths = compute.cast(lengths, dtypes.int64)
    is_valid = (lengths >= 0) & (lengths <= steps)
    fault = compute.require(is_valid, "a length is negative or exceeds the time axis")
    return where(is_valid, lengths, 0) + fault


def reverse_each(x: Value, lengths: Value, time_axis: int = 0, batch_axis: int = 1) -> Value:
    """x with each sample's own steps in reverse, and the rest left in place."""
    time, lengths = positions(x, time_axis), along(lengths, batch_axis, x.ndim)
    return take_along_axis(x, where(time < lengths, lengths - 1 - time, time), time_axis)


def over_time(
    cell: Callable[..., Sequence[Value]],
    sources: Sequence[Value],
    weights: Value,
    bias: Value | None,
    states: Sequence[Value],
    lengths: Value | None,
    direction: Direction,
) -> list[Value]:
    """The first state after each step, and then the final states.

    `sources` has (time, batch, features), once or for each direction. A state is (directions,
    batch, units), and `cell(projected input, *states)` gives the next ones. The directions share
    one loop, as a batch of products, which halves the launches.
    """
    (steps, batch, _), is_backward = sources[0].shape, IS_BACKWARD[direction]
    lengths = None if lengths is None else _checked_lengths(lengths, batch, steps)

    def in_own_order(way: int, by_time: Value) -> Value:
        if not is_backward[way]:
            return by_time
        return flip(by_time, 0) if lengths is None else reverse_each(by_time, lengths)

    def projected(way: int) -> Value:
        by_time = in_own_order(way, sources[way % len(sources)])
        return linear(by_time, weights[way], None if bias is None else bias[way])

    ways = range(len(is_backward))
    inputs = stack(list(map(projected, ways)), 1)

    def step(time: Value, *before: Value) -> tuple[Sequence[Value], Sequence[Value]]:
        found = cell(widen(compute.Gather(0)(inputs, time)), *before)
        after = [new.astype(old.dtype) for new, old in zip(found, before, strict=True)]
        if lengths is None:
            return after, after[:1]
        is_running = (time < lengths)[:, None]
        kept = [where(is_running, new, old) for new, old in zip(after, before, strict=True)]
        return kept, [where(is_running, after[0], 0)]

    if same(steps, 0):
        finals, every = tuple(states), zeros((0, *states[0].shape), states[0].dtype)
    else:
        finals, (every,) = loop(steps, step, states)
    return [
        stack([in_own_order(way, every[:, way]) for way in ways], 1),
        *(x if lengths is None else where(lengths[:, None] > 0, x, 0) for x in finals),
    ]


class LstmState(NamedTuple):
    hidden: Value
    cell: Value


class Cell(NamedTuple):
    """One step of each kind of layer."""

    activations: Sequence[Callable[[Value], Value]]
    """For the gates, for the candidate, and for an LSTM's cell on its way out."""
    clip: float | None
    gate_order: str = "iofz"
    input_forget: bool = False

    def activated(self, which: int, sums: Value) -> Value:
        clipped = sums if self.clip is None else elementwise.clip(sums, -self.clip, self.clip)
        return self.activations[which](clipped)

    def gru(
        self, given: Value, hidden: Value, recurrence: Value, bias: Value, resets_last: bool
    ) -> Value:
        """`bias` is the recurrence's for the candidate, which the reset gate may scale."""
        cut = 2 * hidden.shape[-1]
        gates = given[..., :cut] + hidden @ recurrence[..., :cut]
        update, reset = split(self.activated(0, gates), 2, -1)
        seen = hidden if resets_last else typed_like(reset * hidden, hidden)
        recalled = seen @ recurrence[..., cut:] + bias
        sums = given[..., cut:] + (reset * recalled if resets_last else recalled)
        return (1 - update) * self.activated(1, sums) + update * hidden

    def lstm(self, sums: Value, cell: Value, peepholes: Value | None) -> LstmState:
        parts = dict(zip(self.gate_order, split(sums, 4, -1), strict=True))

        def gate(letter: str, seen: Value) -> Value:
            if peepholes is None:
                return self.activated(0, parts[letter])
            weight = split(peepholes, 3, -1)[self.gate_order.replace("z", "").index(letter)]
            return self.activated(0, parts[letter] + weight * seen)

        admitted = gate("i", cell)
        kept = 1 - admitted if self.input_forget else gate("f", cell)
        cell = kept * cell + admitted * self.activated(1, parts["z"])
        return LstmState(gate("o", cell) * self.activations[2](cell), cell)
