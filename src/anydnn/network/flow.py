"""Takes a run through its bound steps: launches, loops, branches, and sizes that come from data."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from anydnn.errors import InputError
from anydnn.expr.scalar import Buffer
from anydnn.expr.size import Scope
from anydnn.network.resizing import Resizer
from anydnn.network.run import Run, UnservedError
from anydnn.network.sizing import Batch
from anydnn.program import MOST_STEPS, Branch, Read, Repeat
from anydnn.runtime import Device, Memory
from anydnn.runtime.launch import Effects
from anydnn.runtime.script import Script
from anydnn.tensor.dtype import Array

_TURNS_PER_CHECK = 256


class Holder(Protocol):
    """What holds the steps' memory."""

    device: Device

    def location(self, buffer: int, run: Run) -> tuple[Memory, int]:
        """The memory and the offset of the buffer with this id."""

    def settle(self, run: Run) -> None:
        """Waits for what is queued, and raises if any of it met a bad index."""


class Bound(NamedTuple):
    """A step, and for a loop or a branch those inside it."""

    step: Batch | Read | Repeat | Branch
    bodies: Sequence[Sequence[Bound]] = ()
    resizer: Resizer | None = None


def follow(holder: Holder, steps: Sequence[Bound], run: Run) -> None:
    for step, bodies, resizer in steps:
        if isinstance(step, Batch):
            queue(holder, step, run)
        elif isinstance(step, Repeat):
            _repeat(holder, step, bodies[0], resizer, run)
        elif isinstance(step, Branch):
            follow(holder, bodies[0 if _read(holder, step.predicate, 1, run)[0] else 1], run)
        else:
            _learn_sizes(holder, step, run)


def _repeat(
    holder: Holder, step: Repeat, body: Sequence[Bound], resizer: Resizer | None, run: Run
) -> None:
    run.has_looped, known, values = True, len(run.numbers), run.values
    present = Scope(values).present
    count, counter, turns = present(step.count), 0, 0
    while counter < count:
        if step.until and _read(holder, step.until, 1, run)[0]:
            break
        if resizer and not resizer.admits_step(values, run.made):
            break
        steps = min(present(step.stride), count - counter)
        if resizer:
            sizes = resizer.sizes_ahead(values, steps, step.stride)
            steps = len(sizes)
        if counter + steps > MOST_STEPS:
            raise InputError(f"a loop has not ended after {MOST_STEPS:,} steps")
        values[step.counter], values[step.allowed] = counter, steps
        follow(holder, body, run)
        if step.taken and steps > 1:
            steps = int(_read(holder, step.taken, 1, run)[0])
        del run.numbers[known:]  # They would pile up, and no loop is ever recorded.
        counter, turns = counter + steps, turns + 1
        if step.until and turns % _TURNS_PER_CHECK == 0:
            holder.settle(run)  # After a bad index, its condition might hold for ever.
        if resizer:
            values.update(sizes[steps - 1])
    values.pop(step.counter, None)
    values.pop(step.allowed, None)


def _learn_sizes(holder: Holder, step: Read, run: Run) -> None:
    numbers = _read(holder, step.buffer, len(step.meanings), run).tolist()
    holder.settle(run)  # A size that came from a bad index means nothing.
    for meaning, number in zip(step.meanings, numbers, strict=True):
        if isinstance(meaning, str) and number >= 0:
            run.values[meaning] = number
        elif meaning != number:
            raise UnservedError(f"a number read from the device was {number}, not {meaning}")


def _read(holder: Holder, buffer: Buffer, count: int, run: Run) -> Array:
    contents = np.empty(count, buffer.dtype)
    if count:
        memory, offset = holder.location(buffer.id, run)
        holder.device.read(memory, contents, offset)
        run.numbers.append(contents)
    return contents


def queue(holder: Holder, batch: Batch, run: Run, effects: Effects = ()) -> None:
    batch.set_sizes(run.values)
    run.launches += len(batch.active)
    run.operations += batch.operations
    launches = [*batch.pieces] if batch.pieces else batch.active
    if run.timings is None:
        holder.device.backlog.add(batch.operations)
        holder.device.replay(launches, effects)
    else:
        times = dict.fromkeys(batch.active, 0.0)
        for launch, seconds in zip(launches, holder.device.time(launches, effects), strict=True):
            times[batch.pieces.get(launch, launch)] += seconds
        run.timings += ((batch.kernels[launch], seconds) for launch, seconds in times.items())


def record(
    holder: Holder, script: Script, steps: Sequence[Bound], run: Run, numbers: Iterator[Array]
) -> None:
    for step, bodies, _ in steps:
        if isinstance(step, Batch):
            script.launch(step.active)
        elif isinstance(step, Branch):
            x = next(numbers)
            script.expect(*holder.location(step.predicate.id, run), x.tobytes())
            record(holder, script, bodies[0 if x[0] else 1], run, numbers)
        elif isinstance(step, Read) and step.meanings:
            script.expect(*holder.location(step.buffer.id, run), next(numbers).tobytes())
