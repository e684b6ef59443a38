"""How gemm.cl stores its totals, and what it sends for beforehand."""

from __future__ import annotations

import math
from itertools import islice

from anydnn.expr import scalar
from anydnn.expr.index import Index
from anydnn.expr.scalar import Scalar
from anydnn.kernels.accessors import KernelBuilder
from anydnn.kernels.few_rows import stride_of
from anydnn.kernels.problems import GemmProblem
from anydnn.kernels.template import Site
from anydnn.kernels.walk import Walk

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


def width_along_rows(n: Index, width: int) -> int:
    """The one with the fewest stores, given that a ragged vector is stored lane by lane."""
    if not isinstance(n, int):
        return width
    narrower = math.gcd(n, width)
    return narrower if n // narrower < n // width + n % width else width
