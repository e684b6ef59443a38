"""Finds runs of small kernels that can share a launch.

Where sizes may change, the run's own kernels stay beside the chain, for the sizes that outgrow it.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import reduce
from itertools import groupby

from anydnn.compiler.homes import Buffers
from anydnn.expr.index import maximum
from anydnn.kernels.chain import WIDE_THREADS, chain
from anydnn.kernels.portable.gemv import MOST_VECTORS
from anydnn.kernels.selector import is_chainable, suits_a_wide_chain
from anydnn.program import Branch, Choose, Kernel, Repeat, Step, kernels_in
from anydnn.program.steps import Work
from anydnn.target import Target

_SHORTEST = 3
# One chain is built on one core.
_MOST_SOURCES = 8
# The device idles while the driver goes through a first launch's arguments.
_MOST_ARGUMENTS = 128


def _chosen_way(step: Choose) -> int:
    """Of a product's ways, a chain takes the first with tiles, which serves vectors too."""
    return bisect_right(step.limits, MOST_VECTORS)


def _links(steps: Iterable[Step]) -> list[Kernel]:
    ways = (x.ways[_chosen_way(x)] if isinstance(x, Choose) else [x] for x in steps)
    return [link for way in ways for link in kernels_in(way)]


def _runs(problems: Iterable[Sequence[Step]], target: Target) -> Iterator[list[Step]]:
    room = min(target.buffers_per_kernel - 1, _MOST_ARGUMENTS)
    run: list[Step] = []
    for steps in problems:
        links = _links([*run, *steps])
        arguments = {argument for link in links for argument in (*link.buffers, *link.sizes)}
        if run and (len({link.source for link in links}) > _MOST_SOURCES or len(arguments) > room):
            yield run
            run = []
        run += steps
    yield run


def _chained(run: Sequence[Step], buffers: Buffers, target: Target) -> Sequence[Step]:
    if len(links := _links(run)) < _SHORTEST:
        return run
    joined = chain(links, buffers.counters(), buffers.nbytes, target)
    if joined.group_size == WIDE_THREADS:  # Its kernels would be no faster apart, at any size.
        return [joined]
    choices = (step for step in run if isinstance(step, Choose))
    beyond = (x.size - limit for x in choices for limit in x.limits[_chosen_way(x) :][:1])
    excess = reduce(maximum, dict.fromkeys(beyond), joined.groups - target.compute_units)
    return [joined if isinstance(excess, int) else Choose(excess, (0,), ((joined,), tuple(run)))]


def _wide_runs(problems: Iterable[list[Step]], target: Target) -> Iterator[list[list[Step]]]:
    """Those of a few rows' products, as a decoder's token has, with what lies between them."""

    def suits(problem: Sequence[Step]) -> bool:
        return all(isinstance(x, Kernel) and suits_a_wide_chain(x, target) for x in problem)

    for are_suited, run in ((key, list(run)) for key, run in groupby(problems, suits)):
        if are_suited and sum(x.family == "gemm" for x in _works(run)) >= _SHORTEST:
            yield run


def _works(problems: Iterable[Sequence[Step]]) -> list[Work]:
    return [link.work for problem in problems for link in _links(problem) if link.work]


def with_chains(steps: Sequence[Step], buffers: Buffers, target: Target) -> tuple[Step, ...]:
    def nested(step: Step) -> Step:
        if isinstance(step, Repeat):
            return replace(step, body=with_chains(step.body, buffers, target))
        if isinstance(step, Branch):
            ways = (with_chains(way, buffers, target) for way in (step.if_true, step.if_false))
            return Branch(step.predicate, *ways)
        return step

    def is_small(problem: Sequence[Step]) -> bool:
        is_plain = isinstance(problem[0], Kernel | Choose)
        return is_plain and all(is_chainable(link, target) for link in _links(problem))

    by_problem = groupby(steps, lambda step: id(step.work if isinstance(step, Kernel) else step))
    problems = [list(own) for _, own in by_problem]
    wide = {id(problem) for run in _wide_runs(problems, target) for problem in run}
    found: list[Step] = []
    for kind, run in groupby(problems, lambda x: "wide" if id(x) in wide else is_small(x)):
        if kind:
            found += (k for own in _runs(run, target) for k in _chained(own, buffers, target))
        else:
            found += (nested(step) for problem in run for step in problem)
    return tuple(found)
