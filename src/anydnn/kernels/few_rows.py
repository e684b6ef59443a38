"""What the members for a few rows share. Such a product is bound by reading its weights, so they
are read once, straight into registers, and decoded there."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

from anydnn.expr import index, scalar
from anydnn.expr.index import Atom, Coordinate, Index
from anydnn.expr.scalar import Scalar
from anydnn.kernels.accessors import KernelBuilder
from anydnn.kernels.gemm import GemmMember, Side
from anydnn.kernels.problems import GemmProblem
from anydnn.kernels.template import Parameters, Site, Workspace
from anydnn.kernels.walk import Walk, access_cost, accesses
from anydnn.ops.packed import PANEL_ROWS
from anydnn.tensor.dtype import float32

MOST_ROWS = 16
RUN = 8
"""The terms that are written out in a row, which makes each code's place in its word a constant."""
FEWEST_WEIGHT_BYTES = 1 << 18
"""Smaller weights stay in a cache, and tiles serve them as well."""
_ONE = scalar.literal(1, float32)


def is_few(rows: Index) -> bool:
    return isinstance(rows, int) and rows <= MOST_ROWS


def stride_of(load: Scalar, along: Coordinate) -> Index:
    """In bytes, from the first position on this axis to the second."""
    axes = [leaf for leaf in load.leaves if isinstance(leaf, Coordinate)]
    origin: dict[Atom, Index] = dict.fromkeys(axes, 0)
    first, second = (index.substitute(load.indices[0], origin | {along: at}) for at in (0, 1))
    return (second - first) * int(load.detail.dtype.itemsize)


@dataclass(frozen=True)
class Stream:
    """The right operands away from their edges, where k is `depth * step + RUN * run + term`.

    Each is its factor times its scale, and no scale changes within a step.
    """

    batch: Coordinate
    n: Coordinate
    step: Coordinate
    run: Coordinate
    term: Coordinate
    factors: Sequence[Scalar]
    scales: Sequence[Scalar]

    @staticmethod
    def of(sides: Sequence[Side], columns: int, depth: int) -> Stream:
        """For tiles of so many columns."""
        first = sides[0]
        n = Coordinate("n", first.outer.extent // columns * columns)
        step = Coordinate("step", first.k.extent // depth)
        run, term = Coordinate("run", depth // RUN), Coordinate("term", RUN)
        k = depth * step.index + RUN * index.coordinate("run", run.extent) + term.index
        values = scalar.substitute((x.value for x in sides), {first.outer: n.index, first.k: k})

        def factored(x: Scalar) -> Sequence[Scalar]:
            is_product = x.kind == "call" and x.detail == "multiply"
            is_scaled = is_product and x.operands[1].leaves.isdisjoint((run, term))
            return x.operands if is_scaled else (x, _ONE)

        return Stream(first.batch, n, step, run, term, *zip(*map(factored, values), strict=True))

    @property
    def is_scaled(self) -> bool:
        return _ONE not in self.scales

    def walks(self, width: int) -> list[Walk]:
        """From the batch to the term."""
        axes = {"batch": self.batch, "n": self.n, "step": self.step}
        axes |= {"run": self.run, "term": self.term}
        return [Walk(name, (axis,), width if name == "n" else 1) for name, axis in axes.items()]


class FewRows(GemmMember):
    """Its parameter `rows` is how many rows a group takes."""

    joins_chains = False
    tiled: ClassVar[GemmMember]
    """Weights lie as this member has them, so that one copy serves both."""

    def refusal(self, problem: GemmProblem, site: Site) -> str | None:
        if not is_few(problem.m.extent):
            return f"it is for at most {MOST_ROWS} rows"
        return self.refusal_of_operands(problem, site)

    def refusal_of_operands(self, problem: GemmProblem, site: Site) -> str | None:
        """Its kernels are right for any number of rows."""
        n, k = problem.n.extent, problem.k.extent
        if problem.a.value is None or problem.total.dtype != float32 or problem.block_sums:
            return "it multiplies computed rows in float32, and sums nothing else"
        if not (isinstance(n, int) and isinstance(k, int) and n >= PANEL_ROWS and k >= 32):
            return "it needs 16 columns and 32 terms, and that neither changes"
        for b in problem.right_operands:
            is_large = b.weights and n * k * b.dtype.itemsize >= FEWEST_WEIGHT_BYTES
            if not (is_large or b.is_decoded):
                return "its right operand must be large weights, or packed ones"
        sides = self.sides(problem, replace(site, workspace=Workspace()))
        if len({side.outer for side in sides}) > 1:
            return "its right operands must be padded alike"
        return self.refusal_of_layout(problem, sides)

    def refusal_of_layout(self, problem: GemmProblem, sides: Sequence[Side]) -> str | None:
        stream = Stream.of(sides, PANEL_ROWS, RUN)
        walk, memory = Walk("n", (stream.n,), 4), accesses([*stream.factors, *stream.scales])
        if access_cost(walk, memory, on_cpu=False) > len(memory) / 4:
            return "its right operand must lie in whole vectors of columns"
        decoded = scalar.loads(b.value for b in problem.right_operands if b.value)
        strides = (stride_of(load, problem.k) for load in decoded)
        if not all(isinstance(x, int) and x <= PANEL_ROWS * float32.itemsize for x in strides):
            return "packed weights must lie in panels"
        return None

    def estimate(self, problem: GemmProblem, parameters: Parameters, site: Site) -> float:
        """Where it serves at all, no tiles can match it."""
        return 1

    def sides(self, problem: GemmProblem, site: Site) -> list[Side]:
        return [
            Side("b", b.value, problem.batch, problem.n, problem.k, k_major=False)
            if b.value
            else self.tiled.packed(replace(problem, b=b), "b", site)
            for b in problem.right_operands
        ]

    def define_sizes(self, builder: KernelBuilder, problem: GemmProblem) -> None:
        builder.define(
            M=problem.m.extent,
            N=problem.n.extent,
            K=problem.k.extent,
            PRODUCTS=len(problem.totals),
            ROW_SUMS=len(problem.row_sums),
        )

    def add_stream(self, builder: KernelBuilder, stream: Stream, width: int) -> None:
        walks = stream.walks(width)
        builder.define(
            RUN=RUN,
            RUNS=stream.run.extent,
            WHOLE_STEPS=stream.step.extent,
            WHOLE_COLUMNS=stream.n.extent,
        )
        builder.read_many("load_factors", walks, stream.factors)
        builder.read_many("load_scales", walks[:3], stream.scales)

    def add_edges(
        self, builder: KernelBuilder, sides: Sequence[Side], width: int, tile: int
    ) -> None:
        builder.read_many("load_edge", sides[0].walks(width, tile), [side.value for side in sides])

    def left(self, problem: GemmProblem) -> Side:
        assert problem.a.value is not None
        return Side("a", problem.a.value, problem.batch, problem.m, problem.k, k_major=True)

    def add_rows(self, builder: KernelBuilder, problem: GemmProblem, width: int, tile: int) -> None:
        """Each accessor is given its row's sums."""
        a = self.left(problem)
        given = [x.result for x in problem.row_sums] or [scalar.parameter("none", float32, [])]
        builder.read_many("load_a", a.walks(width, tile), [a.value], given)
        builder.read_many("load_one", a.walks(1, tile), [a.value], given)
        if terms := [x.term for x in problem.row_sums]:
            builder.read_many("load_terms", a.walks(width, tile), terms, given)
