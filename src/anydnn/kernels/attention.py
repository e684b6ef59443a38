"""What the forms of attention share."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import ClassVar

from anydnn.expr import scalar
from anydnn.expr.index import Coordinate, ceil_divide
from anydnn.expr.scalar import Scalar
from anydnn.kernels.accessors import KernelBuilder
from anydnn.kernels.problems import AttentionProblem
from anydnn.kernels.template import Parameters, Site, Template
from anydnn.kernels.walk import Walk
from anydnn.program import Kernel
from anydnn.tensor.dtype import DType

_AMPLE = 128


@dataclass(frozen=True)
class Tile:
    rows: int
    step: int
    depth: int
    features: int
    threads: int
    load_width: int
    store_width: int
    scores_run_across_rows: bool = False


def padded(axes: Iterable[Coordinate], multiple: int) -> int:
    extents = [axis.extent for axis in axes if isinstance(axis.extent, int)]
    return math.ceil(max(extents) / multiple) * multiple


def padded_depth(problem: AttentionProblem, multiple: int) -> int:
    return padded((product.depth for product in problem.products), multiple)


def define_score(
    builder: KernelBuilder, name: str, problem: AttentionProblem, tile: Tile, column: Coordinate
) -> None:
    """`column` stands in for the problem's own, of which it may cover only the first."""
    down, across = (tile.load_width, 1) if tile.scores_run_across_rows else (1, tile.load_width)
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
    builder.read_many(name, walks, values, fills[: len(values)], given)


class AttentionForm(Template[AttentionProblem]):
    family = "attention"
    files: ClassVar[tuple[str, ...]]

    def tile(self, problem: AttentionProblem, parameters: Parameters, site: Site) -> Tile:
        raise NotImplementedError

    def work(self, problem: AttentionProblem, tile: Tile, site: Site) -> float:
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

    def define_own(self, builder: KernelBuilder, problem: AttentionProblem, tile: Tile) -> None:
        define_by_product(builder, "load", "batch, line, depth", len(problem.products))

    def kernels(
        self, problem: AttentionProblem, parameters: Parameters, site: Site
    ) -> list[Kernel]:
        tile, builder = self.tile(problem, parameters, site), site.builder()
        row_tiles, is_softmax = ceil_divide(problem.row.extent, tile.rows), bool(problem.statistics)
        builder.define(
            ROWS=tile.rows,
            STEP=tile.step,
            DEPTH=tile.depth,
            FEATURES=tile.features,
            ROW_TILES=row_tiles,
            COLUMNS=problem.column.extent,
            PRODUCTS=len(problem.products),
            SOFTMAX=is_softmax,
            HAS_FACTOR=problem.factor is not None,
            ZEROES_NAN_ROWS=problem.zeroes_nan_rows,
        )
        self.define_own(builder, problem, tile)

        batch, width = Walk("batch", (problem.batch,)), tile.load_width
        rows = [batch, Walk("row", (problem.row,), tile=tile.rows)]
        columns = [batch, Walk("column", (problem.column,), tile=tile.step)]
        for p, product in enumerate(problem.products):
            depth = Walk("depth", (product.depth,), width, tile=tile.depth)
            self.define_operand(builder, f"left{p}", [*rows, depth], product.left, problem.dtype)
            self.define_operand(
                builder, f"right{p}", [*columns, depth], product.right, problem.dtype
            )
        features = Walk("feature", (problem.feature,), width, tile=tile.features)
        self.define_operand(builder, "values", [*columns, features], problem.values, problem.dtype)

        define_score(builder, "score", problem, tile, problem.column)
        features = Walk("feature", (problem.feature,), tile.store_width, tile=tile.features)
        builder.write("store", [*rows, features], problem.stores, [problem.total])
        storing = ""
        if problem.row_stores:
            builder.write("store_row", rows, problem.row_stores, problem.statistics)
            storing = "const float both[] = {highest, sum}; store_row(batch, row, both);"
        builder.macro("store_statistics(batch, row, highest, sum)", f"{{ {storing} }}")
        files = ["attention.cl", *self.files]
        return [builder.kernel(self.name, files, problem.batch.extent * row_tiles, tile.threads)]


def define_by_product(builder: KernelBuilder, verb: str, arguments: str, count: int) -> None:
    """`verb_left(p, ...)` and `verb_right(p, ...)`, for a constant p."""
    for name in (f"{verb}_left", f"{verb}_right"):
        others = "".join(f"(p) == {p} ? {name}{p}({arguments}) : " for p in range(1, count))
        builder.macro(f"{name}(p, {arguments})", f"({others}{name}0({arguments}))")
