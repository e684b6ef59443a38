"""Loops whose values change shape from step to step, or whose outputs have no useful bound.

Each axis that changes is a symbol, which the host advances after every step. The body is traced
once, so its guards may cease to hold, as when a sliding window fills up. The loop then ends early,
and its caller goes on with another. Each such loop is a stretch.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from anydnn.errors import ShapeError
from anydnn.expr.size import Size, present
from anydnn.graph.control import Carried, Loop, Resizing
from anydnn.graph.leaves import as_value, constant
from anydnn.graph.movement import Concat, narrow
from anydnn.graph.node import Value, loops_of
from anydnn.graph.trace import Trace
from anydnn.records import record
from anydnn.tensor import dtype as dtypes

Place = tuple[int, int]
"""A carried value's position, and one of its axes."""


class Advance(NamedTuple):
    """What a step gives."""

    following: Sequence[Value]
    outputs: Sequence[Value]
    stops: Value | None
    """A bool that makes this step the last. None if it never is."""


class Outcome(NamedTuple):
    finals: Sequence[Value]
    stacked: Sequence[Value]
    steps: Size
    is_finished: bool


@record
class Stretch:
    op: Loop
    results: Sequence[Value]
    """Whether it has stopped, its sizes, the carried values, and then the stacked outputs."""
    places: Sequence[Place]

    @property
    def takes_every_step(self) -> bool:
        assert self.op.resizing
        return self.op.until is None and not self.op.resizing.guards

    def outcome(self) -> Outcome:
        """The host waits for the sizes, which ends a stage."""
        stopped, sizes, *finals = self.results[: self.op.carried]
        numbers = Concat(0)(stopped.astype(dtypes.int64), sizes)
        has_stopped, steps, *lengths = Trace.current().read_sizes(numbers)
        for (position, axis), length in zip(self.places, lengths, strict=True):
            finals[position] = narrow(finals[position], axis, 0, length)
        stacked = [narrow(x, 0, 0, steps) for x in self.results[self.op.carried :]]
        # One guard, so that one program serves either way of ending.
        return Outcome(finals, stacked, steps, (1 - has_stopped) * (self.op.count - steps) <= 0)


def stretch(count: Size, body: Callable[..., Advance], initial: Sequence[Value]) -> Stretch:
    """Takes up to `count` steps of `body(step as a value, step as a size, *carried)`."""
    scope, places = Trace.current().scope, list[Place]()
    while True:
        token, guards = object(), dict(scope.guards)
        first = (0, *(initial[position].shape[axis] for position, axis in places))
        symbols = tuple(scope.carried(token, present(size)) for size in first)
        lengths = dict(zip(places, symbols[1:], strict=True))
        carried = []
        for position, x in enumerate(initial):
            shape = tuple(lengths.get((position, axis), size) for axis, size in enumerate(x.shape))
            carried.append(Carried(token, 3 + position, shape, x.dtype)())
        following, outputs, stops = body(
            Carried(token, 0, (), dtypes.int64)(), symbols[0], *carried
        )
        if not (more := _changing(carried, following, places, token)):
            break
        places, scope.guards = places + more, guards
    if any(token in loops_of(x.shape) for x in outputs):
        raise ShapeError("an output's shape changes from step to step")
    later = (symbols[0] + 1, *(following[position].shape[axis] for position, axis in places))
    shapes = ((1,), (len(symbols),), *(x.shape for x in carried))
    resizing = Resizing(symbols, first, later, shapes, scope.guards_of(token))
    op = Loop(token, count, 2 + len(initial), None if stops is None else 0, resizing)
    never = constant([False])
    start = [never, _vector(first), *initial]
    each_step = [never if stops is None else stops.reshape(1), _vector(later), *following]
    return Stretch(op, op.apply(*start, *each_step, *outputs), places)


def _changing(
    carried: Sequence[Value], following: Sequence[Value], known: Sequence[Place], loop: object
) -> list[Place]:
    if [(x.dtype, x.ndim) for x in carried] != [(x.dtype, x.ndim) for x in following]:
        raise ShapeError("a carried value's type or rank changes from step to step")
    return [
        (position, axis)
        for position, (x, y) in enumerate(zip(carried, following, strict=True))
        for axis, (before, after) in enumerate(zip(x.shape, y.shape, strict=True))
        if (position, axis) not in known and (loop in loops_of([after]) or before != after)
    ]


def _vector(sizes: Sequence[Size]) -> Value:
    return Concat(0)(*(as_value(size).astype(dtypes.int64).reshape(1) for size in sizes))
