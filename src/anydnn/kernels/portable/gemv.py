"""A product with a vector is bound by memory, and tiles would only waste it: it is a reduction."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import replace

from anydnn.expr import scalar
from anydnn.expr.index import Coordinate
from anydnn.expr.scalar import Scalar
from anydnn.kernels.gemm import OPERANDS, GemmMember, Which
from anydnn.kernels.portable.reduce import Reduce
from anydnn.kernels.problems import GemmProblem, ReduceProblem, Reduction
from anydnn.kernels.template import Parameters, Site, Workspace
from anydnn.program import Kernel
from anydnn.target import Target

MOST_VECTORS = 2


def _factor(problem: GemmProblem, which: Which, tiled: GemmMember, site: Site) -> Scalar:
    """Weights lie as the tiled member would have them, so that one copy serves both."""
    operand, outer = (problem.a, problem.m) if which == "a" else (problem.b, problem.n)
    if operand.value is not None:
        return operand.value
    side = tiled.packed(problem, which, site)
    axes = {side.batch: problem.batch, side.outer: outer, side.k: problem.k}
    return scalar.substitute([side.value], {old: new.index for old, new in axes.items()})[0]


def _as_reduction(problem: GemmProblem, tiled: GemmMember, site: Site) -> ReduceProblem:
    term = scalar.call("multiply", *(_factor(problem, which, tiled, site) for which in OPERANDS))
    rows = (problem.batch, problem.m, problem.n)
    if problem.n.extent == 1:
        rows = (problem.n, problem.batch, problem.m)
    sums = Reduction(problem.total, "add", 0, term)
    return ReduceProblem(problem.stores, rows, (problem.k,), ((sums,),))


class Gemv(GemmMember):
    name = "gemv"

    def __init__(self, tiled_member: Callable[[GemmProblem, Site], GemmMember]) -> None:
        self._tiled = tiled_member

    def refusal(self, problem: GemmProblem, site: Site) -> str | None:
        if site.on_cpu:
            return "gemm_cpu has blocks of one row for that"
        extents = (problem.m.extent, problem.n.extent)
        if not any(isinstance(extent, int) and extent <= MOST_VECTORS for extent in extents):
            return f"it multiplies a matrix by at most {MOST_VECTORS} vectors"
        return super().refusal(problem, site)

    def trial(self, kernel: Kernel, target: Target) -> str | None:
        return Reduce().trial(kernel, target)

    def candidates(self, problem: GemmProblem, site: Site) -> Iterable[Parameters]:
        reduction = _as_reduction(
            problem, self._tiled(problem, site), replace(site, workspace=Workspace())
        )
        if not isinstance(problem.m.extent, int) and problem.n.extent not in (1, MOST_VECTORS):
            reduction = replace(reduction, rows=(problem.batch, Coordinate("m", 1), problem.n))
        return Reduce().candidates(reduction, site)

    def estimate(self, problem: GemmProblem, parameters: Parameters, site: Site) -> float:
        """The cycles that it takes to read the matrix, at about 16 bytes for each unit."""
        batch, m, n, k = self.sizes(problem, site)
        return 2000 + batch * m * n * k * problem.b.dtype.itemsize / 16 / site.target.compute_units

    def kernels(self, problem: GemmProblem, parameters: Parameters, site: Site) -> list[Kernel]:
        reduction = _as_reduction(problem, self._tiled(problem, site), site)
        first, *later = Reduce().kernels(reduction, parameters, site)
        return [replace(first, source=replace(first.source, template=self.name)), *later]
