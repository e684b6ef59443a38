"""Descriptors of the two tensor-core members, mma.cl and wgmma.cl."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import ClassVar

from anydnn.errors import UnsupportedError
from anydnn.expr import index, scalar
from anydnn.expr.index import Index, ceil_divide
from anydnn.expr.signature import c_type
from anydnn.kernels.accessors import KernelBuilder
from anydnn.kernels.chain import fits_a_chain
from anydnn.kernels.chunks import CHUNK_BYTES
from anydnn.kernels.examples import SelfCheck, product
from anydnn.kernels.gemm import (
    OPERANDS,
    GemmMember,
    Needs,
    Side,
    Tile,
    Which,
    computed_side,
    packed_side,
    split_counts,
)
from anydnn.kernels.nvidia.costs import MOST_MERGED_SPLITS, Costs
from anydnn.kernels.nvidia.instructions import (
    define_fetch,
    define_merging,
    define_types,
    ptx_types,
    refusal_without,
    wgmma,
)
from anydnn.kernels.problems import GemmProblem, block_rows
from anydnn.kernels.template import Parameters, Site
from anydnn.kernels.walk import Walk
from anydnn.program import COUNTERS, Kernel
from anydnn.target import Target
from anydnn.tensor import dtype as dtypes
from anydnn.tensor.dtype import DType

LINE_BYTES, HALVES_IN_A_LINE = 128, 64
PARAMETERS = ("rows", "columns", "threads", "stages", "in_flight")
Tiles = tuple[tuple[int, int, int, int, int], ...]
"""(rows, columns, threads, stages, multiplications left in flight)"""

_REGISTERS_BESIDE_TOTALS = 56
_RESERVED_LOCAL_BYTES = 1024


def slice_depth(problem: GemmProblem) -> int:
    return LINE_BYTES // problem.a.dtype.itemsize


def define_block_sums(builder: KernelBuilder, problem: GemmProblem, tile: Tile) -> None:
    sums, (rows, columns) = problem.block_sums, tile.overruns
    builder.define(SUMS=len(sums), BLOCK_ROWS=block_rows(problem.m.extent) if sums else 1)
    if sums:
        batch, m = Walk("batch", (problem.batch,)), Walk("m", (problem.m,), tile=rows)
        terms = [store.value for store in sums]
        vectors = Walk("n", (problem.n,), 8, tile=columns)
        builder.read_many("load_terms", [batch, m, vectors], terms, [problem.total])
        given = [
            scalar.parameter(f"sum{n}", dtypes.float32, [problem.n.index]) for n in range(len(sums))
        ]
        stores = [store._replace(value=x) for store, x in zip(sums, given, strict=True)]
        builder.write("store_sums", [m, Walk("n", (problem.n,), tile=columns)], stores, given)


def define_side(
    builder: KernelBuilder, side: Side, seam: int, overrun: Index, depth: int, dtype: DType
) -> None:
    """No slice crosses the seam, so either part may still be copied as plain bytes."""
    names = [f"{side.which}_before", f"{side.which}_beyond"] if seam else [side.which]
    for name, part in zip(names, side.parts(seam), strict=True):
        define_fetch(builder, name, part.walks(depth // 8, overrun, depth), part.value, dtype)
    if seam:
        before = f"fetch_{names[0]}(to, batch, outer, k)"
        beyond = f"fetch_{names[1]}(to, batch, outer, ((k) - {seam}))"
        # The slice's start, k0, is the same for all its chunks, which then share one branch.
        text = f"do {{ if (k0 < {seam}) {before}; else {beyond}; }} while (0)"
        builder.macro(f"fetch_{side.which}(to, batch, outer, k)", text)


def _overwrites(problem: GemmProblem, a: Side, site: Site) -> bool:
    values = [store.value for store in problem.stores] + [a.value, *filter(None, [problem.b.value])]
    read = {site.aliases.get(x.detail, x.detail) for x in scalar.loads(values)}
    return any(site.aliases.get(store.buffer, store.buffer) in read for store in problem.stores)


def keeps_its_edge(problem: GemmProblem, a: Side, site: Site) -> bool:
    return not isinstance(problem.m.extent, int) and _overwrites(problem, a, site)


def reading_first(builder: KernelBuilder, problem: GemmProblem, columns: int) -> GemmProblem:
    """The problem that is left to store. An epilogue that has to keep its edge first works out all
    its results, with no test for the rows."""
    if len(problem.stores) > 1 or problem.block_sums:
        return problem
    (store,) = problem.stores
    checks = any(x.kind == "check" for x in scalar.operands_first([store.value]))
    if checks or store.value.dtype != problem.total.dtype:
        return problem
    walks = [Walk("batch", (problem.batch,)), Walk("m", (problem.m,))]
    walks.append(Walk("n", (problem.n,), 8, tile=columns))
    builder.read_many("load_results", walks, [store.value], [problem.total])
    builder.define(LAST_ROW=problem.m.extent - 1)
    return replace(problem, stores=(store._replace(value=problem.total),))


def define_deal(
    builder: KernelBuilder, problem: GemmProblem, is_dealt: bool, reads_first: bool
) -> int:
    """Gives the neighbours that a thread stores at once."""
    is_wide = all(store.buffer.dtype.itemsize == 4 for store in problem.stores)
    deal = 4 if is_dealt and is_wide and not (problem.block_sums or reads_first) else 8
    builder.define(DEALT=is_dealt, DEAL=deal)
    return deal


def stays_inside(problem: GemmProblem, p: Parameters, a: Side, site: Site) -> tuple[bool, bool]:
    """Behind an edge's test, an epilogue's loads wait for each other. Two tiles may instead store
    the same numbers, unless those replace what either tile reads."""

    def moves(extent: Index, tile: int, multiple: int) -> bool:
        is_ragged = isinstance(extent, int) and extent > tile and extent % tile != 0
        return is_ragged and extent % multiple == 0

    if _overwrites(problem, a, site):
        return False, False
    has_a_whole_tile = a.k_major and p.get("least_m", 0) >= p["rows"]
    down = has_a_whole_tile or moves(problem.m.extent, p["rows"], 1 if a.k_major else 8)
    return down, moves(problem.n.extent, p["columns"], 8)


class TensorCoreGemm(GemmMember):
    self_checks: ClassVar = {"": SelfCheck(product, {"rows": 64, "columns": 64, "splits": 1})}
    instruction: ClassVar[str]
    multiplying: ClassVar[tuple[str, ...]]
    """The files that use it."""
    tiles: ClassVar[Tiles]
    rate: ClassVar[float]
    """Multiply-adds in a cycle of one multiprocessor."""
    parts: ClassVar[int] = 1
    """Into which it splits each number."""

    def refusal(self, problem: GemmProblem, site: Site) -> str | None:
        if refusal := refusal_without(self.instruction, site.target):
            return refusal
        a, b, total = problem.a.dtype, problem.b.dtype, problem.total.dtype
        found = site.target.matrix_instruction(self.instruction, a.name, b.name)
        if not found or found.total_type != total.name:
            given = f"{a} by {b} into {total}"
            return f"it multiplies float16, bfloat16, or 8-bit integers into int32, not {given}"
        return None

    def needs(self, target: Target, dtype: DType) -> Needs | None:
        if not target.matrix_instruction(self.instruction, dtype.name):
            return None
        width, fewest = 8 if dtype in dtypes.HALVES else 4, min(tile[1] for tile in self.tiles)
        return Needs(width, stored_operands=True, fewest_columns=fewest, sums_rows=True)

    def packed(self, problem: GemmProblem, which: Which, site: Site) -> Side:
        return packed_side(problem, which, site, k_major=True, k_multiple=slice_depth(problem))

    def sides(self, problem: GemmProblem, site: Site) -> Iterator[Side]:
        for which in OPERANDS:
            side = computed_side(problem, which, CHUNK_BYTES // problem.a.dtype.itemsize, site)
            if side and problem.a.dtype not in dtypes.HALVES:
                side = replace(side, k_major=True)  # The hardware transposes 16-bit numbers alone.
            yield side or self.packed(problem, which, site)

    def fragments(self, parameters: Parameters) -> tuple[int, int]:
        """How many fragments of 16 x 8 a warp holds, down and across."""
        raise NotImplementedError

    def define_instruction(
        self, builder: KernelBuilder, problem: GemmProblem, columns: int, a: Side, b: Side
    ) -> None:
        """Whatever it needs beyond instructions.cl."""

    def multiplying_files(self, problem: GemmProblem, parameters: Parameters) -> tuple[str, ...]:
        return self.multiplying

    def files(self, problem: GemmProblem, parameters: Parameters, *pipeline: str) -> list[str]:
        own = self.multiplying_files(problem, parameters)
        names = ("fragments", "tensor_tiles", *own, "tensor_epilogue", *pipeline)
        return [f"nvidia/{name}.cl" for name in names]

    def registers(self, p: Parameters) -> int:
        """Those of a whole group."""
        return int(self.parts * p["rows"] * p["columns"] + _REGISTERS_BESIDE_TOTALS * p["threads"])

    def define_multiplication(
        self, builder: KernelBuilder, problem: GemmProblem, p: Parameters, a: Side, b: Side
    ) -> None:
        fragment_rows, fragment_columns = self.fragments(p)
        builder.define(
            A_K_MAJOR=a.k_major,
            B_K_MAJOR=b.k_major,
            run_t=c_type(problem.total.dtype, 8),
            AS_RUN=f"as_{c_type(problem.total.dtype, 8)}",
            total4_t=c_type(problem.total.dtype, 4),
            AS_TOTAL4=f"as_{c_type(problem.total.dtype, 4)}",
            PARTS=self.parts,
            TEAM_THREADS=p["threads"],
            STAGES=p["stages"],
            IN_FLIGHT=p["in_flight"],
            FRAGMENT_ROWS=fragment_rows,
            FRAGMENT_COLUMNS=fragment_columns,
        )
        define_types(builder, problem.a.dtype, problem.b.dtype)
        self.define_instruction(builder, problem, p["columns"], a, b)

    def _local_bytes(self, problem: GemmProblem, p: Parameters) -> int:
        """A short sum never fills all its stages, and leaves the room to other groups."""
        stages = p["stages"]
        if isinstance(problem.k.extent, int):
            steps = math.ceil(math.ceil(problem.k.extent / slice_depth(problem)) / p["splits"])
            stages = min(stages, max(steps, 1))
        return int(stages * (p["rows"] + self.parts * p["columns"]) * LINE_BYTES)

    def _resident(self, problem: GemmProblem, p: Parameters, site: Site) -> int:
        """How many groups a multiprocessor has room for."""
        room, own = site.target.local_bytes, self._local_bytes(problem, p)
        by_memory = (room + _RESERVED_LOCAL_BYTES) // (own + _RESERVED_LOCAL_BYTES)
        return max(min(by_memory, site.target.registers_per_unit // self.registers(p)), 1)

    def candidates(self, problem: GemmProblem, site: Site) -> Iterator[Parameters]:
        batch, m, n, k = self.sizes(problem, site)
        units = site.target.compute_units
        is_fixed = isinstance(problem.planned_m or problem.m.extent, int)
        for tile in self.tiles:
            p = dict(zip(PARAMETERS, tile, strict=True))
            if p["columns"] % 64 and problem.b.weights is None:
                continue  # an N-major operand comes in blocks of 64
            tiles = batch * math.ceil(m / p["rows"]) * math.ceil(n / p["columns"])
            is_alone = 2 * self.registers(p) > site.target.registers_per_unit
            may_persist = is_alone and not problem.block_sums and (tiles > units or not is_fixed)
            for splits in split_counts(tiles, k // slice_depth(problem), units, 2):
                fits = self._local_bytes(problem, p | {"splits": splits}) <= site.target.local_bytes
                if fits and (splits <= MOST_MERGED_SPLITS or not problem.block_sums):
                    yield p | {"splits": splits, "persistent": False}
                    if splits == 1 and may_persist:
                        yield p | {"splits": splits, "persistent": True}

    def rounded_lines(self, problem: GemmProblem, p: Parameters) -> int:
        """Those whose numbers its threads round, in each step."""
        return 0

    def estimate(self, problem: GemmProblem, parameters: Parameters, site: Site) -> float:
        target = site.target
        costs = Costs(problem, self.sizes(problem, site), parameters, target, self.rate)
        resident = self._resident(problem, parameters, site)
        cycles = costs.of_pipeline(resident, self.rounded_lines(problem, parameters))
        is_chained = fits_a_chain(costs.groups, parameters["threads"], target)
        return cycles + target.launch_cycles * (not is_chained)

    def kernels(self, problem: GemmProblem, parameters: Parameters, site: Site) -> list[Kernel]:
        rows, columns, threads = parameters["rows"], parameters["columns"], parameters["threads"]
        splits, builder = parameters["splits"], site.builder()
        a, b = sides = list(self.sides(problem, site))
        depth = slice_depth(problem)
        row_tiles = ceil_divide(parameters.get("most_m", problem.m.extent), rows)
        tiles = problem.batch.extent * row_tiles * ceil_divide(problem.n.extent, columns)
        merges = 1 < splits <= MOST_MERGED_SPLITS and index.least(COUNTERS - tiles) >= 0
        if merges:
            define_merging(builder, problem.total.dtype, tiles * splits * rows * columns, site)
        elif splits > 1 and problem.block_sums:
            raise UnsupportedError(f"{self.name} cannot sum over rows with {splits} splits")
        most_groups = site.target.compute_units * (parameters["persistent"] and splits == 1)
        inside = stays_inside(problem, parameters, a, site)
        reads_first = splits == 1 and keeps_its_edge(problem, a, site)
        deal = define_deal(builder, problem, b.k_major, reads_first)
        tile = Tile(rows, columns, depth, splits, threads, deal, merges, most_groups, inside)
        for side, overrun, x in zip(sides, tile.overruns, (problem.a, problem.b), strict=True):
            define_side(builder, side, problem.seam, overrun, depth, x.dtype)
        builder.define(
            PERSISTENT=most_groups,
            LOCAL_BYTES=self._local_bytes(problem, parameters),
            MERGES_SPLITS=merges,
            RESIDENT=self._resident(problem, parameters, site),
        )
        define_block_sums(builder, problem, tile)
        self.define_multiplication(builder, problem, parameters, a, b)
        files = self.files(problem, parameters, "tensor_pipeline")
        problem = reading_first(builder, problem, columns) if reads_first else problem
        return self.finish(builder, files, problem, tile, site)


class MmaGemm(TensorCoreGemm):
    name, instruction, rate = "gemm_mma", "mma", 1000.0
    multiplying = ("mma",)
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

    def fragments(self, parameters: Parameters) -> tuple[int, int]:
        per_warp = parameters["rows"] * parameters["columns"] * 32 // parameters["threads"]
        warp_columns = 64 if per_warp >= 64 * 64 else 32
        return per_warp // warp_columns // 16, warp_columns // 8


class WgmmaGemm(TensorCoreGemm):
    name, instruction, rate = "gemm_wgmma", "wgmma", 1900.0
    multiplying = ("wgmma_operands", "wgmma")
    tiles: ClassVar[Tiles] = (
        (128, 256, 256, 4, 1),
        (256, 128, 512, 4, 1),
        (256, 128, 256, 4, 1),
        (128, 192, 256, 5, 1),
        (128, 160, 256, 5, 1),
        (128, 128, 256, 3, 0),
        (128, 128, 256, 6, 1),
        (192, 64, 128, 3, 0),
        (64, 192, 128, 3, 0),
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

    def fragments(self, parameters: Parameters) -> tuple[int, int]:
        return parameters["rows"] * 2 // parameters["threads"], parameters["columns"] // 8

    def define_instruction(
        self, builder: KernelBuilder, problem: GemmProblem, columns: int, a: Side, b: Side
    ) -> None:
        count, types = columns // 2, ptx_types(problem.a.dtype, problem.b.dtype)
        if problem.a.dtype in dtypes.BYTES:
            kind, modifiers = f"k32.s32.{types}", "1"
        elif problem.a.dtype == dtypes.float32:
            kind, modifiers = f"k8.f32.{types}", "1, 1, 1"
        else:
            kind, modifiers = f"k16.f32.{types}", f"1, 1, 1, {1 - a.k_major}, {1 - b.k_major}"
        operands = f"%{count}, %{count + 1}, {modifiers}"
        text = wgmma(columns, kind, operands, "REGISTERS(totals)", '"l"(a), "l"(b)')
        builder.macro("REGISTERS(totals)", ", ".join(f"TOTAL(totals[{n}])" for n in range(count)))
        builder.macro("WGMMA(totals, a, b)", text)
