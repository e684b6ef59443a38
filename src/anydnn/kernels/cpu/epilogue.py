"""How gemm.cl stores its totals, and what it sends for beforehand."""

from __future__ import annotations

from itertools import islice

from anydnn.expr import scalar
from anydnn.expr.scalar import Scalar
from anydnn.kernels.accessors import KernelBuilder
from anydnn.kernels.few_rows import stride_of
from anydnn.kernels.problems import GemmProblem
from anydnn.kernels.template import Site
from anydnn.kernels.walk import Walk, accesses, best_walk

_MOST_FETCHES = 3


def _written(problem: GemmProblem) -> list[Scalar]:
    return [scalar.load(x.buffer, x.offset) for x in problem.stores]


def add_fetches(builder: KernelBuilder, problem: GemmProblem) -> None:
    """FETCH_ENDS lists the addresses that the epilogue reads or writes row after row."""
    walks = [Walk("batch", (problem.batch,)), Walk("m", (problem.m,)), Walk("n", (problem.n,))]
    touched = scalar.loads([*_written(problem), *(x.value for x in problem.stores)])
    plain = (x for x in touched if len(scalar.loads([x])) == 1 and problem.m in x.leaves)
    streams = (x for x in plain if stride_of(x, problem.n) == x.detail.dtype.itemsize)
    calls = []
    for number, load in enumerate(islice(streams, _MOST_FETCHES * builder.target.prefetches)):
        builder.pointer(f"address{number}", walks, load)
        calls.append(f"FETCH({number}, address{number})")
    builder.define(FETCH_ENDS=" ".join(calls), FETCHES=len(calls))


def lies_by_columns(problem: GemmProblem, width: int, site: Site) -> bool:
    """As a convolution's result does if it is returned. Each number of a row would take a line."""

    def is_by_columns(x: Scalar) -> bool:
        down, across = (site.present(stride_of(x, axis)) for axis in (problem.m, problem.n))
        return bool(down == x.detail.dtype.itemsize != across)

    is_short = isinstance(problem.m.extent, int) and problem.m.extent < width
    written = _written(problem)
    return not is_short and all(len(scalar.loads([x])) == 1 and is_by_columns(x) for x in written)


def width_along_rows(problem: GemmProblem, width: int) -> int:
    """A narrower vector if that is whole, where a wide one would be taken lane by lane."""
    usual = scalar.operands_first((x.value for x in problem.stores), into_sums=False)
    memory = accesses([*_written(problem), *(x for x in usual if x.kind == "load")])
    return best_walk("n", [problem.n], width, memory, on_cpu=True).width
