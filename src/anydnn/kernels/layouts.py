"""Asks the selector about a product that no graph holds yet, as how its weights will lie."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from anydnn.expr import scalar
from anydnn.expr.index import Coordinate
from anydnn.expr.scalar import Buffer
from anydnn.kernels.gemm import GemmMember
from anydnn.kernels.problems import GemmOperand, GemmProblem
from anydnn.kernels.selector import rank
from anydnn.kernels.template import Site, Workspace
from anydnn.tensor.dtype import BYTES, DType, computed_as, int32
from anydnn.tensor.layout import Layout

_MANY_ROWS = 128


@dataclass
class _Noting(Workspace):
    layouts: list[Layout] = field(default_factory=list)

    def pack(self, weights: Buffer, layout: Layout) -> None:
        self.layouts.append(layout)


def plain_product(dtype: DType, rows: int, columns: int, depth: int) -> GemmProblem:
    """Of a row-major matrix and weights. It stores nothing."""
    axes = batch, m, n, k = [*map(Coordinate, "bmnk", (1, rows, columns, depth))]
    a = GemmOperand(dtype, scalar.load(Buffer(0, dtype), m.index * depth + k.index))
    b = GemmOperand(dtype, weights=Buffer(1, dtype))
    summed = int32 if dtype in BYTES else computed_as(dtype)
    total = scalar.parameter("result", summed, [axis.index for axis in axes[:3]])
    return GemmProblem((), batch, m, n, k, a, b, total)


def packed_layout(dtype: DType, depth: int, columns: int, site: Site) -> Layout:
    """Of large weights (1, depth, columns)."""
    problem, noting = plain_product(dtype, _MANY_ROWS, columns, depth), _Noting()
    member = rank(problem, site)[0][0].template
    assert isinstance(member, GemmMember)
    member.packed(problem, "b", replace(site, workspace=noting))
    return noting.layouts[0]
