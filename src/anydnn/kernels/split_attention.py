"""What the forms of attention for a few rows share, as a decoder needs for each token."""

from __future__ import annotations

import math
from dataclasses import fields, is_dataclass, replace
from typing import Any, ClassVar

from anydnn.expr import index, scalar
from anydnn.expr.index import Coordinate, Index, Substitution, ceil_divide, one_if_positive
from anydnn.expr.scalar import Scalar
from anydnn.kernels.accessors import KernelBuilder
from anydnn.kernels.attention import (
    FEW_ROWS,
    AttentionForm,
    ScoreTile,
    define_results,
    has_few_rows,
)
from anydnn.kernels.problems import AttentionProblem, Store, substitute_stores
from anydnn.kernels.template import Parameters, Site
from anydnn.kernels.walk import Walk
from anydnn.program import Kernel
from anydnn.tensor.dtype import float32

_MOST_ROWS_OF_A_TILE = 8
# With so many, the last groups to finish leave little of the device idle.
_GROUPS_FOR_A_UNIT = 8


def _substituted(item: Any, values: Substitution) -> Any:
    if isinstance(item, Scalar):
        return scalar.substitute([item], values)[0]
    if isinstance(item, Store):
        return substitute_stores([item], values)[0]
    if is_dataclass(item) and not isinstance(item, type):
        parts = {x.name: _substituted(getattr(item, x.name), values) for x in fields(item)}
        return replace(item, **parts)
    return tuple(_substituted(x, values) for x in item) if isinstance(item, tuple) else item


def with_heads_as_rows(problem: AttentionProblem) -> AttentionProblem:
    """Where a graph repeats keys and values for a run of heads, those become rows of one matrix."""
    rows, shared = problem.row.extent, [problem.values, problem.products[0].right]
    assert isinstance(rows, int)
    for heads in range(FEW_ROWS // rows, 1, -1):
        if problem.length or (runs := index.divide_exactly(problem.batch.extent, heads)) is None:
            continue
        batch, row = Coordinate("run", runs), Coordinate("head_and_row", heads * rows)
        places: Substitution = {
            problem.batch: batch.index * heads + row.index // rows,
            problem.row: row.index % rows,
        }
        if not any(row in x.leaves for x in scalar.substitute(shared, places)):
            return replace(_substituted(problem, places), batch=batch, row=row)  # type: ignore[no-any-return]
    return problem


def rows_of_a_tile(problem: AttentionProblem) -> int:
    rows = problem.row.extent
    assert isinstance(rows, int)
    return math.ceil(rows / math.ceil(rows / _MOST_ROWS_OF_A_TILE))


class _Parts:
    """What each split leaves for each row: its totals, its highest score and its sum."""

    def __init__(
        self, problem: AttentionProblem, tile: ScoreTile, splits: Index, site: Site
    ) -> None:
        axes = problem.batch, problem.row, Coordinate("split", splits)
        self.problem, self.tile = problem, tile
        self.count = index.product(axis.extent for axis in axes[:2]) * one_if_positive(splits - 1)
        """The rows that are to be combined."""
        part = index.flatten([axis.index for axis in axes], [axis.extent for axis in axes])
        totals, both = (site.scratch(float32, self.count * splits * n) for n in (tile.features, 2))
        self.total = Store(totals, part * tile.features + problem.feature.index, problem.total)
        self.both = [Store(both, part * 2 + n, x) for n, x in enumerate(problem.statistics)]
        self.walks = [
            Walk("batch", axes[:1]),
            Walk("row", axes[1:2], tile=tile.rows),
            Walk("split", axes[2:]),
            Walk("feature", (problem.feature,), tile.store_width, tile=tile.features),
        ]

    def define_stores(self, builder: KernelBuilder) -> None:
        builder.write("store_total", self.walks, [self.total], [self.problem.total])
        builder.write("store_both", self.walks[:3], self.both, self.problem.statistics)

    def define_loads(self, builder: KernelBuilder) -> None:
        builder.read("load_total", self.walks, scalar.load(*self.total[:2]))
        for name, store in zip(("load_highest", "load_sum"), self.both, strict=True):
            builder.read(name, self.walks[:3], scalar.load(*store[:2]))


class SplitAttention(AttentionForm):
    joins_chains = False
    shortest_split: ClassVar[int]
    """In columns. Up to twice as many, splitting would save less than the second launch costs."""

    def refusal(self, problem: AttentionProblem, site: Site) -> str | None:
        if not has_few_rows(problem):
            return f"it is written for up to {FEW_ROWS} rows"
        is_plain = problem.statistics and len(problem.products) == 1
        return None if is_plain else "it takes a softmax of one product"

    def _splits(self, problem: AttentionProblem, tiles: Index, site: Site) -> Index:
        """It follows the sizes of each run, and so the order of the sums depends on those alone."""
        columns, shortest = problem.column.extent, self.shortest_split
        groups = _GROUPS_FOR_A_UNIT * site.target.compute_units
        wanted = ceil_divide(groups, index.maximum(tiles, 1))
        most = columns // shortest * one_if_positive(columns - 2 * shortest)
        return index.maximum(index.minimum(wanted, most), 1)

    def kernels(
        self, problem: AttentionProblem, parameters: Parameters, site: Site
    ) -> list[Kernel]:
        problem = with_heads_as_rows(problem)
        tile = self.tile(problem, parameters, site)
        builder, tiles = self.accessors(problem, tile, site)
        splits = self._splits(problem, tiles, site)
        builder.define(SPLITS=splits, MAY_SPLIT=splits != 1, COMBINES=False)
        files = ["attention.cl", "split_attention.cl"]
        if splits == 1:
            return [builder.kernel(self.name, [*files, *self.files], tiles, tile.threads)]
        parts, combiner = _Parts(problem, tile, splits, site), site.builder()
        parts.define_stores(builder)
        parts.define_loads(combiner)
        define_results(combiner, problem, tile)
        combiner.define(SPLITS=splits, ALL_ROWS=problem.row.extent, COMBINES=True)
        self.define_vectors(combiner, tile)
        return [
            builder.kernel(self.name, [*files, *self.files], tiles * splits, tile.threads),
            combiner.kernel(self.name, files, parts.count, min(tile.threads, 32)),
        ]
