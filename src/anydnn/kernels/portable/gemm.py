"""Descriptor of gemm.cl."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator

from anydnn.expr.signature import c_type
from anydnn.kernels.gemm import OPERANDS, GemmMember, Tile, computed_side, split_counts
from anydnn.kernels.problems import GemmProblem
from anydnn.kernels.template import Parameters, Site
from anydnn.program import Kernel
from anydnn.target import TILES as TRIAL, Target

# The last two count a thread's blocks of 4 x 4, down and across.
PARAMETERS = ("rows", "columns", "depth", "block_rows", "block_columns")
TILES = (
    (128, 128, 8, 2, 2),
    (128, 64, 16, 2, 2),
    (64, 128, 16, 2, 2),
    (64, 64, 16, 2, 2),
    (64, 64, 16, 2, 1),
    (128, 32, 16, 2, 1),
    (64, 64, 16, 1, 1),
    (32, 64, 32, 1, 1),
    (64, 32, 32, 1, 1),
    (32, 32, 32, 1, 1),
    (32, 32, 8, 1, 1),
    (8, 64, 32, 1, 1),
    (16, 16, 32, 1, 1),
)
LEAN_TILES = (
    (128, 64, 8, 2, 1),
    (64, 128, 8, 2, 1),
    (64, 64, 8, 2, 1),
    (128, 32, 8, 2, 1),
    (32, 64, 16, 1, 1),
    (64, 32, 16, 1, 1),
    (16, 64, 8, 1, 1),
)
"""In place of those for which a device has too few registers, or too little local memory."""
# Multiply-adds in a cycle of 128 lanes, by the blocks that a thread holds.
_RATES = {4: 96.0, 2: 76.0, 1: 56.0}
_WORTH_A_TRIAL = 10**8
_CPU_PENALTY = 1e9
_SECOND_LAUNCH_CYCLES = 8000


def _threads(p: Parameters) -> int:
    return int(p["rows"] * p["columns"] // (16 * p["block_rows"] * p["block_columns"]))


def _local_bytes(p: Parameters, itemsize: int) -> int:
    return int(2 * p["depth"] * (p["rows"] + p["columns"] + 8) * itemsize)


def _is_possible(p: Parameters, target: Target, itemsize: int) -> bool:
    total_words = 16 * p["block_rows"] * p["block_columns"] * itemsize // 4
    fits = _local_bytes(p, itemsize) <= min(target.local_bytes, 32 * 1024)
    has_registers = total_words <= target.registers_per_item // 2
    return bool(fits and has_registers and _threads(p) <= target.max_group_size)


def _is_comfortable(p: Parameters, target: Target, itemsize: int) -> bool:
    """A thread holds its totals, and its share of the next slices."""
    numbers = p["rows"] * p["columns"] + (p["rows"] + p["columns"]) * p["depth"]
    has_registers = numbers * itemsize / 4 / _threads(p) <= target.registers_per_item * 3 / 4
    return has_registers and target.holds_locally(_local_bytes(p, itemsize), _threads(p))


def _tiles(target: Target, itemsize: int) -> list[Parameters]:
    def possible(tiles: Iterable[tuple[int, ...]]) -> list[Parameters]:
        named = (dict(zip(PARAMETERS, tile, strict=True)) for tile in tiles)
        return [p for p in named if _is_possible(p, target, itemsize)]

    usual = possible(TILES)
    if all(_is_comfortable(p, target, itemsize) for p in usual):
        return usual
    return [
        p for p in usual + possible(LEAN_TILES) if _is_comfortable(p, target, itemsize)
    ] or usual


class PortableGemm(GemmMember):
    name = "gemm_portable"
    joins_chains = False

    def trial(self, kernel: Kernel, target: Target) -> str | None:
        operations = kernel.work.operations if kernel.work else 0
        return None if isinstance(operations, int) and operations < _WORTH_A_TRIAL else TRIAL

    def candidates(self, problem: GemmProblem, site: Site) -> Iterator[Parameters]:
        batch, m, n, k = self.sizes(problem, site)
        for p in _tiles(site.target, problem.total.dtype.itemsize):
            tiles = batch * math.ceil(m / p["rows"]) * math.ceil(n / p["columns"])
            # A split costs a launch, so it is kept for long sums with small results.
            is_long = k >= 4096 and k >= 4 * max(m, n)
            slots = 2 * site.target.compute_units
            counts = split_counts(tiles, k // 256, slots, 1) if is_long else [1]
            yield from ({**p, "splits": splits} for splits in counts)

    def estimate(self, problem: GemmProblem, parameters: Parameters, site: Site) -> float:
        batch, m, n, k = self.sizes(problem, site)
        rows, columns, depth, down, across = (parameters[key] for key in PARAMETERS)
        splits, blocks, threads = parameters["splits"], down * across, _threads(parameters)
        groups = batch * math.ceil(m / rows) * math.ceil(n / columns) * splits
        each_unit = math.ceil(groups / site.target.compute_units)
        steps = math.ceil(k / depth / splits)
        rate = _RATES[blocks] * site.target.lanes_per_unit / 128
        arithmetic = rows * columns * depth / rate + (rows + columns) * depth / 16
        resident = min(each_unit, max((448 if blocks == 4 else 768) // threads, 2), 8)
        # The groups of a last, partial round are not spread evenly.
        rounds = (each_unit + math.ceil(each_unit / resident) * resident) / 2
        throughput = rounds * (steps * arithmetic + rows * columns / 8)
        latency = math.ceil(each_unit / resident) * (1200 + steps * max(500, 24 * blocks * depth))
        cycles = math.hypot(throughput, latency) + site.target.launch_cycles
        if splits > 1:
            cycles += _SECOND_LAUNCH_CYCLES + splits * batch * m * n / 200
        return cycles + site.on_cpu * _CPU_PENALTY * cycles

    def kernels(self, problem: GemmProblem, parameters: Parameters, site: Site) -> list[Kernel]:
        rows, columns, depth = (parameters[key] for key in ("rows", "columns", "depth"))
        builder, dtype = site.builder(), problem.total.dtype
        builder.define(
            number_t=c_type(dtype),
            vector_t=c_type(dtype, 4),
            BLOCK_ROWS=parameters["block_rows"],
            BLOCK_COLUMNS=parameters["block_columns"],
            SAVES_REGISTERS=site.target.saves_registers,
        )
        builder.repetition(EACH_TOTAL=4 * parameters["block_rows"] * parameters["block_columns"])
        for which, extent in zip(OPERANDS, (rows, columns), strict=True):
            side = computed_side(problem, which, 4, site) or self.packed(problem, which, site)
            builder.define(**{f"{which.upper()}_K_MAJOR": side.k_major})
            builder.read(f"load_{which}", side.walks(4, extent, depth), side.value)
        tile = Tile(rows, columns, depth, parameters["splits"], _threads(parameters), store_width=4)
        return self.finish(builder, ["portable/gemm.cl"], problem, tile, site)
