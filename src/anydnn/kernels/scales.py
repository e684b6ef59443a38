"""On a GPU the best tile for a batch of 1 is a poor one for 64. A product whose m may change
therefore gets a few kernels, each for its own range of m."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from itertools import combinations, groupby, pairwise

from anydnn.expr import index
from anydnn.expr.index import Index, one_if_positive
from anydnn.kernels.few_rows import MOST_ROWS, FewRows
from anydnn.kernels.portable.gemv import MOST_VECTORS, Gemv
from anydnn.kernels.problems import GemmProblem
from anydnn.kernels.template import Parameters, Site, Template
from anydnn.program import Kernel

_MOST_KERNELS = 3
_SCALES = 8
_SCALE_STEP = 3
# The rows of a group, and the most that such groups serve.
_FEW_ROWS = ((1, 2), (8, MOST_ROWS))


def for_every_scale(
    member: Template[GemmProblem],
    problem: GemmProblem,
    parameters: Parameters,
    choose: Callable[[GemmProblem], tuple[float, Parameters]],
    site: Site,
    gemv: Gemv | None,
) -> tuple[list[list[Kernel]], list[int]]:
    """The kernels for each range, and where all but the last range end."""
    m = problem.m.extent
    if isinstance(m, int) or not all(
        isinstance(a.extent, int) for a in (problem.batch, problem.n, problem.k)
    ):
        return [member.kernels(problem, parameters, site)], []
    scales = [int(max(index.least(m), 32)) * _SCALE_STEP**power for power in range(_SCALES)]
    seen = max(site.present(m), scales[0])  # Sizes near those that were met count for the most.
    nearest = min(range(_SCALES), key=lambda s: abs(math.log(scales[s] / seen)))
    scales[nearest] = seen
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
    for p, own_regrets in zip(winners, regrets, strict=True):
        # The last range has no end, so its splits could not be summed in one launch.
        own_regrets[-1] *= p.get("splits", 1) ** 2

    def best_for(run: range) -> tuple[float, int]:
        powers = [16 if scale == nearest else 4 for scale in run]
        return min((sum(map(pow, own[run.start :], powers)), w) for w, own in enumerate(regrets))

    cuts = combinations(range(1, _SCALES), _MOST_KERNELS - 1)
    partitions = ([range(*ends) for ends in pairwise((0, *cut, _SCALES))] for cut in cuts)
    runs = min(partitions, key=lambda runs: sum(best_for(run)[0] for run in runs))
    serving = [best_for(run)[1] for run in runs for _ in run]
    ways, limits, start = [], [], 0
    if gemv and index.least(m) <= MOST_VECTORS:
        usual = next(iter(gemv.candidates(problem, site)))
        ways.append(gemv.kernels(problem, usual, _up_to(MOST_VECTORS, m, site)))
        limits.append(MOST_VECTORS)
    for winner, run in groupby(range(_SCALES), serving.__getitem__):
        # The first range starts from nothing, since in a chain it serves vectors too.
        chosen = {**winners[winner], "least_m": start + 1}
        own = replace(site, in_use=one_if_positive(m - start) if start else 1)
        if (last := max(run)) < _SCALES - 1:
            limits.append(most := int(math.sqrt(scales[last] * scales[last + 1])))
            chosen, own, start = {**chosen, "most_m": most}, _up_to(most, m, own), most
        ways.append(member.kernels(problem, chosen, own))
    return ways, limits


def for_few_rows(
    member: FewRows, problem: GemmProblem, site: Site
) -> tuple[list[list[Kernel]], list[int]]:
    """On any device, the kernels that come before the tiles, and where their ranges end."""
    m = problem.m.extent
    ranges = [x for x in _FEW_ROWS if not isinstance(m, int) and index.least(m) <= x[1]]
    usual = (next(iter(member.candidates(replace(problem, planned_m=x), site))) for x, _ in ranges)
    return [member.kernels(problem, p, site) for p in usual], [limit for _, limit in ranges]


def _up_to(most: int, m: Index, site: Site) -> Site:
    return replace(site, in_use=site.in_use * one_if_positive(most + 1 - m))
