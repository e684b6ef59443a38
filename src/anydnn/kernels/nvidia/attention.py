"""Descriptor of attention.cl."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import ClassVar

from anydnn.expr.index import Coordinate
from anydnn.expr.printer import encode
from anydnn.kernels.accessors import KernelBuilder
from anydnn.kernels.attention import (
    AttentionForm,
    Tile,
    define_by_product,
    define_score,
    padded,
    padded_depth,
)
from anydnn.kernels.examples import SelfCheck, attention
from anydnn.kernels.nvidia.instructions import define_fetch, define_types
from anydnn.kernels.problems import AttentionProblem
from anydnn.kernels.template import Parameters, Site
from anydnn.tensor.dtype import HALVES


class MmaAttention(AttentionForm):
    name, files = "attention_mma", ("nvidia/fragments.cl", "nvidia/attention.cl")
    self_checks: ClassVar = {"": SelfCheck(attention, {})}

    def refusal(self, problem: AttentionProblem, site: Site) -> str | None:
        if not site.target.matrix_instruction("mma"):
            return "it needs an NVIDIA GPU from sm_80, and `portable` off"
        if problem.dtype not in HALVES:
            return f"it multiplies float16 or bfloat16, not {problem.dtype}"
        return None if list(self.candidates(problem, site)) else "it lacks the local memory"

    def candidates(self, problem: AttentionProblem, site: Site) -> Iterator[Parameters]:
        choices = [4, 2]  # Rows that change may be few, and four warps fit a chain.
        if isinstance(problem.row.extent, int):
            needed = math.ceil(problem.row.extent / 16)
            choices = [4, 8, 2, max(math.ceil(needed / max(math.ceil(needed / 8), 1)), 4)]
        for warps in dict.fromkeys(choices):
            tile = self.tile(problem, {"warps": warps}, site)
            lines = len(problem.products) * (tile.rows + 2 * tile.step)
            nbytes = lines * (2 * tile.depth + 16) + 2 * tile.step * (2 * tile.features + 16)
            if nbytes <= site.target.local_bytes:
                yield {"warps": warps}

    def tile(self, problem: AttentionProblem, parameters: Parameters, site: Site) -> Tile:
        warps, features = parameters["warps"], padded([problem.feature], 32)
        return Tile(16 * warps, 64, padded_depth(problem, 16), features, 32 * warps, 8, 8)

    def estimate(self, problem: AttentionProblem, parameters: Parameters, site: Site) -> float:
        """Fewer than four warps leave tensor cores idle, and more share the columns' fetching."""
        tile, warps = self.tile(problem, parameters, site), int(parameters["warps"])
        return self.work(problem, tile, site) * (2.1 if warps < 4 else 0.9 + 0.4 / warps) / 512

    define_operand = staticmethod(define_fetch)

    def define_own(self, builder: KernelBuilder, problem: AttentionProblem, tile: Tile) -> None:
        define_types(builder, problem.dtype, problem.dtype)
        columns = problem.column.extent
        whole, rest = divmod(columns, tile.step) if isinstance(columns, int) else (0, tile.step)
        builder.define(WHOLE_COLUMNS=whole * tile.step, LAST_RUNS=math.ceil(rest / 32))
        inside = Coordinate("inside", whole * tile.step) if whole else problem.column
        define_score(builder, "score_inside", problem, tile, inside)
        builder.macro("NARROW(x)", encode("x", problem.dtype, 8))
        define_by_product(builder, "fetch", "to, batch, line, depth", len(problem.products))
