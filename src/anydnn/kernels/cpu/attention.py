"""Descriptors of attention.cl and split_attention.cl."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

from anydnn.expr import index, scalar
from anydnn.expr.index import Coordinate
from anydnn.expr.scalar import Scalar
from anydnn.kernels.accessors import KernelBuilder
from anydnn.kernels.attention import AttentionForm, ScoreTile, padded, padded_depth
from anydnn.kernels.problems import AttentionProblem
from anydnn.kernels.split_attention import SplitAttention, rows_of_a_tile
from anydnn.kernels.template import Parameters, Site
from anydnn.kernels.walk import Walk, access_cost, accesses

_LINE_BYTES = 64
_SKIPPING = "cpu/alone.cl", "skipping.cl", "cpu/skipping.cl"


def _turning_pays(problem: AttentionProblem, width: int) -> bool:
    """Whether it saves the scores more loads than its shuffles cost."""
    memory = accesses(filter(None, [problem.score, problem.factor]))
    across, along = (
        access_cost(Walk("scores", (axis,), width), memory, True) * width
        for axis in (problem.row, problem.column)
    )
    return across - along > (len(problem.products) + 1) * math.log2(width)


class CpuAttention(AttentionForm):
    name, files = "attention_cpu", (*_SKIPPING, "cpu/attention.cl")

    def refusal(self, problem: AttentionProblem, site: Site) -> str | None:
        return None if site.on_cpu else "it is written for a CPU"

    def candidates(self, problem: AttentionProblem, site: Site) -> Iterator[Parameters]:
        """As many as leave room in 32 registers, or in 16, for four times as many sums."""
        most = 5 if site.target.vector_width >= 16 else 2
        return ({"vectors": vectors} for vectors in range(1, most + 1))

    def tile(self, problem: AttentionProblem, parameters: Parameters, site: Site) -> ScoreTile:
        width = max(site.vector_width(4), 4)
        rows, features = parameters["vectors"] * width, padded([problem.feature], width)
        tile = ScoreTile(rows, 64, padded_depth(problem, width), features, 1, width, width)
        return tile if _turning_pays(problem, width) else replace(tile, scores_run="across rows")

    def estimate(self, problem: AttentionProblem, parameters: Parameters, site: Site) -> float:
        tile = self.tile(problem, parameters, site)
        loads = tile.load_width / tile.rows
        return self.work(problem, tile, site) * (1 + loads) / tile.load_width / 2

    def define_own(
        self, builder: KernelBuilder, problem: AttentionProblem, tile: ScoreTile
    ) -> None:
        builder.define(VECTORS=tile.rows // tile.load_width, TURNS=tile.scores_run == "along rows")
        super().define_own(builder, problem, tile)


def _define_prefetch(
    builder: KernelBuilder, name: str, problem: AttentionProblem, value: Scalar, along: Coordinate
) -> None:
    """`prefetch_name(batch, column)` asks for the lines that hold that column."""
    walks, calls = [Walk("batch", (problem.batch,)), Walk("column", (problem.column,))], []
    for n, load in enumerate(scalar.loads([value])):
        start = load.indices[0] - along.index
        if along not in index.leaves(start) and not scalar.lookups(start):
            builder.pointer(f"{name}_at{n}", walks, scalar.load(load.detail, start))
            lines = range(0, padded([along], 1) * load.detail.dtype.itemsize, _LINE_BYTES)
            calls += [f"PREFETCH({name}_at{n}(batch, column) + {at}, 2);" for at in lines]
    builder.macro(f"prefetch_{name}(batch, column)", f"{{ {' '.join(calls)} }}")


class CpuSplitAttention(SplitAttention):
    name, files = "attention_split_cpu", (*_SKIPPING, "cpu/prefetch.cl", "cpu/split_attention.cl")
    shortest_split = 256

    def refusal(self, problem: AttentionProblem, site: Site) -> str | None:
        return super().refusal(problem, site) if site.on_cpu else "it is written for a CPU"

    def tile(self, problem: AttentionProblem, parameters: Parameters, site: Site) -> ScoreTile:
        width = max(site.vector_width(4), 4)
        depth, features = padded_depth(problem, width), padded([problem.feature], width)
        return ScoreTile(rows_of_a_tile(problem), 64, depth, features, 1, width, width)

    def estimate(self, problem: AttentionProblem, parameters: Parameters, site: Site) -> float:
        tile = self.tile(problem, parameters, site)
        return self.work(problem, tile, site) / tile.load_width

    def define_own(
        self, builder: KernelBuilder, problem: AttentionProblem, tile: ScoreTile
    ) -> None:
        """A block of the totals takes up to three quarters of 32 registers, or of 16."""
        vectors, room = tile.features // tile.load_width, 24 if tile.load_width >= 16 else 12
        builder.define(BLOCK=max(n for n in range(1, room // tile.rows + 1) if vectors % n == 0))
        (product,) = problem.products
        _define_prefetch(builder, "right", problem, product.right, product.depth)
        _define_prefetch(builder, "values", problem, problem.values, problem.feature)
        super().define_own(builder, problem, tile)
