"""Descriptor of gemv.cl."""

from __future__ import annotations

import math
from collections.abc import Iterator

from anydnn.expr import scalar
from anydnn.expr.index import Coordinate
from anydnn.expr.signature import c_type
from anydnn.kernels.accessors import KernelBuilder
from anydnn.kernels.cpu.gemm import CpuGemm, even_share, shared_panel, vector_width
from anydnn.kernels.few_rows import RUN, FewRows, Stream, stride_of
from anydnn.kernels.gemm import Tile
from anydnn.kernels.problems import GemmProblem
from anydnn.kernels.template import Parameters, Site
from anydnn.ops.packed import PANEL_ROWS
from anydnn.program import Kernel
from anydnn.tensor.dtype import float32

_LINE_BYTES, _AHEAD_LINES = 64, 32
# A thread's stack holds the rows, and some drivers' threads have small ones.
_ROWS_BYTES = 128 * 1024
_GROUPS_FOR_A_CORE, _MOST_GROUP_TERMS = 2, 1 << 21
_UNROLL_NOT, _IN_PAIRS = '_Pragma("unroll 1")', '_Pragma("unroll 2")'


def _add_prefetches(builder: KernelBuilder, stream: Stream) -> None:
    """Each load asks for as many lines as it moves on by, a fixed way ahead in its panel or the
    next. The processor's own prefetcher falls behind once there is arithmetic between loads."""
    calls: dict[Coordinate, list[str]] = {stream.run: [], stream.step: []}
    for number, load in enumerate(scalar.loads([*stream.factors, *stream.scales])):
        along = stream.run if stream.run in load.leaves else stream.step
        if along in load.leaves and isinstance(stride := stride_of(load, along), int):
            name, (first,) = f"address{number}", scalar.substitute([load], {stream.term: 0})
            builder.pointer(name, stream.walks(1)[:4], first)
            ahead = _AHEAD_LINES if along == stream.run else _AHEAD_LINES // 4
            calls[along] += [
                f"PREFETCH({name}(batch, n, step, run) + {(ahead + line) * _LINE_BYTES}, 3);"
                for line in range(max(stride // _LINE_BYTES, 1))
            ]
    for along, lines in calls.items():
        builder.macro(f"PREFETCH_{along.name.upper()}(batch, n, step, run)", " ".join(lines))


class CpuGemv(FewRows):
    name, tiled = "gemv_cpu", CpuGemm()

    def refusal_of_operands(self, problem: GemmProblem, site: Site) -> str | None:
        if not site.on_cpu:
            return "it is written for a CPU"
        return super().refusal_of_operands(problem, site)

    def candidates(self, problem: GemmProblem, site: Site) -> Iterator[Parameters]:
        _, m, _, _ = self.sizes(problem, site)
        return ({"rows": m, "shares": _GROUPS_FOR_A_CORE * n} for n in (1, 2, 4))

    def kernels(self, problem: GemmProblem, parameters: Parameters, site: Site) -> list[Kernel]:
        builder, sides = site.builder(), self.sides(problem, site)
        width = vector_width(problem, site)
        panel = shared_panel(problem, site) if problem.b.weights else PANEL_ROWS
        # A block of 16 has its own scale.
        streams = (Stream.of(sides, panel, step) for step in (32, 16))
        stream = max(streams, key=lambda x: x.is_scaled)
        step, across = RUN * site.present(stream.run.extent), panel // width * len(sides)
        longest_strip = self._registers(problem, site) // across
        strip = site.present(even_share(parameters["rows"], longest_strip, 1))
        rows = math.ceil(parameters["rows"] / strip) * strip
        builder.define(
            vector_t=c_type(float32, width),
            WIDTH=width,
            VECTORS=panel // width,
            STRIP=strip,
            STEP=step,
            CHAINS=max(4 // (strip * across), 1),
            UNROLL_RUNS="UNROLL" if strip * across <= 2 else _UNROLL_NOT,
            # Terms take long to build. Only codes, and a few sums, need them all written out.
            UNROLL_TERMS=_IN_PAIRS if problem.b.weights and strip * across >= 12 else "UNROLL",
        )
        self.define_sizes(builder, problem)
        self.add_stream(builder, stream, width)
        self.add_edges(builder, sides, width, panel)
        _add_prefetches(builder, stream)
        self.add_rows(builder, problem, width, rows)
        depth = site.present(even_share(problem.k.extent, _ROWS_BYTES // 4 // rows, 32))
        columns = self._columns(problem, parameters["shares"], panel, site)
        tile = Tile(rows, columns, depth, splits=1, threads=1, store_width=width)
        return self.finish(builder, ["cpu/prefetch.cl", "cpu/gemv.cl"], problem, tile, site)

    def _registers(self, problem: GemmProblem, site: Site) -> int:
        """For sums. Decoding takes up some."""
        if site.target.vector_width >= 16:
            return 24 if problem.b.weights else 16
        return 12 if problem.b.weights else 8

    def _columns(self, problem: GemmProblem, shares: int, panel: int, site: Site) -> int:
        """Each core gets a few groups, so that a late one costs little, and more of a long job."""
        n, k = site.present(problem.n.extent), site.present(problem.k.extent)
        batch = max(site.present(problem.batch.extent), 1)
        groups = math.ceil(shares * site.target.compute_units / batch)
        most = min(math.ceil(n / groups) + panel - 1, _MOST_GROUP_TERMS // k)
        return site.present(even_share(n, most, panel))
