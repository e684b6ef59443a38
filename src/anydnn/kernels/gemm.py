"""What the GEMM members share: their operands' directions, the tile grid and split-K."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from anydnn.expr import scalar
from anydnn.expr.index import Coordinate, Index, ceil_divide, minimum
from anydnn.expr.scalar import Scalar
from anydnn.kernels.accessors import KernelBuilder
from anydnn.kernels.portable.reduce import partial_totals
from anydnn.kernels.problems import GemmProblem, Reduction
from anydnn.kernels.template import Site, Template
from anydnn.kernels.walk import Walk, access_cost, accesses
from anydnn.program import Kernel
from anydnn.target import Target
from anydnn.tensor.dtype import DType
from anydnn.tensor.layout import Format, Layout

Which = Literal["a", "b"]
OPERANDS: tuple[Which, Which] = ("a", "b")

_BAND = 16
_SMALL_ELEMENTS, _MOST_TIMES_THE_ROWS = 2**26, 4


@dataclass(frozen=True)
class Needs:
    """What a member asks of the passes that run before it is chosen."""

    load_width: int = 4
    """The elements of an operand that it loads at once."""
    aligned_loads: bool = True
    stored_operands: bool = False
    """Whether it is far faster if they lie in memory, in the very type that it multiplies."""
    plain_matrices: bool = False
    """Whether it is faster still if their rows lie evenly apart."""
    shortest_run: int | None = None
    """From this length, it reads the left operand's runs along k where they lie."""
    fewest_columns: int = 1
    """A product with fewer takes as long."""
    shared_taps: int = 1
    """It fetches a line once for a window's taps along it, if they are so many."""
    sums_rows: bool = False
    """Whether its epilogue can sum over blocks of rows."""


@dataclass(frozen=True)
class Side:
    """One operand, over (batch, outer, k), where `outer` is m for a and n for b."""

    which: Which
    value: Scalar
    batch: Coordinate
    outer: Coordinate
    k: Coordinate
    k_major: bool
    """Whether its neighbours in memory lie along k."""

    def walks(self, width: int, outer_tile: Index = 1, k_tile: Index = 1) -> list[Walk]:
        return [
            Walk("batch", (self.batch,)),
            Walk("outer", (self.outer,), 1 if self.k_major else width, tile=outer_tile),
            Walk("k", (self.k,), width if self.k_major else 1, tile=k_tile),
        ]

    def parts(self, seam: int) -> list[Side]:
        """What lies before this k and what lies beyond, each counted from 0. For 0, itself."""

        def part(start: int, extent: Index) -> Side:
            k = Coordinate(self.k.name, extent)
            (value,) = scalar.substitute([self.value], {self.k: k.index + start})
            return replace(self, value=value, k=k)

        return [part(0, seam), part(seam, self.k.extent - seam)] if seam else [self]

    def cost(self, width: int, site: Site) -> float:
        """Memory instructions for each element, when it is read in vectors of this width."""
        walk = Walk("position", (self.k if self.k_major else self.outer,), width)
        return access_cost(walk, accesses([self.value]), site.on_cpu)


def computed_side(problem: GemmProblem, which: Which, width: int, site: Site) -> Side | None:
    """The operand, read along whichever axis is cheaper; None if it is weights."""
    operand, outer = (problem.a, problem.m) if which == "a" else (problem.b, problem.n)
    if operand.value is None:
        return None
    sides = [
        Side(which, operand.value, problem.batch, outer, problem.k, major)
        for major in (True, False)
    ]
    is_ideal = sides[0].cost(width, site) <= 1 / width
    return sides[0] if is_ideal else min(sides, key=lambda side: side.cost(width, site))


def packed_side(
    problem: GemmProblem,
    which: Which,
    site: Site,
    *,
    k_major: bool = False,
    outer_multiple: int = 1,
    k_multiple: int = 1,
    panels: bool = False,
) -> Side:
    """Weights, zero-padded so that no vector is ragged. `panels` makes blocks of the multiples."""
    operand, outer = (problem.a, problem.m) if which == "a" else (problem.b, problem.n)
    assert operand.weights is not None
    axes = [problem.batch, outer, problem.k]
    multiples = (1, outer_multiple, k_multiple)
    batch, lines, k = padded = [
        Coordinate(a.name, ceil_divide(a.extent, n) * n)
        for a, n in zip(axes, multiples, strict=True)
    ]
    outer_axis, k_axis = (1, 2) if which == "a" else (2, 1)
    logical = (0, outer_axis, k_axis)
    order = logical if k_major or panels else (0, k_axis, outer_axis)
    blocks = (outer_axis, outer_multiple), *[(k_axis, k_multiple)] * (k_multiple > 1)
    size = site.scope.size
    layout = Layout(
        operand.weights.dtype,
        tuple(size(axes[i].extent) for i in logical),
        Format(order, blocks if panels else ()),
        tuple((0, size(padded[i].extent - axes[i].extent)) for i in logical),
    )
    site.workspace.pack(operand.weights, layout)
    value = scalar.load(operand.weights, layout.offset([padded[i].index for i in logical]))
    return Side(which, scalar.convert(value, problem.total.dtype), batch, lines, k, k_major)


@dataclass(frozen=True)
class Tile:
    """One group's share of the product."""

    rows: Index
    columns: int
    depth: int
    splits: int
    threads: int
    store_width: int
    merges_splits: bool = False
    """Whether the kernel itself sums its splits."""
    most_groups: int = 0
    """If set, a group takes several tiles."""
    stays_inside: tuple[bool, bool] = (False, False)
    """For m and n: whether the last tile moves back over its neighbour, and so has no edge."""
    covered_rows: Index | None = None
    """If the tiles cover idle rows too. The template stores those beyond the edge."""
    stores_columns: bool = False
    """Whether the vectors that it stores run along m."""

    @property
    def overruns(self) -> tuple[Index, Index]:
        """The `tile` of a walk along m, and along n."""
        down = self.rows if self.covered_rows is None else self.covered_rows + self.rows
        return 1 if self.stays_inside[0] else down, 1 if self.stays_inside[1] else self.columns


class GemmMember(Template[GemmProblem]):
    family = "gemm"

    def refusal(self, problem: GemmProblem, site: Site) -> str | None:
        return "its epilogue cannot sum over rows" if problem.block_sums else None

    def trial(self, kernel: Kernel, target: Target) -> str | None:
        types = kernel.work.operand_types if kernel.work else ()
        found = target.instruction_for(*(dtype.name for dtype in types))
        return found.title if found else None

    def needs(self, target: Target, dtype: DType) -> Needs | None:
        """For operands of this type, if it is made for them on this target."""
        return None

    def packed(self, problem: GemmProblem, which: Which, site: Site) -> Side:
        """An operand that is weights, laid out as it reads them."""
        return packed_side(problem, which, site, outer_multiple=4)

    @staticmethod
    def sizes(problem: GemmProblem, site: Site) -> tuple[int, int, int, int]:
        """The batch, m, n and k to plan for. One that may change is taken to be ample."""
        axes = (problem.batch, problem.m, problem.n, problem.k)
        batch, m, n, k = (
            max(site.present(axis.extent), 1 if isinstance(axis.extent, int) else ample)
            for axis, ample in zip(axes, (16, 128, 128, 128), strict=True)
        )
        return batch, problem.planned_m or m, n, k

    def finish(
        self,
        builder: KernelBuilder,
        files: Sequence[str],
        problem: GemmProblem,
        tile: Tile,
        site: Site,
    ) -> list[Kernel]:
        """Adds the grid and the store. Splits are summed in order, here or by a second launch."""
        rows, columns, depth, splits = tile.rows, tile.columns, tile.depth, tile.splits
        covered = problem.m.extent if tile.covered_rows is None else tile.covered_rows
        row_tiles = ceil_divide(covered, rows)
        column_tiles = ceil_divide(problem.n.extent, columns)
        steps = ceil_divide(problem.k.extent, depth)
        is_wide = isinstance(column_tiles, int) and column_tiles * 2 >= _BAND
        builder.define(
            ROWS=rows,
            COLUMNS=columns,
            DEPTH=depth,
            BATCH=problem.batch.extent,
            ROW_TILES=row_tiles,
            COLUMN_TILES=column_tiles,
            BAND=_BAND if is_wide and not site.on_cpu else 1,
            STEPS=steps,
            SPLITS=splits,
            SPLIT_STEPS=ceil_divide(steps, splits),
        )
        lasts = problem.m.extent - rows, problem.n.extent - columns
        for axis, last, moves in zip("MN", lasts, tile.stays_inside, strict=True):
            start = f"min(x, (index_t){builder.signature.size(last)})" if moves else "(x)"
            builder.macro(f"{axis}_START(x)", start)
        split = Coordinate("split", 1 if tile.merges_splits else splits)
        stores, later = list(problem.stores), []
        if split.extent != 1:
            total = Reduction(problem.total, "add", 0, problem.total)
            axes = (problem.batch, problem.m, problem.n)
            stores, finishing = partial_totals([total], axes, split, problem.stores, site)
            later.append(finishing)
        down, across = (tile.store_width, 1) if tile.stores_columns else (1, tile.store_width)
        walks = [
            Walk("split", (split,)),
            Walk("batch", (problem.batch,)),
            Walk("m", (problem.m,), down, tile=tile.overruns[0]),
            Walk("n", (problem.n,), across, tile=tile.overruns[1]),
        ]
        builder.write("store", walks, stores, problem.totals)
        groups = row_tiles * column_tiles * problem.batch.extent * splits
        groups = minimum(groups, tile.most_groups) if tile.most_groups else groups
        return [builder.kernel(self.name, ["gemm.cl", *files], groups, tile.threads), *later]


def has_room_to_unpack(m: int, n: int, k: int) -> bool:
    """A large matrix, such as a vocabulary's, is unpacked only beside rows of a like size."""
    return n * k <= max(_SMALL_ELEMENTS, _MOST_TIMES_THE_ROWS * m * (n + k))


def split_counts(tiles: int, steps: int, slots: int, fewest_steps: int) -> list[int]:
    """Ways to cut k, for when the tiles alone cannot fill the device's slots."""
    counts = (2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 256)
    return [1, *(n for n in counts if tiles * n <= 2 * slots and steps >= n * fewest_steps)]
