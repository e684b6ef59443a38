"""Descriptors of reduce.cl: `reduce` for one stage, `row` for softmax, norms and their like."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import accumulate

from anydnn.errors import UnsupportedError
from anydnn.expr import index, scalar
from anydnn.expr.index import Coordinate, Index, ceil_divide
from anydnn.expr.printer import access_pattern
from anydnn.expr.signature import c_type
from anydnn.kernels.portable.map import vector_walk
from anydnn.kernels.problems import ReduceProblem, Reduction, Store
from anydnn.kernels.template import Parameters, Site, Template, power_of_two_below
from anydnn.kernels.walk import Access, Walk, accesses
from anydnn.program import Kernel
from anydnn.target import SUBGROUPS, Target

_THREADS_PER_UNIT, _WARP = 1024, 32
_CPU_RUN_ELEMENTS = 8192
_SYMBOLIC_ROW_LENGTH = 128
_SMALL_VECTORS = 2**18
_MOST_UNROLLED_TRIPS, _LONG_TRIPS = 8, 128


def _unit_strides(axes: Sequence[Coordinate], memory: Iterable[Access], site: Site) -> int:
    """The elements of the accesses that step through memory one at a time on the fastest axis."""
    if not axes:
        return 0
    fastest = axes[-1]
    return sum(
        math.prod(max(site.present(x.extent), 2) for x in _coordinates(a.offset))
        for a in memory
        if index.substitute(a.offset, {fastest: 1}) - index.substitute(a.offset, {fastest: 0}) == 1
    )


def _coordinates(offset: Index) -> list[Coordinate]:
    return [leaf for leaf in index.leaves(offset) if isinstance(leaf, Coordinate)]


def _memory(problem: ReduceProblem) -> list[Access]:
    return accesses((reduction.term for reduction in problem.reductions), problem.element_stores)


def _streams(problem: ReduceProblem) -> list[Access]:
    return [a for a in _memory(problem) if not index.leaves(a.offset).isdisjoint(problem.columns)]


def _walks(problem: ReduceProblem, site: Site) -> tuple[Walk, Walk, bool]:
    """The rows, the columns, and whether neighbours in memory, and so vectors, lie across rows."""
    memory, streams = _memory(problem), _streams(problem)
    rows, columns = Walk("row", problem.rows), Walk("column", problem.columns)
    along, across = (_unit_strides(axes, streams, site) for axes in (problem.columns, problem.rows))
    is_short = isinstance(columns.elements, int) and columns.elements < 4
    if problem.rows and (across > along or is_short):
        return vector_walk("row", problem.rows, memory, site), columns, True
    columns = vector_walk("column", problem.columns, memory, site)
    offsets = (index.substitute(access.offset, columns.coordinates) for access in streams)
    if not site.on_cpu and any(access_pattern(x, columns.lane) == "contiguous" for x in offsets):
        # Unaligned vectors are loaded piecemeal; single elements at least coalesce across lanes.
        columns = Walk("column", problem.columns)
    return rows, columns, False


def _rows_for_one_thread(rows: Walk, columns: Walk) -> int:
    """On a CPU: enough to hide the cost of scheduling, and few enough to keep the cores busy."""
    if isinstance(columns.elements, int):
        run = power_of_two_below(_CPU_RUN_ELEMENTS / max(columns.elements * rows.width, 1))
    else:
        run = 16
    return min(run, power_of_two_below(rows.vectors / 4)) if isinstance(rows.vectors, int) else run


def is_single_pass(problem: ReduceProblem) -> bool:
    return len(problem.stages) == 1 and not problem.element_stores


class Reduce(Template[ReduceProblem]):
    """One thread for a row, a group for a row, or several groups and a second launch."""

    name = family = "reduce"

    def refusal(self, problem: ReduceProblem, site: Site) -> str | None:
        return None if is_single_pass(problem) else "it passes over a row only once"

    def trial(self, kernel: Kernel, target: Target) -> str | None:
        return SUBGROUPS if target.subgroup_width else None

    def candidates(self, problem: ReduceProblem, site: Site) -> Iterable[Parameters]:
        """The usual choice first, which wins the tie in estimates; then its neighbours, to tune."""
        usual = self.usual_parameters(problem, site)
        lanes, splits = usual["lanes"], usual["splits"]
        most_lanes = 1 if site.on_cpu else min(256, site.target.max_group_size)
        others = [{**usual, "lanes": n} for n in (lanes // 4, lanes // 2, lanes * 2, lanes * 4)]
        if splits > 1:
            others += [{**usual, "splits": n} for n in (splits // 4, splits // 2, splits * 2)]
            others += [{"lanes": n, "splits": 1} for n in (128, 256) if lanes < n]
        return [usual, *(p for p in others if 1 <= p["lanes"] <= most_lanes and p["splits"] >= 1)]

    def usual_parameters(self, problem: ReduceProblem, site: Site) -> Parameters:
        rows, columns, across_rows = _walks(problem, site)
        row_count, length = max(site.present(rows.vectors), 1), site.present(columns.vectors)
        if not isinstance(columns.vectors, int):
            length = max(length, _SYMBOLIC_ROW_LENGTH // columns.width)
        units = site.target.compute_units
        if site.on_cpu:
            lanes, splits = 1, min(4 * units // row_count, length // 1024)
        else:
            threads = min(256, site.target.max_group_size)
            spare = units * _THREADS_PER_UNIT / row_count
            if across_rows:
                # Enough neighbouring rows stay together to fill a cache line.
                # A small problem makes do with two, if that saves it a second launch.
                is_small = row_count * length <= _SMALL_VECTORS and length <= 16 * threads
                together = min(row_count, 2 if is_small else 8)
                lanes = power_of_two_below(min(spare, length / 2, threads / together))
            else:
                # A warp at least reads a row together, and each lane has a few vectors if it can.
                useful = max(length / 4, min(length, _WARP))
                lanes = power_of_two_below(min(max(spare, _WARP, length / 32), useful, threads))
            splits = int(min(spare / lanes, length / lanes / 16, 1024))
        return {"lanes": lanes, "splits": splits if splits > 1 and is_single_pass(problem) else 1}

    def kernels(self, problem: ReduceProblem, parameters: Parameters, site: Site) -> list[Kernel]:
        lanes, splits = parameters["lanes"], parameters["splits"]
        if splits == 1:
            return [self._kernel(problem, lanes, Coordinate("split", 1), problem.stores, site)]
        if not is_single_pass(problem):
            raise UnsupportedError(f"{self.name} cannot split a row that it passes over again")
        split = Coordinate("split", splits)
        aside, last = partial_totals(problem.reductions, problem.rows, split, problem.stores, site)
        return [self._kernel(problem, lanes, split, aside, site), last]

    def _kernel(
        self,
        problem: ReduceProblem,
        lanes: int,
        split: Coordinate,
        stores: Sequence[Store],
        site: Site,
    ) -> Kernel:
        rows, columns, across_rows = _walks(problem, site)
        reductions = problem.reductions
        dtype, results = reductions[0].result.dtype, [reduction.result for reduction in reductions]
        if site.on_cpu:
            threads, run = 1, _rows_for_one_thread(rows, columns)
        else:
            usual = min(256 if across_rows else 128, site.target.max_group_size)
            threads, run = max(usual, lanes), 1
        per_group = threads // lanes * run
        rows = replace(rows, tile=per_group * rows.width)
        row_groups = ceil_divide(rows.vectors, per_group)
        lane_stride = threads // lanes if across_rows else 1
        has_subgroups = site.target.subgroup_width > 1
        shuffles = has_subgroups and not across_rows and c_type(dtype) in ("float", "int")
        width, trips = max(rows.width, columns.width), ceil_divide(columns.vectors, lanes)
        most_trips = _MOST_UNROLLED_TRIPS // (4 if site.target.has_few_registers else 1)
        is_short = isinstance(trips, int) and trips <= most_trips and split.extent == 1
        # A long sweep down a single tensor needs more loads in flight to use all the bandwidth.
        is_long = across_rows and len(_streams(problem)) == 1
        is_long &= site.present(trips) >= _LONG_TRIPS * site.present(split.extent)

        builder = site.builder()
        starts = list(accumulate(map(len, problem.stages), initial=0))
        builder.define(
            result_t=c_type(dtype, rows.width),
            term_t=c_type(dtype, width),
            LANES=lanes,
            LANE_STRIDE=lane_stride,
            STRIDE=lanes * split.extent if across_rows and not site.on_cpu else lanes,
            SHUFFLES=shuffles and lanes > 1,
            RUN=run,
            ROW_WIDTH=rows.width,
            ROW_GROUPS=row_groups,
            COLUMN_WIDTH=columns.width,
            COLUMN_VECTORS=columns.vectors,
            SPLIT=split.extent != 1,
            SPLIT_VECTORS=ceil_divide(columns.vectors, split.extent),
            TRIPS=trips if is_short and not site.on_cpu else 0,
            REDUCTIONS=len(reductions),
            WRITES_ELEMENTS=bool(problem.element_stores),
            UNROLL_COLUMNS="" if site.on_cpu else f'_Pragma("unroll {16 if is_long else 4}")',
            STORE_LANES=f"vstore{columns.width}",
            AS_RESULT=f"as_{c_type(dtype)}",
        )
        builder.repetition(EACH_STAGE=len(problem.stages))
        builder.macro("FROM_LANE(x)", "((x) & 1)" if dtype.kind == "b" else "(x)")
        choices = "".join(f"(s) == {stage} ? {start} : " for stage, start in enumerate(starts))
        builder.macro("STAGE_START(s)", f"({choices}0)")
        combines = [reduction.combine for reduction in reductions]
        builder.identities("identity", [r.identity for r in reductions], dtype, width)
        builder.combiner("combine_terms", combines, dtype, width)
        builder.combiner("combine_results", combines, dtype, rows.width)
        for n, stage in enumerate(problem.stages):
            terms, fills = [r.term for r in stage], [r.identity for r in stage]
            builder.read_many(f"load_stage{n}", [rows, columns], terms, results, fills)
        calls = (
            f"if (stage == {n}) load_stage{n}(row, column, given, out);"
            for n in range(len(problem.stages))
        )
        builder.macro("load_terms(stage, row, column, given, out)", " ".join(calls))
        builder.write("store_row", [Walk("split", (split,)), rows], stores, results)
        if problem.element_stores:
            builder.write("store_elements", [rows, columns], problem.element_stores, results)
        return builder.kernel(self.name, ["portable/reduce.cl"], row_groups * split.extent, threads)


class Row(Reduce):
    name = "row"

    def refusal(self, problem: ReduceProblem, site: Site) -> str | None:
        return "one pass over a row is enough" if is_single_pass(problem) else None


def partial_totals(
    reductions: Sequence[Reduction],
    rows: tuple[Coordinate, ...],
    split: Coordinate,
    stores: tuple[Store, ...],
    site: Site,
) -> tuple[list[Store], Kernel]:
    """Stores that put each split's totals aside, and the kernel that finishes them."""
    axes = (split, *rows)
    extents = [axis.extent for axis in axes]
    offset = index.flatten([axis.index for axis in axes], extents)
    aside = [
        Store(site.scratch(r.result.dtype, index.product(extents)), offset, r.result)
        for r in reductions
    ]
    stage = tuple(
        replace(r, term=scalar.load(s.buffer, offset))
        for r, s in zip(reductions, aside, strict=True)
    )
    return aside, finishing_kernel(ReduceProblem(stores, rows, (split,), (stage,)), site)


def finishing_kernel(problem: ReduceProblem, site: Site) -> Kernel:
    parameters = Reduce().usual_parameters(problem, site)
    return Reduce().kernels(problem, {**parameters, "splits": 1}, site)[0]
