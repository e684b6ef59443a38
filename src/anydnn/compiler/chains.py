"""Finds runs of small kernels that can share a launch.

Where sizes may change, the run's own kernels stay beside the chain, for the sizes that outgrow it.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby

from anydnn.compiler.homes import Buffers
from anydnn.expr import index
from anydnn.kernels.chain import chain, links_of
from anydnn.kernels.selector import is_chainable
from anydnn.program import Branch, Kernel, Repeat, Step, kernels_in
from anydnn.target import Target

_SHORTEST = 3
# One chain is built on one core.
_MOST_SOURCES = 8
# The device idles while the driver goes through a first launch's arguments.
_MOST_ARGUMENTS = 128


def _runs(problems: Iterable[Sequence[Step]], target: Target) -> Iterator[list[Kernel]]:
    room = min(target.buffers_per_kernel - 1, _MOST_ARGUMENTS)
    run: list[Kernel] = []
    for kernels in problems:
        links = links_of([*run, *kernels_in(kernels)])
        arguments = {argument for link in links for argument in (*link.buffers, *link.sizes)}
        if run and (len({link.source for link in links}) > _MOST_SOURCES or len(arguments) > room):
            yield run
            run = []
        run += kernels_in(kernels)
    yield run


def _chained(run: Sequence[Kernel], buffers: Buffers, target: Target) -> Sequence[Kernel]:
    if len(links := links_of(run)) < _SHORTEST:
        return run
    joined = chain(links, buffers.counters(), buffers.nbytes, target)
    if isinstance(joined.groups, int):
        return [joined]
    fits = index.one_if_positive(target.compute_units + 1 - joined.groups)
    parts = tuple(replace(link, groups=link.groups * fits) for link in links)
    apart = (replace(kernel, groups=kernel.groups * (1 - fits)) for kernel in run)
    return [replace(joined, groups=joined.groups * fits, parts=parts), *apart]


def with_chains(steps: Sequence[Step], buffers: Buffers, target: Target) -> tuple[Step, ...]:
    def nested(step: Step) -> Step:
        if isinstance(step, Repeat):
            return replace(step, body=with_chains(step.body, buffers, target))
        if isinstance(step, Branch):
            ways = (with_chains(way, buffers, target) for way in (step.if_true, step.if_false))
            return Branch(step.predicate, *ways)
        return step

    def is_small(problem: Sequence[Step]) -> bool:
        return isinstance(problem[0], Kernel) and all(
            is_chainable(link, target) for link in links_of(kernels_in(problem))
        )

    by_problem = groupby(steps, lambda step: id(isinstance(step, Kernel) and step.work))
    found: list[Step] = []
    for are_small, problems in groupby((list(own) for _, own in by_problem), is_small):
        if are_small:
            found += (k for run in _runs(problems, target) for k in _chained(run, buffers, target))
        else:
            found += (nested(step) for problem in problems for step in problem)
    return tuple(found)
