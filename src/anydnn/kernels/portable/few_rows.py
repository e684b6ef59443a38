"""Descriptor of few_rows.cl."""

from __future__ import annotations

import math
from collections.abc import Iterator

from anydnn.kernels.few_rows import RUN, FewRows, Stream
from anydnn.kernels.gemm import Tile
from anydnn.kernels.portable.gemm import PortableGemm
from anydnn.kernels.portable.gemv import MOST_VECTORS
from anydnn.kernels.problems import GemmProblem
from anydnn.kernels.template import Parameters, Site
from anydnn.program import Kernel

_COLUMNS, _MOST_SUMS = 16, 8
_MOST_COLUMNS_AFTER_A_NORM = 16384
_LOCAL_BYTES = 16 * 1024


class PortableGemv(FewRows):
    name, tiled = "gemv_portable", PortableGemm()

    def refusal_of_operands(self, problem: GemmProblem, site: Site) -> str | None:
        if site.on_cpu:
            return "it is written for a GPU"
        m, n = (site.present(axis.extent) for axis in (problem.m, problem.n))
        if any(b.weights for b in problem.right_operands):
            if site.target.has_tensor_cores or site.target.instruction_for(problem.b.dtype.name):
                return "weights that are not packed lie as the matrix instructions need them"
            if m <= MOST_VECTORS:
                return "gemv serves weights that are not packed"
        if problem.row_sums and (m > MOST_VECTORS or n > _MOST_COLUMNS_AFTER_A_NORM):
            return "each group would work the rows out again, which costs more than a launch"
        return super().refusal_of_operands(problem, site)

    def candidates(self, problem: GemmProblem, site: Site) -> Iterator[Parameters]:
        """More threads share a column where the columns alone would leave the device idle."""
        batch, m, n, k = self.sizes(problem, site)
        rows = math.ceil(m / math.ceil(m / _MOST_SUMS))
        is_scarce = batch * n // _COLUMNS < 2 * site.target.compute_units and k >= 1024
        counts = (256, 128, 64) if is_scarce else (128, 256, 64)
        for threads in dict.fromkeys(min(count, site.target.max_group_size) for count in counts):
            yield {"rows": rows, "threads": threads // 4 * 4}

    def kernels(self, problem: GemmProblem, parameters: Parameters, site: Site) -> list[Kernel]:
        builder, sides = site.builder(), self.sides(problem, site)
        rows, threads = parameters["rows"], parameters["threads"]
        fitting = min(site.target.local_bytes, _LOCAL_BYTES) // (16 * threads * len(sides))
        builder.define(
            AT_ONCE=min(max(fitting, 1), rows, threads * 4 // _COLUMNS),
            UNROLL_STEPS=f'_Pragma("unroll {max(4 // rows, 1)}")',
        )
        self.define_sizes(builder, problem)
        self.add_stream(builder, Stream.of(sides, 4, RUN), 4)
        self.add_edges(builder, sides, 4, _COLUMNS)
        self.add_rows(builder, problem, 4, rows)
        depth = site.present(problem.k.extent)
        tile = Tile(rows, _COLUMNS, depth, splits=1, threads=threads, store_width=4)
        return self.finish(builder, ["portable/few_rows.cl"], problem, tile, site)
