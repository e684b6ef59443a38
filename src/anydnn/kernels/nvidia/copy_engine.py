"""Descriptor of copy_engine.cl, the form that gemm_wgmma takes for large, plain matrices."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import ClassVar, NamedTuple

from anydnn.expr import index
from anydnn.expr.index import Index
from anydnn.expr.scalar import Buffer
from anydnn.kernels.chunks import CHUNK_BYTES, as_stored
from anydnn.kernels.examples import SelfCheck, product
from anydnn.kernels.gemm import Needs, Side, Tile
from anydnn.kernels.nvidia.tensor_cores import (
    LINE_BYTES,
    PARAMETERS,
    WgmmaGemm,
    define_block_sums,
    define_deal,
    reading_first,
    slice_depth,
    stays_inside,
)
from anydnn.kernels.problems import GemmProblem
from anydnn.kernels.template import Parameters, Site, Workspace
from anydnn.program import Kernel
from anydnn.target import Target
from anydnn.tensor import dtype as dtypes
from anydnn.tensor.dtype import DType

FORM = "copy_engine"
THREADS = 384
TILES = (
    (128, 128, THREADS, 6, 1),
    (128, 192, THREADS, 5, 1),
    (128, 256, THREADS, 4, 1),
    (128, 64, THREADS, 8, 1),
    (128, 160, THREADS, 6, 1),
    (128, 96, THREADS, 7, 1),
    (192, 64, THREADS, 6, 1),
    (64, 192, THREADS, 6, 1),
    (64, 128, THREADS, 8, 1),
)

_MULTIPLYING = 256
_MOST_TOTALS = 160
_MAP_BYTES, _GATE_BYTES = 128, 8
_DEALT_LINES = 32
_SELF_CHECK = SelfCheck(partial(product, by_weights=True), {"form": FORM})


class _Matrix(NamedTuple):
    """`lines` of `length` neighbouring elements. `start` and `pitch` count elements too."""

    buffer: Buffer
    start: Index
    length: Index
    lines: Index
    pitch: Index


def _as_matrix(side: Side, dtype: DType) -> _Matrix | None:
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
    return _Matrix(load.detail, start, along.extent, across.extent, pitch)


def _matrices(problem: GemmProblem, sides: Iterable[Side]) -> Iterator[_Matrix | None]:
    """a, b, and what a has beyond any seam."""
    a, b = sides
    before, *beyond = (_as_matrix(part, problem.a.dtype) for part in a.parts(problem.seam))
    return iter([before, _as_matrix(b, problem.b.dtype), *beyond])


def _map_bytes(problem: GemmProblem) -> int:
    return (3 if problem.seam else 2) * _MAP_BYTES


def _teams(p: Parameters) -> int:
    """Two, if half of the threads that multiply can hold a whole tile."""
    return 2 if p["rows"] * p["columns"] <= _MOST_TOTALS * _MULTIPLYING // 2 else 1


def _local_bytes(problem: GemmProblem, p: Parameters) -> int:
    stage = (p["rows"] + p["columns"]) * LINE_BYTES + 2 * _GATE_BYTES
    sums = _teams(p) * len(problem.block_sums) * p["rows"] // 16 * p["columns"] * 4
    return int(p["stages"] * stage + _map_bytes(problem) + sums)


class WgmmaWithCopyEngine(WgmmaGemm):
    self_checks: ClassVar = {**WgmmaGemm.self_checks, FORM: _SELF_CHECK}

    def needs(self, target: Target, dtype: DType) -> Needs | None:
        usual = super().needs(target, dtype)
        return usual and replace(usual, plain_matrices=target.copy_engine)

    def _may_copy(self, problem: GemmProblem, site: Site) -> bool:
        if not site.target.copy_engine or site.wide:
            return False
        if problem.batch.extent != 1 or index.least(problem.k.extent) < 1:
            return False
        return all(_matrices(problem, self.sides(problem, replace(site, workspace=Workspace()))))

    def candidates(self, problem: GemmProblem, site: Site) -> Iterator[Parameters]:
        yield from ({**p, "form": "pipeline"} for p in super().candidates(problem, site))
        for tile in TILES if self._may_copy(problem, site) else ():
            p = dict(zip(PARAMETERS, tile, strict=True))
            is_whole = p["columns"] % 64 == 0 or problem.b.weights is not None
            if is_whole and _local_bytes(problem, p) <= site.target.local_bytes:
                yield p | {"splits": 1, "persistent": True, "form": FORM}

    def estimate(self, problem: GemmProblem, parameters: Parameters, site: Site) -> float:
        if parameters["form"] != FORM:
            return super().estimate(problem, parameters, site)
        costs = self.costs(problem, parameters, site)
        return costs.of_copy_engine(_teams(parameters)) + site.target.launch_cycles

    def kernels(self, problem: GemmProblem, parameters: Parameters, site: Site) -> list[Kernel]:
        if parameters["form"] != FORM:
            return super().kernels(problem, parameters, site)
        builder, units, teams = site.builder(), site.target.compute_units, _teams(parameters)
        a, b = sides = list(self.sides(problem, site))
        pointer, size = builder.signature.pointer, builder.signature.size
        for name, matrix in zip(("A", "B", "BEYOND"), _matrices(problem, sides), strict=False):
            assert matrix is not None
            builder.macro(f"{name}_START", f"({pointer(matrix.buffer)} + {size(matrix.start)})")
            builder.macro(f"{name}_LENGTH", size(matrix.length))
            builder.macro(f"{name}_LINES", size(matrix.lines))
            builder.macro(f"{name}_PITCH", size(matrix.pitch * matrix.buffer.dtype.itemsize))
        maps = site.scratch(dtypes.as_dtype("uint8"), units * _map_bytes(problem))
        if problem.seam:
            builder.define(SEAM=problem.seam)
        builder.define(
            MAPS=pointer(maps, writes=True),
            TEAMS=teams,
            LOCAL_BYTES=_local_bytes(problem, parameters),
            PERSISTENT=units,
        )
        one_team = {**parameters, "threads": _MULTIPLYING // teams}
        self.define_multiplication(builder, problem, one_team, a, b)
        rows, columns, depth = parameters["rows"], parameters["columns"], slice_depth(problem)
        inside = stays_inside(problem, parameters, a, site)
        is_dealt = b.k_major and index.divide_exactly(problem.n.extent, _DEALT_LINES) is not None
        deal = define_deal(builder, problem, a, is_dealt, site)
        tile = Tile(rows, columns, depth, 1, THREADS, deal, most_groups=units, stays_inside=inside)
        define_block_sums(builder, problem, tile)
        files = self.files(problem, parameters, "copy_engine")
        problem = reading_first(builder, problem, parameters, a, site)
        (kernel,) = self.finish(builder, files, problem, tile, site)
        return [replace(kernel, source=replace(kernel.source, form=FORM))]
