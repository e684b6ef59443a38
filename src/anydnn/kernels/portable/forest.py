"""Descriptor of forest.cl."""

from __future__ import annotations

from anydnn.expr.index import Coordinate, ceil_divide
from anydnn.expr.signature import c_type
from anydnn.kernels.problems import ForestProblem
from anydnn.kernels.template import Parameters, Site, Template, power_of_two_below
from anydnn.kernels.walk import Walk
from anydnn.program import Kernel

# A GPU's rows fill a warp. A CPU's reuse a round of trees while that is in the cache.
_GPU_ROWS, _CPU_ROWS = 32, 256
_GPU_ABREAST, _CPU_ABREAST = 4, 8
_KEY_BYTES = _TOTAL_BYTES = 8 * 1024
"""With the leaves reached, and one row of the widest totals, they fit into 32 KB."""
_CPU_KEY_BYTES = 128 * 1024


def _walks(*axes: Coordinate) -> list[Walk]:
    return [Walk(axis.name, (axis,)) for axis in axes]


class Forest(Template[ForestProblem]):
    name = family = "forest"
    joins_chains = False

    def kernels(self, problem: ForestProblem, parameters: Parameters, site: Site) -> list[Kernel]:
        (row, feature), (grove, tree) = problem.keys.axes, problem.roots.axes
        (node, field), (_, target) = problem.nodes.axes, problem.leaves.axes
        key, term = problem.keys.element.dtype, problem.total.dtype
        features, width = site.present(feature.extent), site.present(target.extent)
        threads = 1 if site.on_cpu else power_of_two_below(min(256, site.target.max_group_size))
        abreast = _CPU_ABREAST if site.on_cpu else _GPU_ABREAST

        room = min(_CPU_KEY_BYTES, site.target.local_bytes // 4) if site.on_cpu else _KEY_BYTES
        staged_rows = room // (features * key.itemsize)
        rows = min(_CPU_ROWS if site.on_cpu else _GPU_ROWS, _TOTAL_BYTES // (width * term.itemsize))
        rows = min(rows, row.extent) if isinstance(row.extent, int) else rows
        rows = power_of_two_below(min(rows, staged_rows or rows))
        row_threads = min(rows, threads)

        builder = site.builder()
        builder.define(
            key_t=c_type(key),
            node_t=c_type(key, 4),
            term_t=c_type(term),
            ALL_ROWS=row.extent,
            GROVES=grove.extent,
            TREES=tree.extent,
            WIDTH=width,
            STAGED=features if staged_rows else 0,
            ROWS=rows,
            ROW_THREADS=row_threads,
            ABREAST=abreast,
            ROUND=threads // row_threads * abreast,
        )
        builder.identities("identity", [problem.identity], term, 1)
        builder.combiner("combine", [problem.combine], term, 1)
        builder.read("load_key", _walks(row, feature), problem.keys.element)
        builder.read(
            "load_node", [*_walks(node), Walk("field", (field,), 4)], problem.nodes.element
        )
        builder.read("load_root", _walks(grove, tree), problem.roots.element)
        builder.read("load_leaf", _walks(*problem.leaves.axes), problem.leaves.element)
        builder.write("store", _walks(row, problem.column), problem.stores, [problem.total])
        groups = ceil_divide(row.extent, rows) * grove.extent
        return [builder.kernel(self.name, ["portable/forest.cl"], groups, threads)]
