"""What a kernel has to compute, with all fusion already inside its scalar expressions."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from anydnn.expr.index import Index, Variable
from anydnn.expr.scalar import Buffer, Scalar
from anydnn.tensor.dtype import DType


class Store(NamedTuple):
    buffer: Buffer
    offset: Index
    value: Scalar


@dataclass(frozen=True)
class Problem:
    family: ClassVar[str]
    stores: tuple[Store, ...]


@dataclass(frozen=True)
class MapProblem(Problem):
    family = "map"
    axes: tuple[Variable, ...]
    """From slowest to fastest in memory, here and in the other problems."""


@dataclass(frozen=True)
class Reduction:
    result: Scalar
    """The parameter by which later stages and the stores refer to it."""
    combine: str
    identity: float
    term: Scalar


@dataclass(frozen=True)
class ReduceProblem(Problem):
    """Reduces each row, in stages whose terms may use earlier results. `stores` are for each row."""

    family = "reduce"
    rows: tuple[Variable, ...]
    columns: tuple[Variable, ...]
    stages: tuple[tuple[Reduction, ...], ...]
    element_stores: tuple[Store, ...] = ()

    @property
    def reductions(self) -> list[Reduction]:
        return [reduction for stage in self.stages for reduction in stage]


@dataclass(frozen=True)
class GemmOperand:
    dtype: DType
    """What the numbers are known to fit: a 16-bit type lets tensor cores take them."""
    value: Scalar | None = None
    weights: Buffer | None = None
    """In place of a value: a tensor known before the run, in whatever layout the kernel asks for."""


@dataclass(frozen=True)
class GemmProblem(Problem):
    """total(batch, m, n) is the sum over k of a(batch, m, k) * b(batch, k, n)."""

    family = "gemm"
    batch: Variable
    m: Variable
    n: Variable
    k: Variable
    a: GemmOperand
    b: GemmOperand
    total: Scalar


@dataclass(frozen=True)
class ScanProblem(Problem):
    family = "scan"
    row: Variable
    column: Variable
    reduction: Reduction


@dataclass(frozen=True)
class SortProblem(Problem):
    family = "sort"
    row: Variable
    column: Variable
    key: Scalar
    descending: bool
    position: Scalar


@dataclass(frozen=True)
class ScatterProblem(Problem):
    """total(row, column) is `initial`, combined with each update whose sorted key is the row."""

    family = "scatter"
    row: Variable
    column: Variable
    entry: Variable
    initial: Scalar
    key: Scalar
    update: Scalar
    combine: str
    total: Scalar
