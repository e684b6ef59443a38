"""The memory plan: buffers that are never alive together share the same bytes of an arena.

The plan fixes only which buffer lies above which, so it holds for every value of the sizes.
"""

from __future__ import annotations

from bisect import bisect
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import count

import numpy as np

from anydnn.errors import OutOfMemoryError
from anydnn.expr.index import Index, ceil_divide
from anydnn.expr.scalar import Buffer
from anydnn.expr.size import Scope
from anydnn.program import Arena, Branch, Choose, Kernel, Read, Repeat, Step, Tenant, kernels_in
from anydnn.program.memory import round_up

# A size that changes moves the buffers above it only in such steps, which saves the host time.
_GROWTH_STEP = 2**14


@dataclass
class _Life:
    stage: int
    first: int
    last: int

    def overlaps(self, other: _Life) -> bool:
        return self.first <= other.last and other.first <= self.last


def lifetimes(stages: Sequence[Sequence[Step]]) -> dict[Buffer, _Life]:
    lives: dict[Buffer, _Life] = {}
    clock, loops = count(), []

    def touch(stage: int, *buffers: Buffer) -> int:
        now = next(clock)
        for buffer in buffers:
            lives.setdefault(buffer, _Life(stage, now, now)).last = now
        return now

    def visit(stage: int, steps: Sequence[Step]) -> None:
        for step in steps:
            if isinstance(step, Kernel):
                touch(stage, *step.buffers)
            elif isinstance(step, Choose):
                visit(stage, list(kernels_in([step])))
            elif isinstance(step, Read):
                touch(stage, step.buffer)
            elif isinstance(step, Branch):
                touch(stage, step.predicate)
                visit(stage, [*step.if_true, *step.if_false])
            elif isinstance(step, Repeat):
                start = touch(stage, *filter(None, [step.until]))
                visit(stage, step.body)
                loops.append(_Life(stage, start, touch(stage)))

    for stage, steps in enumerate(stages):
        visit(stage, steps)
    # Whatever crosses into or out of a loop must outlast all of its steps.
    for loop in loops:
        for life in lives.values():
            if life.overlaps(loop) and not loop.first < life.first <= life.last < loop.last:
                life.first, life.last = min(life.first, loop.first), max(life.last, loop.last)
    return lives


class _Packing:
    """The buffers that have their places in one arena."""

    def __init__(self, most: int) -> None:
        self.offsets: dict[Buffer, int] = {}
        self._boxes = np.empty((4, most), np.int64)

    def lowest_gap(self, size: int, life: _Life) -> int:
        firsts, lasts, starts, ends = self._boxes[:, : len(self.offsets)]
        (rivals,) = np.nonzero((firsts <= life.last) & (lasts >= life.first))
        rivals = rivals[np.argsort(starts[rivals], kind="stable")]
        floors = np.maximum.accumulate(np.append(0, ends[rivals]))
        fits = np.append(floors[:-1] + size <= starts[rivals], True)
        return int(floors[fits.argmax()])

    def add(self, buffer: Buffer, offset: int, size: int, life: _Life) -> None:
        self._boxes[:, len(self.offsets)] = life.first, life.last, offset, offset + size
        self.offsets[buffer] = offset


def _supports(lives: Iterable[_Life]) -> Iterator[tuple[int, ...]]:
    """Stacks the lives in turn, and gives the places of those on which each one comes to rest."""
    times: list[int] = [0]
    tops: list[int | None] = [None]  # each is uppermost from its time until the next
    for place, life in enumerate(lives):
        first, after = bisect(times, life.first) - 1, bisect(times, life.last)
        yield tuple(sorted({top for top in tops[first:after] if top is not None}))
        resumed = [] if times[after : after + 1] == [life.last + 1] else [tops[after - 1]]
        first += times[first] < life.first
        times[first:after] = [life.first, *[life.last + 1] * len(resumed)]
        tops[first:after] = [place, *resumed]


def _pack(
    lives: Mapping[Buffer, _Life], nbytes: Mapping[Buffer, Index], scope: Scope, limit: int
) -> Iterator[Arena]:
    """Largest first, each as low as it fits, in the first arena that has room."""
    sizes = {buffer: round_up(max(scope.present(nbytes[buffer]), 1)) for buffer in lives}
    arenas: list[_Packing] = []
    for buffer in sorted(lives, key=lambda buffer: -sizes[buffer]):
        size, life = sizes[buffer], lives[buffer]
        if size > limit:
            raise OutOfMemoryError(
                f"a tensor needs {size:,} bytes, but the device allocates at most {limit:,} at once"
            )
        for arena in arenas:
            if (offset := arena.lowest_gap(size, life)) + size <= limit:
                break
        else:
            arena, offset = _Packing(len(lives)), 0
            arenas.append(arena)
        arena.add(buffer, offset, size, life)

    for arena in arenas:
        order = sorted(arena.offsets, key=arena.offsets.__getitem__)
        supports = _supports(lives[buffer] for buffer in order)
        yield tuple(Tenant(b, nbytes[b], above) for b, above in zip(order, supports, strict=True))


def plan_memory(
    stages: Sequence[Sequence[Step]],
    nbytes: Mapping[Buffer, Index],
    outside: Container[Buffer],
    scope: Scope,
    limit: int,
) -> list[tuple[Arena, ...]]:
    """Each stage's arenas, for the buffers that it is the first to touch."""
    lives = {buffer: life for buffer, life in lifetimes(stages).items() if buffer not in outside}
    nbytes = {
        b: n if isinstance(n := nbytes[b], int) else ceil_divide(n, _GROWTH_STEP) * _GROWTH_STEP
        for b in lives
    }
    by_stage = (
        {b: life for b, life in lives.items() if life.stage == stage}
        for stage in range(len(stages))
    )
    # A kernel that takes no offsets needs each buffer at the start of an arena.
    kernels = (kernel for steps in stages for kernel in kernels_in(steps))
    alone = {buffer for k in kernels if not k.takes_offsets for buffer in k.buffers}
    # Kept apart, buffers of a fixed size never move, so their kernels need not look them up.
    fixed = {buffer for buffer in lives if isinstance(nbytes[buffer], int)}

    def arenas(born: Mapping[Buffer, _Life]) -> Iterator[Arena]:
        for kind in (lives.keys() - fixed - alone, fixed - alone):
            yield from _pack(
                {b: life for b, life in born.items() if b in kind}, nbytes, scope, limit
            )
        yield from ((Tenant(buffer, nbytes[buffer], ()),) for buffer in born if buffer in alone)

    return [tuple(arenas(born)) for born in by_stage]
