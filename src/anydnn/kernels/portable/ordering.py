"""Descriptors of scan.cl, sort.cl and scatter.cl."""

from __future__ import annotations

from anydnn.expr.index import ceil_divide
from anydnn.expr.signature import c_type
from anydnn.kernels.portable.map import elementwise_dispatch, vector_walk
from anydnn.kernels.problems import ScanProblem, ScatterProblem, SortProblem
from anydnn.kernels.template import Parameters, Site, Template, power_of_two_below
from anydnn.kernels.walk import Walk, accesses
from anydnn.program import Kernel
from anydnn.tensor import dtype as dtypes


def _threads_for_a_row(columns: Walk, per_thread: int, site: Site) -> int:
    if site.on_cpu:
        return 1
    wanted = columns.elements // per_thread if isinstance(columns.elements, int) else 256
    most = max(site.target.sure_group_size, 256) if wanted >= 4096 else 256
    return power_of_two_below(min(wanted, most, site.target.max_group_size))


class Scan(Template[ScanProblem]):
    name = family = "scan"
    joins_chains = False

    def kernels(self, problem: ScanProblem, parameters: Parameters, site: Site) -> list[Kernel]:
        walks = [Walk("row", (problem.row,)), Walk("column", (problem.column,))]
        reduction, builder = problem.reduction, site.builder()
        dtype = reduction.result.dtype
        builder.define(term_t=c_type(dtype), COLUMNS=problem.column.extent)
        builder.identities("identity", [reduction.identity], dtype, 1)
        builder.combiner("combine", [reduction.combine], dtype, 1)
        builder.read("load", walks, reduction.term)
        builder.write("store", walks, problem.stores, [reduction.result])
        threads = _threads_for_a_row(walks[1], 8, site)
        return [builder.kernel(self.name, ["portable/scan.cl"], problem.row.extent, threads)]


class Sort(Template[SortProblem]):
    name = family = "sort"
    joins_chains = False

    def kernels(self, problem: SortProblem, parameters: Parameters, site: Site) -> list[Kernel]:
        walks = [Walk("row", (problem.row,)), Walk("column", (problem.column,))]
        builder, both_runs = site.builder(), 2 * problem.row.extent * problem.column.extent
        key_dtype = dtypes.int32 if problem.key.dtype == dtypes.bool_ else problem.key.dtype
        keys, positions = (
            builder.signature.pointer(site.scratch(dtype, both_runs), writes=True)
            for dtype in (key_dtype, builder.signature.index_dtype)
        )
        builder.define(
            key_t=c_type(key_dtype),
            COLUMNS=problem.column.extent,
            DESCENDING=problem.descending,
            KEYS=keys,
            POSITIONS=positions,
        )
        builder.read("load", walks, problem.key)
        builder.write("store", walks, problem.stores, [problem.position])
        if site.on_cpu:
            bits = c_type(dtypes.as_dtype(f"uint{8 * key_dtype.itemsize}"))
            builder.define(
                bits_t=bits,
                AS_BITS=f"as_{bits}",
                IS_REAL=key_dtype.kind == "f",
                IS_SIGNED=key_dtype.kind == "i",
            )
            return [builder.kernel(self.name, ["cpu/sort.cl"], problem.row.extent, 1)]
        threads = _threads_for_a_row(walks[1], 1, site)
        return [builder.kernel(self.name, ["portable/sort.cl"], problem.row.extent, threads)]


class Scatter(Template[ScatterProblem]):
    name = family = "scatter"
    joins_chains = False

    def kernels(self, problem: ScatterProblem, parameters: Parameters, site: Site) -> list[Kernel]:
        memory = accesses([problem.initial, problem.update], problem.stores)
        columns = vector_walk("column", (problem.column,), memory, site)
        rows, entries = Walk("row", (problem.row,)), Walk("entry", (problem.entry,))
        threads, run = elementwise_dispatch(rows.vectors * columns.vectors, columns.width, site)
        builder, before = site.builder(), []
        if site.on_cpu:
            linker = site.builder()
            for name, walk in {"FIRSTS": rows, "NEXTS": entries}.items():
                links = site.scratch(linker.signature.index_dtype, walk.vectors)
                linker.define(**{name: linker.signature.pointer(links, writes=True)})
                builder.define(**{name: builder.signature.pointer(links)})
            linker.define(ROWS=rows.vectors, ENTRIES=entries.vectors)
            linker.read("load_key", [entries], problem.key)
            before.append(linker.kernel(self.name, ["cpu/scatter_lists.cl"], 1, 1))
        else:
            builder.read("load_key", [entries], problem.key)
        builder.define(
            term_t=c_type(problem.total.dtype, columns.width),
            ROWS=rows.vectors,
            ROW_VECTORS=columns.vectors,
            ENTRIES=entries.vectors,
            WIDTH=columns.width,
            RUN=run,
        )
        builder.combiner("combine", [problem.combine], problem.total.dtype, columns.width)
        builder.read("load_initial", [rows, columns], problem.initial)
        builder.read("load_update", [entries, columns], problem.update)
        builder.write("store", [rows, columns], problem.stores, [problem.total])
        groups = ceil_divide(rows.vectors * columns.vectors, threads * run)
        return [*before, builder.kernel(self.name, ["portable/scatter.cl"], groups, threads)]
