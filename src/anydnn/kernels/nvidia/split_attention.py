"""Descriptor of split_attention.cl."""

from __future__ import annotations

from collections.abc import Iterator
from typing import ClassVar

from anydnn.expr import index
from anydnn.expr.index import ceil_divide, one_if_positive
from anydnn.kernels.accessors import KernelBuilder
from anydnn.kernels.attention import ScoreTile, define_length, padded, padded_depth
from anydnn.kernels.chunks import define_chunk
from anydnn.kernels.examples import SelfCheck, attention_of_few_rows
from anydnn.kernels.nvidia.chunks import CHUNK, define_loading_early, define_narrowing
from anydnn.kernels.nvidia.instructions import define_merging, refusal_without
from anydnn.kernels.problems import AttentionProblem
from anydnn.kernels.split_attention import SplitAttention, rows_of_a_tile, with_heads_as_rows
from anydnn.kernels.template import Parameters, Site
from anydnn.program import Kernel
from anydnn.tensor.dtype import HALVES, float32

_WARPS, _THREADS_FOR_A_UNIT = (16, 8, 4), 512
_UNSPLIT_STEPS = 2
"""Merging the splits takes longer than another step."""
_WORDS_OF_A_PART = 12
_FEW_COLUMNS, _FEW_ROUNDS = 64, 2


class MmaSplitAttention(SplitAttention):
    name = "attention_split_mma"
    files = "attention.cl", "nvidia/chunks.cl", "nvidia/split_attention.cl"
    self_checks: ClassVar = {"": SelfCheck(attention_of_few_rows, {})}
    joins_chains = True

    def refusal(self, problem: AttentionProblem, site: Site) -> str | None:
        if refusal := refusal_without("mma", site.target):
            return refusal
        if problem.dtype not in HALVES:
            return f"it multiplies float16 or bfloat16, not {problem.dtype}"
        if refusal := super().refusal(problem, site):
            return refusal
        return None if list(self.candidates(problem, site)) else "it lacks the local memory"

    def reluctance(self, problem: AttentionProblem, site: Site) -> str | None:
        """As for a batch of short sentences. Its large groups would run in many rounds."""
        columns, joined = problem.column.extent, with_heads_as_rows(problem)
        tiles = joined.batch.extent * ceil_divide(joined.row.extent, rows_of_a_tile(joined))
        is_short = isinstance(columns, int) and columns <= _FEW_COLUMNS
        is_many = site.present(tiles) > _FEW_ROUNDS * site.target.compute_units
        return "most of its warps would have no column" if is_short and is_many else None

    def candidates(self, problem: AttentionProblem, site: Site) -> Iterator[Parameters]:
        for warps in _WARPS:
            tile = self.tile(with_heads_as_rows(problem), {"warps": warps}, site)
            totals = tile.rows * tile.features
            fits = warps * (totals + 2 * tile.rows + 1) * 4 <= site.target.local_bytes
            fits &= warps < 16 or max(tile.depth, tile.features) <= 64  # in so few registers
            if fits and totals // CHUNK <= tile.threads <= site.target.max_group_size:
                yield {"warps": warps}

    def tile(self, problem: AttentionProblem, parameters: Parameters, site: Site) -> ScoreTile:
        threads, features = 32 * parameters["warps"], padded([problem.feature], 64)
        depth = padded_depth(problem, 32)
        return ScoreTile(rows_of_a_tile(problem), threads, depth, features, threads, CHUNK, CHUNK)

    def estimate(self, problem: AttentionProblem, parameters: Parameters, site: Site) -> float:
        """Where it serves at all, no other form can match it."""
        return 1e-3

    define_operand = staticmethod(define_chunk)

    def define_own(
        self, builder: KernelBuilder, problem: AttentionProblem, tile: ScoreTile
    ) -> None:
        define_narrowing(builder, problem.dtype)
        define_length(builder, problem)

    def kernels(
        self, problem: AttentionProblem, parameters: Parameters, site: Site
    ) -> list[Kernel]:
        problem = with_heads_as_rows(problem)
        tile = self.tile(problem, parameters, site)
        builder, tiles = self.accessors(problem, tile, site)
        resident = max(_THREADS_FOR_A_UNIT // tile.threads * 64 // tile.features, 1)
        steps = ceil_divide(problem.column.extent, tile.step)
        # With more tiles than that there is one split, so the counters suffice.
        wanted = resident * site.target.compute_units // index.maximum(tiles, 1)
        most = steps * one_if_positive(steps - _UNSPLIT_STEPS)
        splits = index.maximum(index.minimum(wanted, most), 1)
        builder.define(SPLITS=splits, MAY_SPLIT=splits != 1)
        define_loading_early(builder, resident)
        if splits != 1:
            parts = tiles * splits * one_if_positive(splits - 1)
            words = parts * (tile.rows * tile.features // CHUNK * _WORDS_OF_A_PART)
            define_merging(builder, float32, words, site)
        return [builder.kernel(self.name, self.files, tiles * splits, tile.threads)]
