"""Descriptors of attention.cl, with either instruction."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import ClassVar

from anydnn.expr import index, scalar
from anydnn.expr.index import Coordinate, ceil_divide
from anydnn.expr.scalar import Scalar
from anydnn.kernels.accessors import KernelBuilder
from anydnn.kernels.attention import (
    AttentionForm,
    ScoreTile,
    define_by_product,
    define_score,
    has_few_rows,
    padded,
    padded_depth,
)
from anydnn.kernels.bands import LONG_BAND
from anydnn.kernels.examples import SelfCheck, attention
from anydnn.kernels.nvidia.chunks import define_narrowing
from anydnn.kernels.nvidia.instructions import (
    B_AND_WORDS_OF_A,
    define_fetch,
    ptx_types,
    refusal_without,
    register_list,
    wgmma,
)
from anydnn.kernels.nvidia.skipping import banded, define_band
from anydnn.kernels.portable.reduce import finishing_kernel
from anydnn.kernels.problems import AttentionProblem
from anydnn.kernels.roughness import rough
from anydnn.kernels.stored_bands import StoredMask, measured_band
from anydnn.kernels.template import Parameters, Site
from anydnn.program import Kernel
from anydnn.target import Target
from anydnn.tensor.dtype import HALVES

_BAND_BYTES = 16
_REGISTERS_BESIDE_FRAGMENTS = 40


def _with_score(problem: AttentionProblem, score: Scalar) -> AttentionProblem:
    """A gradient computes the softmax's weights again, and they are rounded to 16 bits as well."""
    return replace(problem, score=score if problem.statistics else rough(score))


class TensorCoreAttention(AttentionForm):
    self_checks: ClassVar = {"": SelfCheck(attention, {})}
    instruction: ClassVar[str]
    spare_bytes: ClassVar[int]
    """After each line in local memory."""

    def refusal(self, problem: AttentionProblem, site: Site) -> str | None:
        if refusal := refusal_without(self.instruction, site.target):
            return refusal
        if problem.dtype not in HALVES:
            return f"it multiplies float16 or bfloat16, not {problem.dtype}"
        return None if list(self.candidates(problem, site)) else "it lacks the local memory"

    def local_bytes(self, problem: AttentionProblem, tile: ScoreTile) -> int:
        lines = len(problem.products) * (tile.rows + 2 * tile.step)
        values = 2 * tile.step * (2 * tile.features + self.spare_bytes)
        return lines * (2 * tile.depth + self.spare_bytes) + values + _BAND_BYTES

    define_operand = staticmethod(define_fetch)

    def define_edge_score(
        self, builder: KernelBuilder, problem: AttentionProblem, tile: ScoreTile
    ) -> None:
        """Beyond the edge it repeats the last column, and drops that. No lane then goes apart."""
        columns = problem.column.extent
        whole = Coordinate("whole", ceil_divide(columns, tile.step) * tile.step)
        last: index.Substitution = {problem.column: index.minimum(whole.index, columns - 1)}
        inside = scalar.holds([columns - 1 - whole.index])

        def blanked(x: Scalar, fill: float) -> Scalar:
            (clamped,) = scalar.substitute([x], last)
            return scalar.select(inside, clamped, scalar.literal(fill, x.dtype))

        score = blanked(problem.score, -math.inf if problem.statistics else 0)
        clamped = replace(
            problem, score=score, factor=problem.factor and blanked(problem.factor, 0)
        )
        define_score(builder, "score", clamped, replace(tile, rows=1, step=1), whole)

    def define_own(
        self, builder: KernelBuilder, problem: AttentionProblem, tile: ScoreTile
    ) -> None:
        define_narrowing(builder, problem.dtype)
        define_by_product(builder, "fetch", "to, batch, line, depth", len(problem.products))

    def kernels(
        self, problem: AttentionProblem, parameters: Parameters, site: Site
    ) -> list[Kernel]:
        tile, found = self.tile(problem, parameters, site), banded(problem, site)
        problem = _with_score(problem, problem.score)
        builder, tiles = self.accessors(problem, tile, site)
        builder.define(BANDED=found is not None, ALL_ROWS=problem.row.extent)
        columns, earlier = problem.column.extent, []
        inside = Coordinate("inside", ceil_divide(columns, tile.step) * tile.step)
        if isinstance(found, StoredMask):
            found, measuring = measured_band(problem, found, site)
            earlier.append(finishing_kernel(measuring, site))
        if found:
            earlier.append(define_band(builder, problem, found, tile, site))
            clear = _with_score(problem, found.clear)
        else:
            clear, rest = problem, columns % tile.step if isinstance(columns, int) else tile.step
            builder.define(
                WHOLE_COLUMNS=columns // tile.step * tile.step, LAST_RUNS=math.ceil(rest / 32)
            )
        define_score(builder, "clear_score", clear, replace(tile, rows=1, step=1), inside)
        files = ["attention.cl", "nvidia/fragments.cl", *self.files, "nvidia/attention.cl"]
        return [*earlier, builder.kernel(self.name, files, tiles, tile.threads)]


class MmaAttention(TensorCoreAttention):
    name, instruction, spare_bytes = "attention_mma", "mma", 16
    files = ("nvidia/attention_mma.cl",)

    def candidates(self, problem: AttentionProblem, site: Site) -> Iterator[Parameters]:
        choices = [4, 2]  # Rows that change may be few, and four warps fit a chain.
        if isinstance(problem.row.extent, int):
            needed = math.ceil(problem.row.extent / 16)
            choices = [4, 8, 2, max(math.ceil(needed / max(math.ceil(needed / 8), 1)), 4)]
        for p in ({"warps": warps} for warps in dict.fromkeys(choices)):
            if self.local_bytes(problem, self.tile(problem, p, site)) <= site.target.local_bytes:
                yield p

    def tile(self, problem: AttentionProblem, parameters: Parameters, site: Site) -> ScoreTile:
        warps, features = parameters["warps"], padded([problem.feature], 32)
        return ScoreTile(16 * warps, 64, padded_depth(problem, 16), features, 32 * warps, 8, 8)

    def estimate(self, problem: AttentionProblem, parameters: Parameters, site: Site) -> float:
        """Fewer than four warps leave tensor cores idle, and more share the columns' fetching."""
        tile, warps = self.tile(problem, parameters, site), int(parameters["warps"])
        return self.work(problem, tile, site) * (2.1 if warps < 4 else 0.9 + 0.4 / warps) / 512


class WgmmaAttention(TensorCoreAttention):
    name, instruction, spare_bytes = "attention_wgmma", "wgmma", 0
    files = ("nvidia/wgmma_operands.cl", "nvidia/attention_wgmma.cl")
    costs: ClassVar = {(8, 64): 0.7, (4, 64): 0.71, (4, 128): 0.72}
    """By warps and step: a long problem's time, as a share of attention_mma's."""

    def candidates(self, problem: AttentionProblem, site: Site) -> Iterator[Parameters]:
        for p in ({"warps": warps, "step": step} for warps, step in self.costs):
            tile = self.tile(problem, p, site)
            if self._resident(problem, tile, site.target):
                yield p

    def tile(self, problem: AttentionProblem, parameters: Parameters, site: Site) -> ScoreTile:
        warps, features = parameters["warps"], padded([problem.feature], 64)
        depth = padded_depth(problem, 64)
        return ScoreTile(16 * warps, parameters["step"], depth, features, 32 * warps, 8, 8)

    def _resident(self, problem: AttentionProblem, tile: ScoreTile, target: Target) -> int:
        """How many groups a multiprocessor has room for."""
        fragments = (tile.features + len(problem.products) * tile.step) // 2 + tile.step // 4
        registers = fragments + _REGISTERS_BESIDE_FRAGMENTS
        if registers > target.registers_per_item:
            return 0
        by_memory = target.local_bytes // self.local_bytes(problem, tile)
        return min(by_memory, target.registers_per_unit // (registers * tile.threads))

    def estimate(self, problem: AttentionProblem, parameters: Parameters, site: Site) -> float:
        """Unless its groups fill the GPU, their longer waits outweigh what a few steps save."""
        tile, columns = self.tile(problem, parameters, site), problem.column.extent
        is_long = columns >= LONG_BAND if isinstance(columns, int) else banded(problem, site)
        cost = self.costs[parameters["warps"], parameters["step"]]
        if self._resident(problem, tile, site.target) < 2:
            cost *= 1.15  # A lone group's warps all wait at the same barriers.
        if not isinstance(problem.row.extent, int):
            tile = replace(tile, rows=64)  # A prompt has enough rows for any tile.
        groups = site.present(problem.batch.extent * ceil_divide(problem.row.extent, tile.rows))
        is_busy = site.present(columns) > tile.step and groups >= 2 * site.target.compute_units
        is_suited = (is_long or is_busy) and not has_few_rows(problem)
        return self.work(problem, tile, site) * cost * (1 if is_suited else 4) / 512

    def define_own(
        self, builder: KernelBuilder, problem: AttentionProblem, tile: ScoreTile
    ) -> None:
        super().define_own(builder, problem, tile)
        builder.define(RESIDENT=self._resident(problem, tile, builder.target))
        kind = f"k16.f32.{ptx_types(problem.dtype, problem.dtype)}"

        def define(name: str, columns: int, adds: bool, a_is_local: bool) -> None:
            count, use = columns // 2, "+f" if adds else "=f"
            totals = ", ".join(f'"{use}"(totals[{n}])' for n in range(count))
            if a_is_local:
                a, given, transposes = f"%{count + 1}", '"l"(b), "l"(a)', "0, 0"
            else:
                a, given, transposes = register_list(count + 1, 4), B_AND_WORDS_OF_A, "1"
            operands = f"{a}, %{count}, {adds:d}, 1, 1, {transposes}"
            builder.macro(f"{name}(totals, a, b)", wgmma(columns, kind, operands, totals, given))

        define("SET_PRODUCTS", tile.step, adds=False, a_is_local=True)
        define("ADD_PRODUCTS", tile.step, adds=True, a_is_local=True)
        define("ADD_WEIGHTED", 64, adds=True, a_is_local=False)
