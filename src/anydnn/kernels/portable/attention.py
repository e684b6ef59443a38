"""Descriptors of attention.cl and split_attention.cl."""

from __future__ import annotations

from collections.abc import Iterator

from anydnn.kernels.accessors import KernelBuilder
from anydnn.kernels.attention import AttentionForm, ScoreTile, padded, padded_depth
from anydnn.kernels.problems import AttentionProblem
from anydnn.kernels.split_attention import SplitAttention, rows_of_a_tile
from anydnn.kernels.template import Parameters, Site, power_of_two_below

_SKIPPING = "portable/across_group.cl", "skipping.cl"
# Beyond it, the totals of a group of 64 threads no longer fit their registers.
_NARROW_HEAD = 128


class PortableAttention(AttentionForm):
    name, files = "attention_portable", (*_SKIPPING, "portable/attention.cl")
    joins_chains = False

    def candidates(self, problem: AttentionProblem, site: Site) -> Iterator[Parameters]:
        target = site.target
        is_roomy = target.max_group_size >= 256 and target.local_bytes >= 32 * 1024
        narrow = _NARROW_HEAD // 4 if target.has_few_registers else _NARROW_HEAD
        large = (16,) if padded([problem.feature], 1) > narrow else (16, 8)
        sides = large if is_roomy else (8,) if target.max_group_size >= 64 else (4,)
        is_light = len(problem.products) == 1 and padded([problem.feature], 1) <= _NARROW_HEAD // 2
        if is_roomy and is_light and not target.saves_registers:
            yield {"side": 16, "own_rows": 8}
        yield from ({"side": side} for side in sides)

    def tile(self, problem: AttentionProblem, parameters: Parameters, site: Site) -> ScoreTile:
        side = parameters["side"]
        features = padded([problem.feature], 4 * side)
        rows = side * (2 if site.target.has_few_registers else 4)
        threads = side * rows // parameters.get("own_rows", rows // side)
        return ScoreTile(rows, 4 * side, padded_depth(problem, side), features, threads, 4, 4)

    def define_own(
        self, builder: KernelBuilder, problem: AttentionProblem, tile: ScoreTile
    ) -> None:
        super().define_own(builder, problem, tile)
        saves = builder.target.saves_registers
        builder.define(OWN_ROWS=tile.rows * tile.step // 4 // tile.threads, SAVES_REGISTERS=saves)
        builder.repetition(
            EACH_PRODUCT=len(problem.products), EACH_BLOCK=tile.features // tile.step
        )

    def estimate(self, problem: AttentionProblem, parameters: Parameters, site: Site) -> float:
        tile = self.tile(problem, parameters, site)
        loads: float = 32 / tile.rows * 4 / parameters.get("own_rows", 4)
        return self.work(problem, tile, site) * (1 + loads) / (1e-3 if site.on_cpu else 64)


class PortableSplitAttention(SplitAttention):
    name, files = "attention_split_portable", (*_SKIPPING, "portable/split_attention.cl")
    shortest_split = 128

    def refusal(self, problem: AttentionProblem, site: Site) -> str | None:
        if refusal := super().refusal(problem, site):
            return refusal
        tile = self.tile(problem, {}, site)
        is_covered = tile.features <= tile.threads * tile.load_width
        return None if is_covered else "its groups would be too small for a column's values"

    def tile(self, problem: AttentionProblem, parameters: Parameters, site: Site) -> ScoreTile:
        threads = power_of_two_below(min(site.target.max_group_size, 128))
        depth, features = padded_depth(problem, 8), padded([problem.feature], 8)
        features = power_of_two_below(2 * features - 1)
        return ScoreTile(rows_of_a_tile(problem), threads, depth, features, threads, 8, 8, "singly")

    def define_own(
        self, builder: KernelBuilder, problem: AttentionProblem, tile: ScoreTile
    ) -> None:
        super().define_own(builder, problem, tile)
        builder.repetition(EACH_ROW=tile.rows)

    def estimate(self, problem: AttentionProblem, parameters: Parameters, site: Site) -> float:
        tile = self.tile(problem, parameters, site)
        return self.work(problem, tile, site) / (1e-3 if site.on_cpu else 128)
