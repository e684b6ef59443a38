"""On a GPU the best tile for a batch of 1 is a poor one for 64. A product whose m may change
therefore gets a few kernels, each with no groups to launch outside its own range of m."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from itertools import combinations, groupby

from anydnn.expr import index
from anydnn.expr.index import Index, one_if_positive
from anydnn.kernels.portable.gemv import MOST_VECTORS, Gemv
from anydnn.kernels.problems import GemmProblem
from anydnn.kernels.template import Parameters, Site, Template
from anydnn.program import Kernel

_MOST_KERNELS = 3
_SCALES = 8
_SCALE_STEP = 3


def for_every_scale(
    member: Template[GemmProblem],
    problem: GemmProblem,
    parameters: Parameters,
    choose: Callable[[GemmProblem], tuple[float, Parameters]],
    site: Site,
    gemv: Gemv | None,
) -> list[Kernel]:
    m = problem.m.extent
    if isinstance(m, int) or not all(
        isinstance(a.extent, int) for a in (problem.batch, problem.n, problem.k)
    ):
        return member.kernels(problem, parameters, site)
    scales = [int(max(index.least(m), 32)) * _SCALE_STEP**power for power in range(_SCALES)]
    problems = [replace(problem, planned_m=scale) for scale in scales]
    best = [choose(scaled) for scaled in problems]
    winners = list({tuple(p.items()): p for _, p in best}.values())
    regrets = [
        [
            member.estimate(scaled, p, site) / cost
            for scaled, (cost, _) in zip(problems, best, strict=True)
        ]
        for p in winners
    ]
    kept = min(
        combinations(range(len(winners)), min(_MOST_KERNELS, len(winners))),
        key=lambda chosen: sum(min(regrets[w][s] for w in chosen) ** 4 for s in range(_SCALES)),
    )
    kernels: list[Kernel] = []

    def add(template: Template[GemmProblem], chosen: Parameters, active: Index) -> None:
        ranged = replace(site, in_use=active)
        for kernel in template.kernels(problem, chosen, ranged):
            kernels.append(replace(kernel, groups=kernel.groups * active, groups_in_a_chain=0))

    def add_smallest(chosen: Parameters, in_range: Index) -> None:
        """In a chain it serves vectors too, and beyond its range it is too large for one."""
        ranged = replace(site, in_use=in_range)
        for kernel in member.kernels(problem, chosen, ranged):
            apart = kernel.groups * in_range * is_tiled
            chained = kernel.groups + (1 - in_range) * site.target.compute_units
            kernels.append(replace(kernel, groups=apart, groups_in_a_chain=chained))

    is_tiled: Index = 1
    if gemv and index.least(m) <= MOST_VECTORS:
        is_tiled = one_if_positive(m - MOST_VECTORS)
        add(gemv, next(iter(gemv.candidates(problem, site))), 1 - is_tiled)
    for winner, run in groupby(range(_SCALES), lambda s: min(kept, key=lambda w: regrets[w][s])):
        served, chosen = list(run), dict(winners[winner])
        in_range: Index = 1
        if served[-1] < _SCALES - 1:
            chosen["most_m"] = int(scales[served[-1]] * math.sqrt(_SCALE_STEP))
            in_range = one_if_positive(chosen["most_m"] + 1 - m)
        if served[0] == 0:
            add_smallest(chosen, in_range)
        else:
            fewest = int(scales[served[0] - 1] * math.sqrt(_SCALE_STEP))
            add(member, chosen, in_range * one_if_positive(m - fewest))
    return kernels
