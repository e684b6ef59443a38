"""Descriptors of the two tensor-core members, mma.cl and wgmma.cl."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import ClassVar

from anydnn.expr import index, scalar
from anydnn.expr.index import ceil_divide
from anydnn.kernels.accessors import Kernel, KernelBuilder
from anydnn.kernels.gemm.common import (
    OPERANDS,
    GemmMember,
    Side,
    Tile,
    computed_side,
    packed_side,
    split_counts,
)
from anydnn.kernels.problems import GemmProblem
from anydnn.kernels.source import HOPPER_MARK
from anydnn.kernels.template import COUNTERS, Context, Parameters
from anydnn.tensor import dtype as dtypes

_DEPTH, _LINE_BYTES = 64, 128
_REGISTERS_PER_UNIT = 65536
_MOST_MERGED_SPLITS = 8
PARAMETERS = ("rows", "columns", "threads", "stages", "in_flight")


class TensorCoreGemm(GemmMember):
    file: ClassVar[str]
    tiles: ClassVar[tuple[tuple[int, int, int, int, int], ...]]
    """(rows, columns, threads, stages, multiplications left in flight)"""
    rate: ClassVar[float]
    """Multiply-adds in a cycle of one multiprocessor."""

    def refusal(self, problem: GemmProblem, context: Context) -> str | None:
        if problem.a.dtype != problem.b.dtype or problem.a.dtype not in dtypes.HALVES:
            return f"it multiplies float16 or bfloat16, not {problem.a.dtype} by {problem.b.dtype}"
        return None

    def fragments(self, parameters: Parameters) -> tuple[int, int]:
        """How many fragments of 16 x 8 a warp holds, down and across."""
        raise NotImplementedError

    def define_instruction(
        self, builder: KernelBuilder, kind: str, columns: int, a: Side, b: Side
    ) -> None:
        raise NotImplementedError

    def _local_bytes(self, problem: GemmProblem, p: Parameters) -> int:
        """A short sum never fills all its stages, and leaves the room to other groups."""
        stages = p["stages"]
        if isinstance(problem.k.extent, int):
            stages = min(
                stages, max(math.ceil(math.ceil(problem.k.extent / _DEPTH) / p["splits"]), 1)
            )
        return int(stages * (p["rows"] + p["columns"]) * _LINE_BYTES)

    def candidates(self, problem: GemmProblem, context: Context) -> Iterator[Parameters]:
        batch, m, n, k = self.sizes(problem, context)
        for tile in self.tiles:
            p = dict(zip(PARAMETERS, tile, strict=True))
            if p["columns"] < 64 and problem.b.weights is None:
                continue  # an N-major operand comes in blocks of 64
            tiles = batch * math.ceil(m / p["rows"]) * math.ceil(n / p["columns"])
            for splits in split_counts(tiles, k // _DEPTH, context.target.compute_units, 2):
                if self._local_bytes(problem, p | {"splits": splits}) <= context.target.local_bytes:
                    yield p | {"splits": splits}

    def estimate(self, problem: GemmProblem, parameters: Parameters, context: Context) -> float:
        batch, m, n, k = self.sizes(problem, context)
        rows, columns, threads, stages, in_flight = (parameters[key] for key in PARAMETERS)
        splits, target = parameters["splits"], context.target
        groups = batch * math.ceil(m / rows) * math.ceil(n / columns) * splits
        each_unit, steps = math.ceil(groups / target.compute_units), math.ceil(k / _DEPTH / splits)
        resident = min(
            each_unit,
            (target.local_bytes + 1024) // (self._local_bytes(problem, parameters) + 1024),
            max(_REGISTERS_PER_UNIT // (rows * columns + 56 * threads), 1),
        )
        arithmetic, fetching = rows * columns * _DEPTH / self.rate, 3.0 * (rows + columns)
        epilogue = rows * columns / 12
        throughput = each_unit * (steps * max(arithmetic, fetching) + epilogue)
        one_step = max(arithmetic + 150 * (not in_flight), 900 / (stages - 1 - in_flight), 250)
        latency = math.ceil(each_unit / resident) * (2000 + steps * one_step + epilogue)
        cycles = (throughput**3 + latency**3) ** (1 / 3)
        if splits > _MOST_MERGED_SPLITS:
            cycles += 6000 + splits * batch * m * n / 200
        elif splits > 1:
            cycles += 2500 + (splits + 1) * rows * columns / 12
        return float(cycles)

    def kernels(
        self, problem: GemmProblem, parameters: Parameters, context: Context
    ) -> list[Kernel]:
        rows, columns, threads, stages, in_flight = (parameters[key] for key in PARAMETERS)
        splits, dtype, builder = parameters["splits"], problem.a.dtype, context.builder()
        sides = []
        for which, extent in zip(OPERANDS, (rows, columns), strict=True):
            side = computed_side(problem, which, 8, context) or packed_side(
                problem, which, context, k_major=True, k_multiple=_DEPTH
            )
            walks = side.walks(8, extent, _DEPTH)
            is_raw = all(load.detail.dtype == dtype for load in scalar.loads([side.value]))
            has_address = is_raw and builder.address(f"address_{which}", walks, side.value)
            if not has_address:
                builder.read(f"load_{which}", walks, side.value)
            name = which.upper()
            builder.define(**{f"{name}_K_MAJOR": side.k_major, f"{name}_HAS_ADDRESS": has_address})
            sides.append(side)

        row_tiles = ceil_divide(parameters.get("most_m", problem.m.extent), rows)
        tiles = problem.batch.extent * row_tiles * ceil_divide(problem.n.extent, columns)
        merges = 1 < splits <= _MOST_MERGED_SPLITS and index.least(COUNTERS - tiles) >= 0
        if merges:
            aside = context.memory.scratch(dtypes.float32, tiles * splits * rows * columns)
            builder.define(
                ASIDE=builder.signature.pointer(aside, writes=True),
                COUNTERS=builder.signature.pointer(context.memory.counters(), writes=True),
            )
        fragment_rows, fragment_columns = self.fragments(parameters)
        builder.define(
            NARROW="to_half8" if dtype == dtypes.float16 else "to_bfloat8",
            STAGES=stages,
            IN_FLIGHT=in_flight,
            LOCAL_BYTES=self._local_bytes(problem, parameters),
            FRAGMENT_ROWS=fragment_rows,
            FRAGMENT_COLUMNS=fragment_columns,
            MERGES_SPLITS=merges,
        )
        self.define_instruction(
            builder, "f16" if dtype == dtypes.float16 else "bf16", columns, *sides
        )
        tile = Tile(rows, columns, _DEPTH, splits, threads, 8 if sides[1].k_major else 2, merges)
        files = ["gemm/tensor_tiles.cl", self.file, "gemm/tensor_pipeline.cl"]
        return self.finish(builder, files, problem, tile, context)


class MmaGemm(TensorCoreGemm):
    name, file, rate = "gemm_mma", "gemm/mma.cl", 1000.0
    tiles = (
        (128, 256, 256, 3, 0),
        (256, 128, 256, 3, 0),
        (128, 128, 128, 3, 0),
        (128, 128, 256, 3, 0),
        (128, 64, 128, 3, 0),
        (128, 64, 128, 2, 0),
        (64, 128, 128, 3, 0),
        (64, 64, 128, 3, 0),
        (64, 64, 128, 6, 0),
        (128, 32, 128, 2, 0),
        (64, 32, 128, 4, 0),
    )

    def refusal(self, problem: GemmProblem, context: Context) -> str | None:
        if context.target.nvidia_sm < 80:
            return "it needs an NVIDIA GPU from sm_80, and `portable` off"
        return super().refusal(problem, context)

    def fragments(self, parameters: Parameters) -> tuple[int, int]:
        per_warp = parameters["rows"] * parameters["columns"] * 32 // parameters["threads"]
        warp_columns = 64 if per_warp >= 64 * 64 else 32
        return per_warp // warp_columns // 16, warp_columns // 8

    def define_instruction(
        self, builder: KernelBuilder, kind: str, columns: int, a: Side, b: Side
    ) -> None:
        builder.define(PTX_TYPE=f'"{kind}"')


class WgmmaGemm(TensorCoreGemm):
    name, file, rate = "gemm_wgmma", "gemm/wgmma.cl", 1900.0
    tiles = (
        (128, 256, 256, 4, 1),
        (256, 128, 512, 4, 1),
        (256, 128, 256, 4, 1),
        (128, 192, 256, 5, 1),
        (128, 128, 256, 3, 0),
        (128, 128, 256, 6, 1),
        (256, 64, 512, 4, 1),
        (128, 64, 256, 3, 0),
        (128, 64, 128, 3, 0),
        (64, 256, 128, 2, 0),
        (64, 128, 128, 3, 0),
        (64, 128, 128, 8, 1),
        (64, 64, 128, 4, 0),
        (64, 64, 128, 8, 1),
        (128, 32, 128, 3, 0),
        (64, 32, 128, 8, 1),
    )

    def refusal(self, problem: GemmProblem, context: Context) -> str | None:
        if context.target.nvidia_sm != 90:
            return "it needs an NVIDIA GPU of sm_90, and `portable` off"
        return super().refusal(problem, context)

    def fragments(self, parameters: Parameters) -> tuple[int, int]:
        return parameters["rows"] * 2 // parameters["threads"], parameters["columns"] // 8

    def define_instruction(
        self, builder: KernelBuilder, kind: str, columns: int, a: Side, b: Side
    ) -> None:
        """The instruction lists every register, which the preprocessor cannot count out."""
        count = columns // 2
        registers = ", ".join(f"%{n}" for n in range(count))
        instruction = (
            f"{HOPPER_MARK}wgmma.mma_async.sync.aligned.m64n{columns}k16.f32.{kind}.{kind} "
            f"{{{registers}}}, %{count}, %{count + 1}, 1, 1, 1, "
            f"{int(not a.k_major)}, {int(not b.k_major)};"
        )
        builder.macro("REGISTERS(totals)", ", ".join(f'"+f"(totals[{n}])' for n in range(count)))
        builder.macro(
            "WGMMA(totals, a, b)",
            f'asm volatile("{instruction}" : REGISTERS(totals) : "l"(a), "l"(b))',
        )
