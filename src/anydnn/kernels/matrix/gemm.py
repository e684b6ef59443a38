"""Descriptor of gemm.cl."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from anydnn.expr.signature import c_type
from anydnn.kernels.accessors import KernelBuilder
from anydnn.kernels.chunks import CHUNK_BYTES, define_chunk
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
from anydnn.kernels.matrix.arrangement import LINE_BYTES, Arrangement, Turn, weighted_bits
from anydnn.kernels.problems import GemmProblem
from anydnn.kernels.template import Parameters, Site
from anydnn.program import Kernel
from anydnn.target import Target
from anydnn.tensor import dtype as dtypes
from anydnn.tensor.dtype import DType

PARAMETERS = ("rows", "columns", "threads")
TILES = (
    (128, 128, 256),
    (128, 128, 512),
    (128, 64, 128),
    (128, 64, 256),
    (64, 128, 256),
    (64, 64, 128),
    (64, 64, 256),
    (32, 64, 128),
    (64, 32, 128),
    (16, 64, 128),
)
_STORE_WIDTH = 8
_FEWEST_STEPS_OF_A_SPLIT = 8
_REGISTERS_FOR_ADDRESSES = 36

# The estimate's costs, in cycles of one compute unit.
_LOCAL_BYTES_IN_A_CYCLE, _FETCH_A_LINE, _STORED_IN_A_CYCLE = 128, 2, 8
_START_A_TILE, _MEMORY_LATENCY = 1200, 500
_SECOND_LAUNCH, _SUMMED_IN_A_CYCLE = 8000, 2


class _Share(NamedTuple):
    """The fragments of totals that a subgroup holds, and the words that a lane reads for a turn."""

    words: int
    rows: int
    columns: int


def _turn(problem: GemmProblem, target: Target) -> Turn | None:
    found = target.instruction_for(problem.a.dtype.name, problem.b.dtype.name)
    fits = found and found.lanes > 1 and found.total_type == problem.total.dtype.name
    return Turn(found, problem.a.dtype.itemsize) if found and fits else None


def _share(turn: Turn, p: Parameters) -> _Share | None:
    """The one that reads least, and then holds least: all its fragments of b, and one of a."""
    (m, n, _), subgroups = turn.instruction.shape, p["threads"] // turn.instruction.lanes
    downs = (1 << bit for bit in range(subgroups.bit_length()))
    counts = ((p["rows"] // (m * down), p["columns"] * down // (n * subgroups)) for down in downs)
    shares = (_Share(i * turn.words(0) + j * turn.words(1), i, j) for i, j in counts if i and j)
    return min(shares, key=lambda x: (x.words, x.columns), default=None)


def _local_bytes(turn: Turn, share: _Share, p: Parameters) -> int:
    """Two slices of each operand, or a pass of totals."""
    totals = p["rows"] // share.rows * (p["columns"] + _STORE_WIDTH) * 4
    return int(max(2 * (p["rows"] + p["columns"]) * LINE_BYTES, totals))


def _registers(turn: Turn, share: _Share, p: Parameters) -> int:
    """A thread's totals, its share of the next slices, and the fragments that it multiplies."""
    rows, columns, threads = (p[key] for key in PARAMETERS)
    fetched = math.ceil((rows + columns) * LINE_BYTES / 4 / threads)
    return int(rows * columns // threads + fetched + share.columns * turn.words(1) + turn.words(0))


def _tiles(turn: Turn, target: Target) -> Iterator[Parameters]:
    for p in (dict(zip(PARAMETERS, tile, strict=True)) for tile in TILES):
        if (share := _share(turn, p)) and p["threads"] <= target.max_group_size:
            has_registers = _registers(turn, share, p) <= target.registers_per_item
            if has_registers and target.holds_locally(_local_bytes(turn, share, p), p["threads"]):
                yield p


def _define_instruction(builder: KernelBuilder, problem: GemmProblem, turn: Turn) -> None:
    (m, n, _), totals = turn.instruction.shape, turn.instruction.totals
    builder.define(
        total_t=c_type(problem.total.dtype),
        run_t=c_type(problem.total.dtype, _STORE_WIDTH),
        AS_RUN=f"as_{c_type(problem.total.dtype, _STORE_WIDTH)}",
        ITEM_BYTES=turn.itemsize,
        IS_BFLOAT=problem.a.dtype == dtypes.bfloat16,
        A_IS_SIGNED=problem.a.dtype.kind == "i",
        B_IS_SIGNED=problem.b.dtype.kind == "i",
        LANES=turn.instruction.lanes,
        FRAGMENT_HEIGHT=m,
        FRAGMENT_WIDTH=n,
        FRAGMENT_TOTALS=1 << len(totals.element_steps),
        TURN_DEPTH=turn.depth,
        REPEATS=turn.repeats,
        RUN_WORDS=turn.run * turn.itemsize // 4,
    )
    for axis, name in enumerate(("ROW", "COLUMN")):
        lanes, elements = ([step[axis] for step in steps] for steps in totals)
        place = f"({weighted_bits('lane', lanes)} + {weighted_bits('element', elements)})"
        builder.macro(f"{name}_OF_TOTAL(lane, element)", place)


class MatrixGemm(GemmMember):
    name = "gemm_matrix"
    joins_chains, needs_a_trial = False, True

    def refusal(self, problem: GemmProblem, site: Site) -> str | None:
        if not (turn := _turn(problem, site.target)):
            return (
                f"the device has no matrix instruction for {problem.a.dtype} by {problem.b.dtype}"
            )
        if not any(_tiles(turn, site.target)):
            return "the device allows no group that is large enough"
        return super().refusal(problem, site)

    def needs(self, target: Target, dtype: DType) -> Needs | None:
        if target.kind == "cpu" or not target.instruction_for(dtype.name):
            return None
        return Needs(8 if dtype in dtypes.HALVES else 4, stored_operands=True)

    def packed(self, problem: GemmProblem, which: Which, site: Site) -> Side:
        depth = LINE_BYTES // problem.a.dtype.itemsize
        return packed_side(problem, which, site, k_major=True, k_multiple=depth)

    def candidates(self, problem: GemmProblem, site: Site) -> Iterator[Parameters]:
        (batch, m, n, k), turn = self.sizes(problem, site), _turn(problem, site.target)
        assert turn
        steps, slots = k * turn.itemsize // LINE_BYTES, site.target.compute_units
        for p in _tiles(turn, site.target):
            tiles = batch * math.ceil(m / p["rows"]) * math.ceil(n / p["columns"])
            counts = split_counts(tiles, steps, slots, _FEWEST_STEPS_OF_A_SPLIT)
            yield from ({**p, "splits": splits} for splits in counts)

    def estimate(self, problem: GemmProblem, parameters: Parameters, site: Site) -> float:
        (batch, m, n, k), target = self.sizes(problem, site), site.target
        rows, columns, threads, splits = (parameters[key] for key in (*PARAMETERS, "splits"))
        turn = _turn(problem, target)
        share = turn and _share(turn, parameters)
        assert turn and share
        depth = LINE_BYTES // turn.itemsize
        groups = batch * math.ceil(m / rows) * math.ceil(n / columns) * splits
        each_unit, steps = math.ceil(groups / target.compute_units), math.ceil(k / depth / splits)
        multiplying = rows * columns * depth / turn.instruction.rate
        reading = 4 * share.words * threads * depth / turn.depth / _LOCAL_BYTES_IN_A_CYCLE
        step = math.hypot(multiplying, reading) + _FETCH_A_LINE * (rows + columns)
        throughput = each_unit * (steps * step + rows * columns / _STORED_IN_A_CYCLE)
        registers = threads * (_registers(turn, share, parameters) + _REGISTERS_FOR_ADDRESSES)
        rounds = math.ceil(each_unit / max(target.registers_per_unit // registers, 1))
        waits = steps * max(step, _MEMORY_LATENCY) + share.rows * _MEMORY_LATENCY
        latency = rounds * (_START_A_TILE + waits)
        cycles = math.hypot(throughput, latency) + target.launch_cycles
        if splits > 1:
            summing = splits * batch * m * n / _SUMMED_IN_A_CYCLE / target.compute_units
            cycles += _SECOND_LAUNCH + summing
        return float(cycles)

    def kernels(self, problem: GemmProblem, parameters: Parameters, site: Site) -> list[Kernel]:
        rows, columns, threads = (parameters[key] for key in PARAMETERS)
        builder, turn = site.builder(), _turn(problem, site.target)
        share = turn and _share(turn, parameters)
        assert turn and turn.instruction.file and share
        chunk, depth = CHUNK_BYTES // turn.itemsize, LINE_BYTES // turn.itemsize
        _define_instruction(builder, problem, turn)
        builder.define(
            FRAGMENT_ROWS=share.rows,
            FRAGMENT_COLUMNS=share.columns,
            LOCAL_BYTES=_local_bytes(turn, share, parameters),
        )
        builder.repetition(EACH_FRAGMENT_ROW=share.rows)
        operands = zip(OPERANDS, (problem.a, problem.b), (rows, columns), strict=True)
        for number, (which, operand, lines) in enumerate(operands):
            side = computed_side(problem, which, chunk, site) or self.packed(problem, which, site)
            define_chunk(builder, which, side.walks(chunk, lines, depth), side.value, operand.dtype)
            macros = Arrangement(turn, number, lines, side.k_major).macros()
            for head, text in (macros | {"K_MAJOR": str(+side.k_major)}).items():
                builder.macro(f"{which.upper()}_{head}", text)
        tile = Tile(rows, columns, depth, parameters["splits"], threads, _STORE_WIDTH)
        files = [turn.instruction.file, "matrix/gemm.cl"]
        return self.finish(builder, files, problem, tile, site)
