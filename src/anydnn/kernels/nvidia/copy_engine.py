"""Descriptor of copy_engine.cl, the form that gemm_wgmma takes for large products."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import ClassVar, NamedTuple

from anydnn.expr import index
from anydnn.expr.index import Index
from anydnn.expr.scalar import Buffer
from anydnn.kernels.chunks import CHUNK_BYTES, as_stored, source_of_chunk
from anydnn.kernels.examples import SelfCheck, convolution, padded_product, product
from anydnn.kernels.gemm import Needs, Side, Tile
from anydnn.kernels.nvidia.costs import Costs
from anydnn.kernels.nvidia.instructions import define_merging
from anydnn.kernels.nvidia.overlaps import TAPS, define_overlap, overlap_in
from anydnn.kernels.nvidia.tensor_cores import (
    LINE_BYTES,
    PARAMETERS,
    Tiles,
    WgmmaGemm,
    define_block_sums,
    define_deal,
    define_side,
    keeps_its_edge,
    reading_first,
    slice_depth,
    stays_inside,
)
from anydnn.kernels.portable.map import Map
from anydnn.kernels.problems import GemmProblem, MapProblem
from anydnn.kernels.template import Parameters, Site, Workspace
from anydnn.program import COUNTERS, Kernel
from anydnn.target import Target
from anydnn.tensor import dtype as dtypes
from anydnn.tensor.dtype import DType

FORM, GATHERING, OVERLAPPING = "copy_engine", "gathering", "overlapping"
THREADS = 384
TILES = (
    (128, 128, THREADS, 6, 1),
    (128, 192, THREADS, 5, 1),
    (128, 256, THREADS, 4, 1),
    (128, 64, THREADS, 8, 1),
    (128, 160, THREADS, 6, 1),
    (128, 96, THREADS, 7, 1),
    (192, 64, THREADS, 6, 1),
    (64, 256, THREADS, 5, 1),
    (64, 192, THREADS, 6, 1),
    (64, 128, THREADS, 8, 1),
    (256, 64, THREADS, 5, 1),
)
LARGE_TILES = ((192, 192, 512, 4, 1), (192, 128, 512, 5, 1))
"""With 384 threads that multiply. Those that gather could not keep up with them, and they have no
registers for an epilogue that reads first, as a cut tile's may."""
OVERLAPPING_TILES = (
    (128, 128, THREADS, 3, 1),
    (128, 96, THREADS, 4, 1),
    (192, 64, THREADS, 4, 1),
    (128, 64, THREADS, 5, 1),
    (256, 32, THREADS, 4, 1),
)

_FILLING, _SMALL_TEAM = 128, 128
_MOST_TOTALS = 160
_MAP_BYTES, _GATE_BYTES = 128, 8
_DEALT_LINES = 32
# Groups that are at different steps share little in the cache, which many rounds do not repay.
_MOST_PIECES, _FEWEST_STEPS_TO_CUT, _FEW_ROUNDS = 4, 8, 5


class PlainMatrix(NamedTuple):
    """`lines` of `length` neighbouring elements. `start` and `pitch` count elements too."""

    buffer: Buffer
    start: Index
    length: Index
    lines: Index
    pitch: Index


def _as_matrix(side: Side, dtype: DType) -> PlainMatrix | None:
    load = as_stored(side.value, dtype)
    if load is None or load.kind != "load" or len(load.indices) > 1:
        return None
    along, across = (side.k, side.outer) if side.k_major else (side.outer, side.k)
    offset = index.substitute(load.indices[0], {side.batch: 0})
    start = index.substitute(offset, {along: 0, across: 0})
    pitch = index.substitute(offset, {along: 0, across: 1}) - start
    is_plain = offset == start + pitch * across.index + along.index and all(
        index.is_size(x) and index.divide_exactly(x * dtype.itemsize, CHUNK_BYTES) is not None
        for x in (start, pitch)
    )
    if not is_plain or index.least(pitch - along.extent) < 0:
        return None
    return PlainMatrix(load.detail, start, along.extent, across.extent, pitch)


class Feeding(NamedTuple):
    matrices: dict[str, PlainMatrix]
    """Under their names in the source. Without `A`, threads gather that operand."""
    maps: tuple[MapProblem, ...] = ()
    """Those that write them first."""


class WgmmaWithCopyEngine(WgmmaGemm):
    self_checks: ClassVar = {
        **WgmmaGemm.self_checks,
        FORM: SelfCheck(partial(product, by_weights=True), {"form": FORM}),
        GATHERING: SelfCheck(padded_product, {"form": FORM, "splits": 2}),
        OVERLAPPING: SelfCheck(convolution, {"form": OVERLAPPING}),
    }
    engine_tiles: ClassVar[Tiles] = TILES
    large_tiles: ClassVar[Tiles] = LARGE_TILES

    def needs(self, target: Target, dtype: DType) -> Needs | None:
        usual = super().needs(target, dtype)
        if usual and target.copy_engine:
            return replace(usual, plain_matrices=True, shared_taps=TAPS)
        return usual

    def right_feeding(self, problem: GemmProblem, b: Side, site: Site) -> Feeding | None:
        matrix = _as_matrix(b, problem.b.dtype)
        return matrix and Feeding({"B": matrix})

    def may_gather(self, problem: GemmProblem, a: Side, site: Site) -> bool:
        """Only what can be copied as it lies, since the threads never wait for it."""
        depth = slice_depth(problem)
        walks = a.walks(depth // 8, 1, depth)
        source = source_of_chunk(site.builder(), "a", walks, a.value, problem.a.dtype)
        return a.k_major and not problem.seam and not isinstance(source, str)

    def _feeding(self, problem: GemmProblem, a: Side, b: Side, site: Site) -> Feeding | None:
        if not (right := self.right_feeding(problem, b, site)):
            return None
        parts = [_as_matrix(part, problem.a.dtype) for part in a.parts(problem.seam)]
        if not all(parts):
            return right if self.may_gather(problem, a, site) else None
        left = dict(zip(("A", "BEYOND"), filter(None, parts), strict=False))
        return right._replace(matrices=left | right.matrices)

    def _tiles(self, problem: GemmProblem, site: Site) -> Iterator[Parameters]:
        if not site.target.copy_engine or site.wide:
            return
        if problem.batch.extent != 1 or index.least(problem.k.extent) < 1:
            return
        site = replace(site, workspace=Workspace())
        a, b = self.sides(problem, site)
        if not (feeding := self._feeding(problem, a, b, site)):
            return
        gathers = "A" not in feeding.matrices
        large = () if gathers or keeps_its_edge(problem, a, site) else self.large_tiles
        forms = {FORM: self.engine_tiles + large}
        overlap = overlap_in(problem, site) if gathers else None
        if overlap and self.may_gather(problem, overlap.lines, site):
            forms[OVERLAPPING] = OVERLAPPING_TILES
        for form, tiles in forms.items():
            others = {"splits": 1, "persistent": True, "form": form}
            yield from (dict(zip(PARAMETERS, tile, strict=True)) | others for tile in tiles)

    def _teams(self, p: Parameters) -> int:
        """Two, if half of the threads that multiply can hold a whole tile. A team that waits for
        each multiplication would leave the tensor cores idle."""
        is_small = p["rows"] * p["columns"] <= _MOST_TOTALS * _SMALL_TEAM
        return 2 if is_small and p["in_flight"] and p["threads"] == THREADS else 1

    def _map_count(self, problem: GemmProblem) -> int:
        return 1 + self.parts + bool(problem.seam)

    def _engine_bytes(self, problem: GemmProblem, p: Parameters) -> int:
        spare_lines, slices = (8, TAPS) if p["form"] == OVERLAPPING else (0, self.parts)
        stage = (p["rows"] + spare_lines + slices * p["columns"]) * LINE_BYTES + 2 * _GATE_BYTES
        sums = self._teams(p) * len(problem.block_sums) * p["rows"] // 16 * p["columns"] * 4
        return int(p["stages"] * stage + self._map_count(problem) * _MAP_BYTES + sums)

    def candidates(self, problem: GemmProblem, site: Site) -> Iterator[Parameters]:
        """In this form, `splits` is the most pieces into which a tile is cut."""
        yield from ({**p, "form": "pipeline"} for p in super().candidates(problem, site))
        (_, m, n, k), units = self.sizes(problem, site), site.target.compute_units
        is_long = k >= _FEWEST_STEPS_TO_CUT * slice_depth(problem)
        for p in self._tiles(problem, site):
            is_whole = p["columns"] % 64 == 0 or problem.b.weights is not None
            if is_whole and self._engine_bytes(problem, p) <= site.target.local_bytes:
                yield p
                has_few_rounds = m * n < _FEW_ROUNDS * units * p["rows"] * p["columns"]
                if is_long and has_few_rounds and p["threads"] == THREADS:
                    yield {**p, "splits": _MOST_PIECES}

    def estimate(self, problem: GemmProblem, parameters: Parameters, site: Site) -> float:
        if parameters["form"] == "pipeline":
            return super().estimate(problem, parameters, site)
        (batch, m, n, k), taps = self.sizes(problem, site), 1
        if overlap := parameters["form"] == OVERLAPPING and overlap_in(problem, site):
            m, taps = m * overlap.padded_width // overlap.width, TAPS
        whole = {**parameters, "splits": 1}
        costs = Costs(problem, (batch, m, n, k), whole, site.target, self.rate)
        cycles = costs.of_copy_engine(self._teams(whole), parameters["splits"], self.parts, taps)
        return cycles + site.target.launch_cycles

    def kernels(self, problem: GemmProblem, parameters: Parameters, site: Site) -> list[Kernel]:
        if parameters["form"] == "pipeline":
            return super().kernels(problem, parameters, site)
        builder, units, teams = site.builder(), site.target.compute_units, self._teams(parameters)
        a, b = self.sides(problem, site)
        feeding = self._feeding(problem, a, b, site)
        assert feeding is not None
        pointer, size = builder.signature.pointer, builder.signature.size
        for name, matrix in feeding.matrices.items():
            builder.macro(f"{name}_START", f"({pointer(matrix.buffer)} + {size(matrix.start)})")
            builder.macro(f"{name}_LENGTH", size(matrix.length))
            builder.macro(f"{name}_LINES", size(matrix.lines))
            builder.macro(f"{name}_PITCH", size(matrix.pitch * matrix.buffer.dtype.itemsize))
        rows, columns, depth = parameters["rows"], parameters["columns"], slice_depth(problem)
        multiplying = parameters["threads"] - _FILLING
        pieces = parameters["splits"] if units * multiplying // 32 <= COUNTERS else 1
        if pieces > 1:
            define_merging(builder, problem.total.dtype, units * rows * columns, site)
        maps = site.scratch(dtypes.as_dtype("uint8"), units * self._map_count(problem) * _MAP_BYTES)
        gathers = "A" not in feeding.matrices
        builder.define(
            SEAM=problem.seam,
            GATHERS=gathers,
            PIECES=pieces,
            MAPS=pointer(maps, writes=True),
            MAP_COUNT=self._map_count(problem),
            TEAMS=teams,
            LOCAL_BYTES=self._engine_bytes(problem, parameters),
            PERSISTENT=units,
        )
        one_team = {**parameters, "threads": multiplying // teams}
        self.define_multiplication(builder, problem, one_team, a, b)
        overlap = overlap_in(problem, site) if parameters["form"] == OVERLAPPING else None
        # Two tiles that store one row must give it the same bits, so neither may be cut.
        may_move = pieces == 1 and not overlap
        inside = stays_inside(problem, parameters, a, site) if may_move else (False, False)
        is_ragged = index.divide_exactly(problem.m.extent, rows) is None
        reads_first = (
            bool(overlap) or (pieces > 1 and is_ragged) or keeps_its_edge(problem, a, site)
        )
        is_dealt = b.k_major and index.divide_exactly(problem.n.extent, _DEALT_LINES) is not None
        deal = define_deal(builder, problem, is_dealt, reads_first)
        tile = Tile(rows, columns, depth, 1, parameters["threads"], deal, stays_inside=inside)
        if overlap:
            define_overlap(builder, problem, overlap)
            a, tile = overlap.lines, replace(tile, covered_rows=overlap.lines.outer.extent)
            problem = replace(problem, k=a.k)
        if gathers:
            overrun = tile.overruns[0] + (TAPS - 1) * bool(overlap)
            define_side(builder, a, 0, overrun, depth, problem.a.dtype)
        define_block_sums(builder, problem, tile)
        files = self.files(problem, parameters, "pieces", "copy_engine")
        problem = reading_first(builder, problem, columns) if reads_first else problem
        (kernel,) = self.finish(builder, files, problem, tile, site)
        form = OVERLAPPING if overlap else GATHERING if gathers else FORM
        groups = index.minimum(kernel.groups * pieces, units)
        before = [x for step in feeding.maps for x in Map().kernels(step, {}, site)]
        return [*before, replace(kernel, source=replace(kernel.source, form=form), groups=groups)]
