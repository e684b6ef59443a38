"""What a kernel has to compute, with all fusion already inside its scalar expressions."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from anydnn.expr import index
from anydnn.expr.index import Coordinate, Index, Substitution
from anydnn.expr.scalar import Buffer, Scalar, loads, operands_first, substitute
from anydnn.tensor.dtype import DType

SEAM_MULTIPLE = 64


def block_rows(rows: Index) -> int:
    """How many of a product's rows its epilogue sums together, or 0 if it cannot."""
    return next((n for n in (64, 32, 16) if isinstance(rows, int) and rows % n == 0), 0)


def _functions(roots: Iterable[Scalar]) -> int:
    return sum(x.kind == "call" for x in operands_first(roots))


class Store(NamedTuple):
    buffer: Buffer
    offset: Index
    value: Scalar


def substitute_stores(stores: Sequence[Store], places: Substitution) -> tuple[Store, ...]:
    values = substitute((store.value for store in stores), places)
    return tuple(
        Store(store.buffer, index.substitute(store.offset, places), value)
        for store, value in zip(stores, values, strict=True)
    )


@dataclass(frozen=True)
class Problem:
    family: ClassVar[str]
    stores: tuple[Store, ...]

    def tuning_key(self) -> str | None:
        """What problems that tune alike have in common; None if there is nothing fixed to tune."""
        return None

    @property
    def points(self) -> Index:
        """The most elements of any one tensor that it touches."""
        roots = [store.value for store in self.stores]
        leaves = {leaf for x in roots for leaf in x.leaves}
        leaves |= {leaf for store in self.stores for leaf in index.leaves(store.offset)}
        return index.product(leaf.extent for leaf in leaves if isinstance(leaf, Coordinate))

    @property
    def operations(self) -> Index:
        """Roughly its arithmetic, with each function counted as one."""
        return self.points * _functions(store.value for store in self.stores)

    def _key(
        self,
        axes: Sequence[Sequence[Coordinate]],
        elements: Sequence[Scalar],
        stores: Sequence[Store],
    ) -> str | None:
        values = [*elements, *(store.value for store in stores)]
        leaves = frozenset().union(
            *(x.leaves for x in values), *(index.leaves(s.offset) for s in stores)
        )
        extents = [[axis.extent for axis in group] for group in axes]
        if any(leaf.is_size for leaf in leaves) or any(
            index.leaves(n) for group in extents for n in group
        ):
            return None

        def access(buffer: Buffer, offset: Index, masks: int = 0) -> str:
            steps = index.by_coordinate(offset).items()
            along = "".join(
                sorted(str(atoms[0])[0] for atoms, step in steps if len(atoms) == 1 and step == 1)
            )
            return f"{buffer.dtype}:{along}:{masks}"

        reads = [access(x.detail, x.indices[0], len(x.indices) - 1) for x in loads(values)]
        writes = [access(store.buffer, store.offset) for store in stores]
        return f"{self.family} {extents} reads {' '.join(reads)} writes {' '.join(writes)}"


@dataclass(frozen=True)
class MapProblem(Problem):
    family = "map"
    axes: tuple[Coordinate, ...]
    """From slowest to fastest in memory, here and in the other problems."""
    siblings: tuple[MapProblem, ...] = ()
    """Further maps for the same launch, which share nothing with this one."""

    @property
    def points(self) -> Index:
        return index.total(index.product(a.extent for a in p.axes) for p in (self, *self.siblings))


@dataclass(frozen=True)
class Reduction:
    result: Scalar
    """The parameter by which later stages and the stores refer to it."""
    combine: str
    identity: float
    term: Scalar


@dataclass(frozen=True)
class ReduceProblem(Problem):
    """Reduces each row, in stages whose terms may use earlier results. `stores` are per row."""

    family = "reduce"
    rows: tuple[Coordinate, ...]
    columns: tuple[Coordinate, ...]
    stages: tuple[tuple[Reduction, ...], ...]
    element_stores: tuple[Store, ...] = ()

    @property
    def reductions(self) -> list[Reduction]:
        return [reduction for stage in self.stages for reduction in stage]

    @property
    def points(self) -> Index:
        return index.product(axis.extent for axis in (*self.rows, *self.columns))

    @property
    def operations(self) -> Index:
        roots = [*(r.term for r in self.reductions), *(s.value for s in self.element_stores)]
        return self.points * (len(self.reductions) + _functions(roots))

    def tuning_key(self) -> str | None:
        terms = [reduction.term for reduction in self.reductions]
        return self._key([self.rows, self.columns], terms, self.stores + self.element_stores)


@dataclass(frozen=True)
class GemmOperand:
    dtype: DType
    """What the numbers are known to fit: a 16-bit type lets tensor cores take them."""
    value: Scalar | None = None
    weights: Buffer | None = None
    """In place of a value: a tensor known before the run, in any layout that is asked for."""
    is_decoded: bool = False
    """Whether the value comes from weights that stay packed."""


@dataclass(frozen=True)
class Twin:
    """A further product of the same left operand and shape, whose total the stores may use too."""

    b: GemmOperand
    total: Scalar


@dataclass(frozen=True)
class GemmProblem(Problem):
    """total(batch, m, n) is the sum over k of a(batch, m, k) * b(batch, k, n)."""

    family = "gemm"
    batch: Coordinate
    m: Coordinate
    n: Coordinate
    k: Coordinate
    a: GemmOperand
    b: GemmOperand
    total: Scalar
    block_sums: tuple[Store, ...] = ()
    """Each of these values is summed over every `block_rows` of m, and stored for the first."""
    planned_m: int | None = None
    """If m may change: a size to choose a kernel for."""
    twins: tuple[Twin, ...] = ()
    row_sums: tuple[Reduction, ...] = ()
    """Sums over k for each m, in order, as a norm has them. `a` uses their results."""
    seam: int = 0
    """If set, a multiple of `SEAM_MULTIPLE`: from this k on, the operands have other sources."""
    allows_tf32: bool = False
    is_rounded: bool = False
    """Whether both operands are TF32 already."""

    @property
    def right_operands(self) -> list[GemmOperand]:
        return [self.b, *(twin.b for twin in self.twins)]

    @property
    def totals(self) -> list[Scalar]:
        return [self.total, *(twin.total for twin in self.twins)]

    @property
    def points(self) -> Index:
        m, n, k = self.m.extent, self.n.extent, self.k.extent
        return self.batch.extent * index.maximum(index.maximum(m * k, k * n), m * n)

    @property
    def operations(self) -> Index:
        axes = self.batch, self.m, self.n, self.k
        return 2 * len(self.totals) * index.product(axis.extent for axis in axes)

    def tuning_key(self) -> str | None:
        factors = [operand.value for operand in (self.a, *self.right_operands) if operand.value]
        key = self._key(
            [(self.batch, self.m, self.n, self.k)], factors, self.stores + self.block_sums
        )
        extras = " twin" * len(self.twins) + " sum" * len(self.row_sums)
        return key and f"{key} in {'tf32' if self.allows_tf32 else self.a.dtype}{extras}"


@dataclass(frozen=True)
class ScanProblem(Problem):
    family = "scan"
    row: Coordinate
    column: Coordinate
    reduction: Reduction


@dataclass(frozen=True)
class SortProblem(Problem):
    family = "sort"
    row: Coordinate
    column: Coordinate
    key: Scalar
    descending: bool
    position: Scalar


@dataclass(frozen=True)
class ScatterProblem(Problem):
    """total(row, column) is `initial`, combined with each update whose sorted key is the row."""

    family = "scatter"
    row: Coordinate
    column: Coordinate
    entry: Coordinate
    initial: Scalar
    key: Scalar
    update: Scalar
    combine: str
    total: Scalar


class Matrix(NamedTuple):
    axes: tuple[Coordinate, Coordinate]
    element: Scalar


@dataclass(frozen=True)
class ForestProblem(Problem):
    """total(row, column) is the result of the core op Forest, with the row of `keys`."""

    family = "forest"
    keys: Matrix
    nodes: Matrix
    roots: Matrix
    leaves: Matrix
    combine: str
    identity: float
    column: Coordinate
    total: Scalar


@dataclass(frozen=True)
class InnerProduct:
    """The sum over depth of left(batch, row, depth) * right(batch, column, depth)."""

    depth: Coordinate
    left: Scalar
    right: Scalar
    result: Scalar


@dataclass(frozen=True)
class AttentionProblem(Problem):
    """total(batch, row, feature) sums weight * values(batch, column, feature) over the columns.

    The weight is `score`, a function of the inner products; or that score's softmax times `factor`.
    """

    family = "attention"
    batch: Coordinate
    row: Coordinate
    column: Coordinate
    feature: Coordinate
    dtype: DType
    """What all the factors are known to fit."""
    products: tuple[InnerProduct, ...]
    score: Scalar
    values: Scalar
    total: Scalar
    statistics: tuple[Scalar, ...] = ()
    """A softmax's maximum and sum for each row; otherwise none."""
    row_stores: tuple[Store, ...] = ()
    factor: Scalar | None = None
    zeroes_nan_rows: bool = False
    length: Scalar | None = None
    """For each of the batch: from this column on, scores are minus infinity and values zeros."""

    @property
    def points(self) -> Index:
        longer = index.maximum(self.row.extent, self.column.extent)
        return self.batch.extent * longer * self.products[0].depth.extent

    @property
    def operations(self) -> Index:
        depth = index.total([self.feature.extent, *(p.depth.extent for p in self.products)])
        return 2 * self.batch.extent * self.row.extent * self.column.extent * depth

    def tuning_key(self) -> str | None:
        axes = (self.batch, self.row, self.column, self.feature, *(p.depth for p in self.products))
        key = self._key([axes], [self.score, self.values], self.stores + self.row_stores)
        return key and f"{key} in {self.dtype}"
