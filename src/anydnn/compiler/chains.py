"""Finds runs of small kernels that can share a launch."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby

from anydnn.compiler.fusion import buffers_for_a_kernel
from anydnn.compiler.homes import Buffers
from anydnn.compiler.program import Branch, Repeat, Step, kernels_in
from anydnn.kernels.accessors import Kernel
from anydnn.kernels.chain import chain, is_chainable
from anydnn.target import Target

_SHORTEST = 3
# One chain is built on one core.
_MOST_SOURCES = 8
# The device idles while the driver goes through a first launch's arguments.
_MOST_BUFFERS = 128


def _runs(kernels: Iterable[Kernel], target: Target) -> Iterator[list[Kernel]]:
    room = min(buffers_for_a_kernel(target) - 1, _MOST_BUFFERS)
    run: list[Kernel] = []
    for kernel in kernels:
        longer = [*run, kernel]
        sources, buffers = {k.source for k in longer}, {b for k in longer for b in k.buffers}
        if run and (len(sources) > _MOST_SOURCES or len(buffers) > room):
            yield run
            run = []
        run.append(kernel)
    yield run


def with_chains(steps: Sequence[Step], buffers: Buffers, target: Target) -> tuple[Step, ...]:
    def nested(step: Step) -> Step:
        if isinstance(step, Repeat):
            return replace(step, body=with_chains(step.body, buffers, target))
        if isinstance(step, Branch):
            ways = (with_chains(way, buffers, target) for way in (step.if_true, step.if_false))
            return Branch(step.predicate, *ways)
        return step

    found: list[Step] = []
    for are_small, run in groupby(
        steps, lambda step: isinstance(step, Kernel) and is_chainable(step, target)
    ):
        if not are_small:
            found += map(nested, run)
            continue
        for parts in _runs(kernels_in(list(run)), target):
            is_worthwhile = len(parts) >= _SHORTEST
            found += [chain(parts, buffers.counters(), buffers.nbytes)] if is_worthwhile else parts
    return tuple(found)
