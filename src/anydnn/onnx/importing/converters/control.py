"""If, Loop and Scan.

Each stays on the device if it can. It cannot if shapes differ between branches, if ranks change
from step to step, or if its body needs a number on the host; then the host decides, and a loop is
unrolled.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn, TypeVar

from anydnn import ops
from anydnn.errors import InputError, ModelError, ShapeError
from anydnn.expr import size as sizes
from anydnn.expr.size import Size
from anydnn.graph import compute
from anydnn.graph.leaves import SizeValue, constant
from anydnn.graph.node import Value
from anydnn.graph.stretches import Advance, stretch
from anydnn.graph.trace import Graph, Trace
from anydnn.onnx.importing import folding
from anydnn.onnx.importing.items import Item, Subgraph
from anydnn.onnx.importing.parameters import Ints, as_sizes
from anydnn.onnx.importing.ragged import Ragged
from anydnn.onnx.reading import limits
from anydnn.onnx.registry import converts, require_defaults
from anydnn.program import MOST_STEPS
from anydnn.tensor import dtype as dtypes

T = TypeVar("T")

_MOST_STRETCHES = 6
_FEW_STEPS = 32
"""So many are written out if they carry sequences, whose elements then stay apart."""


class _NeedsHostError(Exception):
    """The subgraph cannot run on the device alone."""


def _refuse_reading(graph: Graph) -> NoReturn:
    raise _NeedsHostError


def _on_device(body: Subgraph, *inputs: Item, step: Value | None = None) -> list[Value]:
    """A loop gives the number of its `step`, so that each draws other random numbers."""
    trace, stream = Trace.current(), body.stream
    measure, steps = trace.measure, stream.steps
    trace.measure, stream.steps = _refuse_reading, steps if step is None else [*steps, step]
    try:
        outputs = body(*inputs)
    finally:
        trace.measure, stream.steps = measure, steps
    if not all(isinstance(output, Value) for output in outputs):
        raise _NeedsHostError
    return outputs  # type: ignore[return-value]


def _attempt(build: Callable[[], T]) -> T | None:
    """What `build` gives, or None and no trace of the attempt."""
    scope = Trace.current().scope
    guards = dict(scope.guards)
    try:
        return build()
    except limits.LimitError:
        raise
    except (_NeedsHostError, InputError, ModelError, ShapeError):
        # Code that would not have run may well be invalid for these inputs.
        scope.guards = guards
        return None


def _is_true(condition: Any) -> bool:
    """A weight may change, so unlike a parameter a condition that depends on one is read."""
    array = folding.contents(condition)
    return bool((Trace.current().read_array(condition) if array is None else array).item())


@converts("If")
def if_(condition: Value, *, then_branch: Subgraph, else_branch: Subgraph) -> tuple[Item, ...]:
    branches = (lambda: _on_device(then_branch)), (lambda: _on_device(else_branch))
    if folding.contents(condition) is None:
        outputs = _attempt(lambda: ops.cond(condition.reshape(()), *branches))
        if outputs is not None:
            return tuple(outputs)
    return tuple(then_branch() if _is_true(condition) else else_branch())


def _same_types(before: Sequence[Value], after: Sequence[Value]) -> Sequence[Value]:
    if [(x.dtype, x.shape) for x in before] != [(x.dtype, x.shape) for x in after]:
        raise _NeedsHostError
    return after


def _counted_loop(
    body: Subgraph, trips: Size, going: Value, initial: Sequence[Value], may_ignore: bool = False
) -> tuple[Value, ...]:
    """Runs all its trips, so the body's condition must be constantly true unless it is ignored."""

    def step(number: Value, *carried: Value) -> tuple[Sequence[Value], Sequence[Value]]:
        again, *results = _on_device(body, number, going, *carried, step=number)
        if not (may_ignore or folding.contents(again)):
            raise _NeedsHostError
        return _same_types(initial, results[: len(initial)]), results[len(initial) :]

    with body.budget.repeating(trips):
        finals, stacked = ops.loop(trips, step, initial)
    return *finals, *stacked


def _stopping_loop(
    body: Subgraph, trips: Size, going: Value, initial: Sequence[Value], keeps_outputs: bool
) -> tuple[Value, ...]:
    """Ends when the body says so. Its first result is the number of steps that it took."""

    def step(
        number: Value, stopped: Value, taken: Value, *carried: Value
    ) -> tuple[Sequence[Value], Sequence[Value]]:
        again, *results = _on_device(body, number, going, *carried, step=number)
        after = _same_types(initial, results[: len(initial)])
        return [~again.reshape(()), number + 1, *after], results[len(initial) :] * keeps_outputs

    start = [constant(False), constant(0, dtypes.int64), *initial]
    finals, stacked = ops.loop(trips, step, start, until=0)
    return *finals[1:], *stacked


def _in_stretches(
    body: Subgraph, trips: Size, going: Value, carried: Sequence[Value]
) -> tuple[Value, ...] | None:
    """For values that change shape, and outputs that take memory only for the steps run."""
    done: Size = 0
    trace, parts = Trace.current(), []
    guards, readings = dict(trace.scope.guards), len(trace.readings)

    def step(is_size: bool, value: Value, size: Size, *given: Value) -> Advance:
        number = SizeValue(done + size)() if is_size else value + done
        again, *results = _on_device(body, number, going, *given, step=number)
        stops = None if folding.contents(again) else ~again
        return Advance(results[: len(given)], results[len(given) :], stops)

    for _ in range(_MOST_STRETCHES):
        # A step's number may bound a slice if it is a size, but each test of it is then a guard.
        ways = (partial(stretch, trips - done, partial(step, x), carried) for x in (False, True))
        if not (found := next(filter(None, map(_attempt, ways)), None)):
            break
        if found.takes_every_step and trips - done > limits.TRIPS:
            raise _endless()
        carried, stacked, steps, is_finished = found.outcome()
        parts.append(stacked)
        if is_finished:
            return *carried, *map(ops.concatenate, zip(*parts, strict=True))
        done += steps
    trace.scope.guards, trace.readings[readings:] = guards, []
    return None


def _endless() -> limits.LimitError:
    return limits.LimitError(f"it does not end within {limits.TRIPS:,} steps")


def _loop_on_device(
    body: Subgraph,
    trips: Size | None,
    condition: Value,
    initial: Sequence[Any],
    outputs: int,
) -> tuple[Value, ...] | None:
    trace, going = Trace.current(), ops.full(condition.shape, True)
    most = MOST_STEPS + 1 if trips is None else trips
    is_short, has_outputs = most <= limits.TRIPS, outputs > len(initial)
    if counted := _attempt(lambda: _counted_loop(body, most if is_short else 1, going, initial)):
        if is_short:
            return counted
        raise _endless()
    if trace.differentiates and not is_short:
        return _counted_first(body, most, going, initial)
    is_plain = trace.differentiates or not has_outputs
    if is_plain and (stopped := _attempt(lambda: _stopping_loop(body, most, going, initial, True))):
        return stopped[1:]
    if trace.differentiates or trace.measure is _refuse_reading:
        return None
    return _in_stretches(body, most, going, initial)


def _counted_first(
    body: Subgraph, most: Size, going: Value, initial: Sequence[Value]
) -> tuple[Value, ...] | None:
    """A gradient keeps every step's values, so a first pass only counts the steps."""
    draws = body.stream.draws
    if not (first := _attempt(lambda: _stopping_loop(body, most, going, initial, False))):
        return None
    (taken,), body.stream.draws = as_sizes(first[0]), draws
    return _counted_loop(body, taken, going, initial, may_ignore=True)


def _loop_with_sequences(
    body: Subgraph, trips: Size | None, condition: Value, initial: Sequence[Any], outputs: int
) -> tuple[Item, ...] | None:
    """On the device, if the body passes each sequence on as it is, or only appends to it. What it
    appends is then one more output of each step."""
    tensors = [n for n, x in enumerate(initial) if isinstance(x, Value)]
    sequences = [n for n, x in enumerate(initial) if isinstance(x, list | Ragged)]
    grown = [n for n in sequences if body.appends_to(2 + n, 1 + n)]
    kept = [n for n in range(len(initial)) if n not in (*tensors, *grown)]

    def on_tensors(number: Value, going: Value, *carried: Value) -> list[Item]:
        given = dict(enumerate(initial)) | dict(zip(tensors, carried, strict=True))
        made: list[Any] = body.run(number, going, *(given | {n: [] for n in grown}).values())
        again, *results = made
        if any(results[n] is not initial[n] for n in kept):
            raise _NeedsHostError
        added = [results[n][0] for n in grown]
        return [again, *(results[n] for n in tensors), *added, *results[len(initial) :]]

    starts, count = [initial[n] for n in tensors], outputs - len(kept)
    done = _loop_on_device(replace(body, run=on_tensors), trips, condition, starts, count)
    if not done:
        return None
    finals = dict(enumerate(initial)) | dict(zip([*tensors, *grown], done, strict=False))
    finals |= {n: Ragged.of_rows(finals[n]).after(initial[n]) for n in grown}
    return *finals.values(), *done[len(tensors) + len(grown) :]


def _loop_written_out(
    body: Callable[..., list[Item]],
    trips: Size | None,
    going: Any,
    carried: Sequence[Item],
    outputs: int,
) -> tuple[Item, ...]:
    rows: list[list[Any]] = []
    while (trips is None or len(rows) < trips) and _is_true(going):
        going, *results = body(constant(len(rows), dtypes.int64), going, *carried)
        carried = results[: len(carried)]
        rows.append(results[len(carried) :])
    if rows or outputs == len(carried):
        return *carried, *(ops.stack(column) for column in zip(*rows, strict=True))
    samples: Sequence[Any] = body(constant(0, dtypes.int64), going, *carried)[1 + len(carried) :]
    return *carried, *(ops.zeros((0, *x.shape), x.dtype) for x in samples)


@converts("Loop")
def loop(
    trips: Size | None = None,
    condition: Value | None = None,
    *initial: Item,
    body: Subgraph,
    outputs: int,
) -> tuple[Item, ...]:
    trips = None if trips is None else sizes.maximum(trips, 0)
    # The standard ignores the body's condition if there is no first one. Exporters write `break`
    # that way all the same, and onnxruntime obeys it.
    condition = constant(True) if condition is None else condition
    if not _is_true(condition):
        trips = 0
    on_device: tuple[Item, ...] | None = None
    if trips != 0 and all(isinstance(item, Value) for item in initial):
        on_device = _loop_on_device(body, trips, condition, initial, outputs)
    elif trips != 0 and not (isinstance(trips, int) and trips <= _FEW_STEPS):
        on_device = _loop_with_sequences(body, trips, condition, initial, outputs)
    return on_device or _loop_written_out(body, trips, condition, initial, outputs)


def _scan(
    body: Subgraph, states: Sequence[Value], scanned: Sequence[Value]
) -> tuple[Sequence[Value], Sequence[Value]]:
    length = scanned[0].shape[0]
    if any(x.shape[0] != length for x in scanned):
        raise ShapeError(f"the scanned inputs differ in length: {[x.shape for x in scanned]}")

    def rows(number: Value) -> list[Value]:
        return [compute.Gather(0)(x, number) for x in scanned]

    def step(number: Value, *carried: Value) -> tuple[Sequence[Value], Sequence[Value]]:
        results = _on_device(body, *carried, *rows(number), step=number)
        return _same_types(states, results[: len(states)]), results[len(states) :]

    def as_loop_body(number: Value, going: Value, *carried: Value) -> list[Item]:
        return [going, *body(*carried, *rows(number))]

    if on_device := _attempt(lambda: ops.loop(length, step, states)):
        return on_device
    results: Any = _loop_written_out(as_loop_body, length, constant(True), states, outputs=-1)
    return results[: len(states)], results[len(states) :]


def mapped_on_device(body: Subgraph, first: Ragged, others: Sequence[Item]) -> Sequence[Value]:
    """Each of the body's outputs, stacked over the sequences' elements; none if it cannot be."""
    items = [first, *others]
    for x in items:
        is_unfit = isinstance(x, Ragged) and (x.length != first.length or not x.is_uniform)
        if is_unfit or isinstance(x, list):
            return ()

    def step(number: Value) -> tuple[Sequence[Value], Sequence[Value]]:
        elements = (x.at(number) if isinstance(x, Ragged) else x for x in items)
        return (), _on_device(body, *elements, step=number)

    return _attempt(lambda: ops.loop(first.length, step, ())[1]) or ()


@converts("Scan")
def scan(
    *inputs: Any,
    body: Subgraph,
    num_scan_inputs: int,
    directions: Ints | None = None,
    scan_input_axes: Ints | None = None,
    scan_input_directions: Ints | None = None,
    scan_output_axes: Ints | None = None,
    scan_output_directions: Ints | None = None,
    opset: int,
) -> tuple[Value, ...]:
    def steps_first(number: int, x: Value) -> Value:
        backward = scan_input_directions or directions
        x = ops.moveaxis(x, scan_input_axes[number] if scan_input_axes else 0, 0)
        return ops.flip(x, 0) if backward and backward[number] else x

    def as_output(number: int, y: Value) -> Value:
        y = ops.flip(y, 0) if scan_output_directions and scan_output_directions[number] else y
        return ops.moveaxis(y, 0, scan_output_axes[number] if scan_output_axes else 0)

    def run(tensors: Sequence[Value]) -> list[Value]:
        states, scanned = tensors[:-num_scan_inputs], tensors[-num_scan_inputs:]
        finals, stacked = _scan(body, states, [steps_first(n, x) for n, x in enumerate(scanned)])
        return [*finals, *(as_output(n, y) for n, y in enumerate(stacked))]

    if opset >= 9:
        return tuple(run(inputs))
    lengths, *batched = inputs  # in opset 8 every tensor has a batch axis
    require_defaults(sequence_lens=(lengths, None))
    return tuple(map(ops.stack, zip(*map(run, zip(*batched, strict=True)), strict=True)))
