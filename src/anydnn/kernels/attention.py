"""What the forms of attention share."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal

from anydnn.expr import scalar
from anydnn.expr.index import Coordinate, Index, ceil_divide
from anydnn.expr.scalar import Scalar
from anydnn.expr.signature import c_type
from anydnn.kernels.accessors import KernelBuilder
from anydnn.kernels.masks import Mask, mask_of
from anydnn.kernels.problems import AttentionProblem
from anydnn.kernels.template import Parameters, Site, Template
from anydnn.kernels.walk import Walk
from anydnn.program import Kernel
from anydnn.tensor.dtype import DType, float32

FEW_ROWS = 16
_AMPLE = 128
_WAYS = "across rows", "along rows"


@dataclass(frozen=True)
class ScoreTile:
    rows: int
    step: int
    depth: int
    features: int
    threads: int
    load_width: int
    store_width: int
    scores_run: Literal["along rows", "across rows", "singly"] = "along rows"


def has_few_rows(problem: AttentionProblem) -> bool:
    return isinstance(rows := problem.row.extent, int) and rows <= FEW_ROWS


def padded(axes: Iterable[Coordinate], multiple: int) -> int:
    extents = [axis.extent for axis in axes if isinstance(axis.extent, int)]
    return math.ceil(max(extents) / multiple) * multiple


def padded_depth(problem: AttentionProblem, multiple: int) -> int:
    return padded((product.depth for product in problem.products), multiple)


def define_score(
    builder: KernelBuilder,
    name: str,
    problem: AttentionProblem,
    tile: ScoreTile,
    column: Coordinate,
) -> None:
    """`column` stands in for the problem's own, of which it may cover only the first."""
    down, across = (tile.load_width if tile.scores_run == way else 1 for way in _WAYS)
    walks = [
        Walk("batch", (problem.batch,)),
        Walk("row", (problem.row,), down, tile=tile.rows),
        Walk("column", (column,), across, tile=tile.step),
    ]
    values, given = (
        scalar.substitute(roots, {problem.column: column.index})
        for roots in (
            [problem.score, *filter(None, [problem.factor])],
            [product.result for product in problem.products],
        )
    )
    fills = [-math.inf if problem.statistics else 0, 0]
    builder.read_many(name, walks, values, given, fills[: len(values)])


class AttentionForm(Template[AttentionProblem]):
    family = "attention"
    files: ClassVar[tuple[str, ...]]

    def tile(self, problem: AttentionProblem, parameters: Parameters, site: Site) -> ScoreTile:
        raise NotImplementedError

    def work(self, problem: AttentionProblem, tile: ScoreTile, site: Site) -> float:
        """Multiply-adds on the busiest compute unit, those beyond the edges included."""
        rows, columns = (
            axis.extent if isinstance(axis.extent, int) else _AMPLE
            for axis in (problem.row, problem.column)
        )
        groups = max(site.present(problem.batch.extent), 1) * math.ceil(rows / tile.rows)
        each = tile.rows * math.ceil(columns / tile.step) * tile.step
        depth = len(problem.products) * tile.depth + tile.features
        return math.ceil(groups / site.target.compute_units) * each * depth

    @staticmethod
    def define_operand(
        builder: KernelBuilder, name: str, walks: Sequence[Walk], value: Scalar, dtype: DType
    ) -> None:
        builder.read(f"load_{name}", walks, value)

    @staticmethod
    def define_vectors(builder: KernelBuilder, tile: ScoreTile) -> None:
        width = tile.load_width
        builder.define(vector_t=c_type(float32, width), WIDTH=width, VSTORE=f"vstore{width}")

    def define_own(
        self, builder: KernelBuilder, problem: AttentionProblem, tile: ScoreTile
    ) -> None:
        """For the forms in plain OpenCL C, which stop at a sample's length and skip steps."""
        self.define_vectors(builder, tile)
        define_by_product(builder, "load", "batch, line, depth", len(problem.products))
        define_length(builder, problem)
        _define_mask(builder, problem, tile)

    def define_edge_score(
        self, builder: KernelBuilder, problem: AttentionProblem, tile: ScoreTile
    ) -> None:
        define_score(builder, "score", problem, tile, problem.column)

    def accessors(
        self, problem: AttentionProblem, tile: ScoreTile, site: Site
    ) -> tuple[KernelBuilder, Index]:
        """Those that every form has, and the number of tiles."""
        builder, row_tiles = site.builder(), ceil_divide(problem.row.extent, tile.rows)
        builder.define(
            ROWS=tile.rows,
            STEP=tile.step,
            DEPTH=tile.depth,
            ROW_TILES=row_tiles,
            COLUMNS=problem.column.extent,
            PRODUCTS=len(problem.products),
            HAS_FACTOR=problem.factor is not None,
        )
        self.define_own(builder, problem, tile)

        rows, width = _row_walks(problem, tile), tile.load_width
        columns = [rows[0], Walk("column", (problem.column,), tile=tile.step)]
        for p, product in enumerate(problem.products):
            depth = Walk("depth", (product.depth,), width, tile=tile.depth)
            self.define_operand(builder, f"left{p}", [*rows, depth], product.left, problem.dtype)
            self.define_operand(
                builder, f"right{p}", [*columns, depth], product.right, problem.dtype
            )
        features = Walk("feature", (problem.feature,), width, tile=tile.features)
        self.define_operand(builder, "values", [*columns, features], problem.values, problem.dtype)
        self.define_edge_score(builder, problem, tile)
        define_results(builder, problem, tile)
        return builder, problem.batch.extent * row_tiles

    def kernels(
        self, problem: AttentionProblem, parameters: Parameters, site: Site
    ) -> list[Kernel]:
        tile = self.tile(problem, parameters, site)
        builder, tiles = self.accessors(problem, tile, site)
        return [builder.kernel(self.name, ["attention.cl", *self.files], tiles, tile.threads)]


def _row_walks(problem: AttentionProblem, tile: ScoreTile) -> list[Walk]:
    return [Walk("batch", (problem.batch,)), Walk("row", (problem.row,), tile=tile.rows)]


def define_length(builder: KernelBuilder, problem: AttentionProblem) -> None:
    if problem.length:
        builder.read("load_length", [Walk("batch", (problem.batch,))], problem.length)
    length = "(index_t)load_length(batch)" if problem.length else "COLUMNS"
    builder.macro("own_length(batch)", length)


def define_results(builder: KernelBuilder, problem: AttentionProblem, tile: ScoreTile) -> None:
    builder.define(
        FEATURES=tile.features,
        SOFTMAX=bool(problem.statistics),
        ZEROES_NAN_ROWS=problem.zeroes_nan_rows,
    )
    rows, storing = _row_walks(problem, tile), ""
    features = Walk("feature", (problem.feature,), tile.store_width, tile=tile.features)
    builder.write("store", [*rows, features], problem.stores, [problem.total])
    if problem.row_stores:
        builder.write("store_row", rows, problem.row_stores, problem.statistics)
        storing = "const float both[] = {highest, sum}; store_row(batch, row, both);"
    builder.macro("store_statistics(batch, row, highest, sum)", f"{{ {storing} }}")


def _mask_worth_testing(problem: AttentionProblem, tile: ScoreTile) -> Mask | None:
    """One that hides the same columns from many rows is padding, and rarely fills a step."""
    is_plain = problem.statistics and len(problem.products) == 1 and problem.factor is None
    columns = problem.column.extent
    if not is_plain or (isinstance(columns, int) and columns <= tile.step):
        return None
    mask = mask_of(problem.score, problem.products[0].result)
    axes = {problem.column} if has_few_rows(problem) else {problem.column, problem.row}
    return mask if mask and axes <= mask.bias.leaves else None


def _define_mask(builder: KernelBuilder, problem: AttentionProblem, tile: ScoreTile) -> None:
    """What skipping.cl asks for. Only whole steps are tested."""
    mask = _mask_worth_testing(problem, tile)
    builder.define(HAS_MASK=mask is not None)
    if mask is None:
        return
    most_room = "3e4f" if mask.is_rounded else "1e38f"
    builder.define(MASK_IS_ADDED=mask.core is not None, MOST_ROOM=most_room)
    inside = Coordinate("inside", problem.column.extent // tile.step * tile.step)
    bias = scalar.substitute([mask.bias], {problem.column: inside.index})
    rows, columns = _row_walks(problem, tile), Walk("column", (inside,), tile.load_width)
    builder.read_many("bias", [*rows, columns], bias, fills=[-math.inf])
    if mask.core:
        builder.read_many("core", rows[:1], [mask.core], [problem.products[0].result])


def define_by_product(builder: KernelBuilder, verb: str, arguments: str, count: int) -> None:
    """`verb_left(p, ...)` and `verb_right(p, ...)`, for a constant p."""
    for name in (f"{verb}_left", f"{verb}_right"):
        others = "".join(f"(p) == {p} ? {name}{p}({arguments}) : " for p in range(1, count))
        builder.macro(f"{name}(p, {arguments})", f"({others}{name}0({arguments}))")
