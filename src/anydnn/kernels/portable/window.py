"""Descriptors of window.cl: `pooling` reads one tensor, `depthwise` multiplies it by weights."""

from __future__ import annotations

from collections.abc import Iterable

from anydnn.expr import index, scalar
from anydnn.expr.index import Atom, Coordinate, Index, ceil_divide
from anydnn.expr.signature import c_type
from anydnn.kernels.portable.map import elementwise_dispatch, vector_walk
from anydnn.kernels.problems import ReduceProblem, substitute_stores
from anydnn.kernels.template import Parameters, Site, Template
from anydnn.kernels.walk import Walk, accesses
from anydnn.program import Kernel

_MOST_TAPS, _MOST_LINES = 11, 49
_THREADS_PER_UNIT = 512
_STRIPS, _BEST_STRIP = (2, 3, 4, 5, 7, 8), 4


def _sliding(problem: ReduceProblem, site: Site) -> tuple[Coordinate, int] | None:
    """The output axis that moves through the input as the window's last axis does, and its step."""
    for load in scalar.loads([problem.reductions[0].term]):
        strides = {
            atoms[0]: step
            for atoms, step in index.by_coordinate(load.indices[0]).items()
            if len(atoms) == 1
        }
        tap_stride = strides.get(problem.columns[-1], 0)
        for axis in problem.rows:
            step = index.divide_exactly(strides.get(axis, 0), tap_stride) if tap_stride else 0
            if isinstance(step, int) and step in (1, 2):
                return axis, step
        # Dilated windows share fewer inputs, but a CPU gains by sharing addresses and weights.
        for axis in reversed(problem.rows[:-1] if site.on_cpu and tap_stride else ()):
            dilation = index.divide_exactly(tap_stride, strides[axis]) if axis in strides else None
            if isinstance(dilation, int) and dilation > 1:
                return axis, 1
    return None


def _slide(problem: ReduceProblem, site: Site) -> tuple[Coordinate, int]:
    found = _sliding(problem, site)
    assert found
    return found


class Pooling(Template[ReduceProblem]):
    name, family = "pooling", "reduce"
    weighted = False

    def refusal(self, problem: ReduceProblem, site: Site) -> str | None:
        if len(problem.reductions) > 1 or problem.element_stores or not problem.rows:
            return "it computes one reduction for each output"
        *lines, taps = (axis.extent for axis in problem.columns)
        has_few_lines = index.product(lines) in range(_MOST_LINES + 1)
        if not has_few_lines or taps not in range(1, _MOST_TAPS + 1):
            return f"its windows are fixed, of at most {_MOST_LINES} lines of {_MOST_TAPS} taps"
        if _sliding(problem, site) is None:
            return "the windows do not overlap or touch"
        if (len(scalar.loads([problem.reductions[0].term])) > 1) != self.weighted:
            return "the taps have no weights" if self.weighted else "the taps have weights"
        return None

    def candidates(self, problem: ReduceProblem, site: Site) -> Iterable[Parameters]:
        axis, _ = _slide(problem, site)
        if axis == problem.rows[-1]:
            return [{"strip": 1}]
        length = axis.extent
        even = [n for n in _STRIPS if length % n == 0] if isinstance(length, int) else []
        is_long = not isinstance(length, int) or length > 2 * _BEST_STRIP
        # What uneven strips leave over takes a launch of its own, which costs a CPU little.
        strips = [1, *(even or [_BEST_STRIP] * (site.on_cpu and is_long))]
        return [{"strip": strip} for strip in strips]

    def estimate(self, problem: ReduceProblem, parameters: Parameters, site: Site) -> float:
        """Loads for each tap, against a plain reduction's 1. Strips must not starve the device."""
        strip, taps = parameters["strip"], site.present(problem.columns[-1].extent)
        threads = site.present(index.product(axis.extent for axis in problem.rows)) / 4 / strip
        overlaps = taps >= 2 * _slide(problem, site)[1]
        if self.weighted and overlaps and not (site.on_cpu or site.target.saves_registers):
            # A strip shares its weights too, which are most of the loads. Any fits the registers.
            busy = site.target.compute_units * _THREADS_PER_UNIT
            loads = (strip + 3 * taps - 1) * max(threads, busy)
            return float(0.98 * loads / (3 * taps * max(threads * strip, busy)))
        starved = not site.on_cpu and threads < site.target.compute_units * _THREADS_PER_UNIT
        has_registers = site.on_cpu and site.target.vector_width >= 16
        if strip > 1 and (starved or (strip > _BEST_STRIP and not has_registers)):
            return 0.99
        return float(0.98 * (strip + taps - 1) / (strip * taps))

    def kernels(self, problem: ReduceProblem, parameters: Parameters, site: Site) -> list[Kernel]:
        strip, length = parameters["strip"], _slide(problem, site)[0].extent
        whole, rest = length // strip, length % strip
        kernels = [self._kernel(problem, 0, whole, strip, site)]
        if rest != 0:
            kernels.append(self._kernel(problem, whole * strip, rest, 1, site))
        return kernels

    def _kernel(
        self, problem: ReduceProblem, start: Index, count: Index, strip: int, site: Site
    ) -> Kernel:
        """For `count` strips, from this place on the axis along which the window slides."""
        (reduction,), (axis, _) = problem.reductions, _slide(problem, site)
        strips, within = Coordinate("strips", count), Coordinate("within", strip)
        taps, dtype = problem.columns[-1], reduction.result.dtype
        assert isinstance(taps.extent, int)

        def at(step: Index) -> dict[Atom, Index]:
            return {axis: start + strips.index * strip + step}

        terms = [
            scalar.substitute([reduction.term], at(step) | {taps: tap})[0]
            for step in range(strip)
            for tap in range(taps.extent)
        ]
        given = scalar.substitute([reduction.result], at(within.index))
        stores = substitute_stores(problem.stores, at(within.index))
        rows = [strips if row == axis else row for row in problem.rows]
        walk = vector_walk("position", rows, accesses(terms[: taps.extent], stores), site)
        lines = Walk("line", problem.columns[:-1])
        threads, run = elementwise_dispatch(walk.vectors, walk.width, site)
        run = max(run // 4 // strip, 1)

        builder, has_few_lines = site.builder(), site.present(lines.vectors) <= 3
        builder.define(
            term_t=c_type(dtype, walk.width),
            VECTORS=walk.vectors,
            WIDTH=walk.width,
            RUN=run,
            STRIP=strip,
            TAPS=taps.extent,
            LINES=lines.vectors,
            UNROLL_LINES="UNROLL" if has_few_lines and not site.on_cpu else "",
        )
        builder.identities("identity", [reduction.identity], dtype, walk.width)
        builder.combiner("combine", [reduction.combine], dtype, walk.width)
        fills = [reduction.identity] * len(terms)
        builder.read_many("load_line", [walk, lines], terms, fills=fills)
        builder.write("store", [walk, Walk("step", (within,))], stores, given)
        groups = ceil_divide(walk.vectors, threads * run)
        return builder.kernel(self.name, ["portable/window.cl"], groups, threads)


class Depthwise(Pooling):
    name = "depthwise"
    weighted = True
