"""Tensor cores with packed weights. Every tile of rows decodes them again, through registers, and
the copy engine cannot fetch them. So for many rows a map first unpacks the matrix, into working
memory that lives for that product alone."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

from anydnn.expr import index, scalar
from anydnn.expr.index import Atom, Coordinate, Index, ceil_divide
from anydnn.expr.printer import access_pattern
from anydnn.expr.scalar import Buffer
from anydnn.kernels.gemm import Side, has_room_to_unpack
from anydnn.kernels.nvidia.copy_engine import WgmmaWithCopyEngine
from anydnn.kernels.nvidia.tensor_cores import HALVES_IN_A_LINE, MmaGemm, TensorCoreGemm
from anydnn.kernels.portable.map import Map
from anydnn.kernels.problems import GemmOperand, GemmProblem, MapProblem, Store, substitute_stores
from anydnn.kernels.template import Parameters, Site, Workspace
from anydnn.kernels.walk import Walk, accesses
from anydnn.ops.packed import PANEL_ROWS
from anydnn.program import Kernel
from anydnn.tensor.dtype import HALVES

_WIDTH = 8

# The estimate's costs, in cycles of one multiprocessor.
_AWAIT_WORDS, _DECODE_A_LINE, _UNPACKED_IN_A_CYCLE = 300, 4, 6


def _along_words(problem: GemmProblem, site: Site) -> Side:
    """The right operand, along the axis on which a vector shares its word and its scale."""
    assert problem.b.value is not None
    operand = problem.b.value, problem.batch, problem.n, problem.k

    def cost(whole: Side) -> tuple[float, int]:
        side = whole.parts(problem.seam)[0]
        walk = Walk("position", (side.k if side.k_major else side.outer,), _WIDTH)
        offsets = (index.substitute(x.offset, walk.coordinates) for x in accesses([side.value]))
        vectors = sum(access_pattern(x, walk.lane) != "uniform" for x in offsets)
        return side.cost(_WIDTH, site), vectors

    return min((Side("b", *operand, k_major) for k_major in (True, False)), key=cost)


def _across_and_along(side: Side) -> tuple[Coordinate, Coordinate]:
    return (side.outer, side.k) if side.k_major else (side.k, side.outer)


def _unpacked(problem: GemmProblem, site: Site) -> tuple[MapProblem, GemmProblem]:
    """The map, and the product that reads its matrix."""
    side, dtype = _along_words(problem, site), problem.b.dtype
    across, along = _across_and_along(side)
    pitch = ceil_divide(along.extent, HALVES_IN_A_LINE) * HALVES_IN_A_LINE
    buffer, offset = site.scratch(dtype, across.extent * pitch), across.index * pitch + along.index
    plain = replace(problem, b=GemmOperand(dtype, scalar.load(buffer, offset)))
    first, *others = (
        _writing(part, buffer, index.substitute(offset, {side.k: part.k.index + start}))
        for part, start in zip(side.parts(problem.seam), (0, problem.seam), strict=False)
    )
    return replace(first, siblings=tuple(others)), plain


def _writing(side: Side, buffer: Buffer, offset: Index) -> MapProblem:
    (across, along), stores = _across_and_along(side), (Store(buffer, offset, side.value),)
    if across.extent % PANEL_ROWS != 0 or along.extent % HALVES_IN_A_LINE != 0:
        return MapProblem(stores, (across, along))
    # A group reads one stretch of a panel, and writes whole lines of the cache.
    stretches = along.extent // HALVES_IN_A_LINE
    extents = across.extent // PANEL_ROWS, stretches, PANEL_ROWS, HALVES_IN_A_LINE
    names = "panel", "stretch", "line", "element"
    axes = panel, stretch, line, element = tuple(map(Coordinate, names, extents))
    places: dict[Atom, Index] = {
        across: panel.index * PANEL_ROWS + line.index,
        along: stretch.index * HALVES_IN_A_LINE + element.index,
    }
    return MapProblem(substitute_stores(stores, places), axes)


class Unpacking(TensorCoreGemm):
    """Gives a member the parameter `unpacks`, where its right operand is one packed matrix."""

    def candidates(self, problem: GemmProblem, site: Site) -> Iterator[Parameters]:
        is_fixed = all(isinstance(axis.extent, int) for axis in (problem.n, problem.k))
        is_one_matrix = is_fixed and problem.batch.extent == 1
        if not (problem.b.is_decoded and problem.b.dtype in HALVES and is_one_matrix):
            yield from super().candidates(problem, site)
            return
        yield from ({**p, "unpacks": False} for p in super().candidates(problem, site))
        _, _, n, k = self.sizes(problem, site)
        if 2 * n * (k + HALVES_IN_A_LINE) + 2 * k * HALVES_IN_A_LINE < site.target.max_buffer_bytes:
            _, plain = _unpacked(problem, replace(site, workspace=Workspace()))
            yield from ({**p, "unpacks": True} for p in super().candidates(plain, site))

    def estimate(self, problem: GemmProblem, parameters: Parameters, site: Site) -> float:
        multiplying, target = super().estimate(problem, parameters, site), site.target
        if "unpacks" not in parameters:
            return multiplying
        _, m, n, k = self.sizes(problem, site)
        if parameters["unpacks"]:
            unpacking = target.launch_cycles + n * k / _UNPACKED_IN_A_CYCLE / target.compute_units
            return (multiplying + unpacking) * (1 if has_room_to_unpack(m, n, k) else 100)
        rows, columns, splits = (parameters[key] for key in ("rows", "columns", "splits"))
        groups = math.ceil(m / rows) * math.ceil(n / columns) * splits
        steps = math.ceil(groups / target.compute_units) * math.ceil(k / HALVES_IN_A_LINE / splits)
        return float(multiplying + steps * (_AWAIT_WORDS + _DECODE_A_LINE * columns))

    def kernels(self, problem: GemmProblem, parameters: Parameters, site: Site) -> list[Kernel]:
        if not parameters.get("unpacks"):
            return super().kernels(problem, parameters, site)
        unpacking, plain = _unpacked(problem, site)
        return [*Map().kernels(unpacking, {}, site), *super().kernels(plain, parameters, site)]


class MmaMember(Unpacking, MmaGemm):
    pass


class WgmmaMember(Unpacking, WgmmaWithCopyEngine):
    pass
