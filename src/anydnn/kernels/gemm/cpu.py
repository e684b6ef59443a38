"""Descriptor of cpu.cl."""

from __future__ import annotations

import math
from collections.abc import Iterator

from anydnn.expr import scalar
from anydnn.expr.index import Index, ceil_divide, maximum
from anydnn.expr.signature import c_type
from anydnn.kernels.accessors import Kernel
from anydnn.kernels.gemm.common import (
    GemmMember,
    Side,
    Which,
    computed_side,
    packed_side,
    split_counts,
)
from anydnn.kernels.problems import GemmProblem
from anydnn.kernels.template import Context, Parameters

# (rows, vectors) of totals that fit beside a row of B, in 32 registers and in 16.
_BLOCKS_32 = (
    (6, 4),
    (5, 4),
    (8, 3),
    (7, 3),
    (12, 2),
    (14, 2),
    (10, 2),
    (16, 1),
    (4, 4),
    (2, 4),
    (1, 4),
)
_BLOCKS_16 = ((6, 2), (5, 2), (4, 3), (8, 1), (2, 4), (1, 4))
_PANEL_BYTES = 24 * 1024
# A thread's stack holds the totals, and some drivers' threads have small ones.
_TOTALS_BYTES = 192 * 1024


def _width(problem: GemmProblem, context: Context) -> int:
    return max(context.vector_width(problem.total.dtype.itemsize), 2)


def _side(problem: GemmProblem, which: Which, context: Context) -> tuple[Side, int] | None:
    """A computed operand, and the width at which it is cheapest to copy."""
    best: tuple[float, Side, int] | None = None
    width = _width(problem, context)
    while width >= 2 and (best is None or best[0] > 1.2 / width):
        side = computed_side(problem, which, width, context)
        if side is None:
            return None
        if best is None or side.cost(width, context) < best[0]:
            best = side.cost(width, context), side, width
        width //= 2
    assert best is not None
    return best[1:]


def _even_share(extent: Index, most: int, multiple: int) -> Index:
    """The size of equal parts of at most `most`, which is a multiple of `multiple`."""
    units = ceil_divide(extent, multiple)
    return (
        maximum(ceil_divide(units, maximum(ceil_divide(units, most // multiple), 1)), 1) * multiple
    )


class CpuGemm(GemmMember):
    name = "gemm_cpu"

    def refusal(self, problem: GemmProblem, context: Context) -> str | None:
        return None if context.on_cpu else "it is written for a CPU"

    def candidates(self, problem: GemmProblem, context: Context) -> Iterator[Parameters]:
        batch, m, n, k = self.sizes(problem, context)
        width, itemsize = _width(problem, context), problem.total.dtype.itemsize
        for strip, vectors in _BLOCKS_32 if context.target.vector_width >= 16 else _BLOCKS_16:
            panel = vectors * width
            if strip < 5 and (m > strip or not isinstance(problem.m.extent, int)):
                continue
            depth = int(
                _even_share(k, max(min(_PANEL_BYTES // (panel * itemsize), 256) // 16 * 16, 16), 16)
            )  # type: ignore[arg-type]
            for most_rows in (56, 112, 224):
                rows = (
                    _even_share(m, most_rows, strip)
                    if isinstance(problem.m.extent, int)
                    else most_rows // strip * strip
                )
                assert isinstance(rows, int)
                for most_columns in (64, 128, 256, 512):
                    columns = _even_share(n, max(most_columns, panel), panel)
                    assert isinstance(columns, int)
                    if rows * columns * itemsize <= _TOTALS_BYTES:
                        tiles = batch * math.ceil(m / rows) * math.ceil(n / columns)
                        p = {
                            "strip": strip,
                            "vectors": vectors,
                            "rows": rows,
                            "columns": columns,
                            "depth": depth,
                        }
                        for splits in split_counts(
                            tiles, k // 4096, context.target.compute_units, 1
                        ):
                            yield {**p, "splits": splits}

    def estimate(self, problem: GemmProblem, parameters: Parameters, context: Context) -> float:
        batch, m, n, k = self.sizes(problem, context)
        strip, vectors, rows, columns, depth, splits = (
            parameters[key] for key in ("strip", "vectors", "rows", "columns", "depth", "splits")
        )
        width, cores = _width(problem, context), context.target.compute_units
        row_tiles, column_tiles = math.ceil(m / rows), math.ceil(n / columns)
        # Two multiply-adds or two loads in a cycle, and four cycles before a total can be used again.
        step = max(strip * vectors / 2, 4) + (strip + vectors) / 8
        blocks = math.ceil(m / strip) * math.ceil(n / (vectors * width))
        arithmetic = blocks * (k * step + math.ceil(k / depth) * (strip * vectors * 1.5 + 30))
        copying_b = 0.25 if problem.b.weights else 0.5
        traffic = k * (m * column_tiles * 0.3 + n * row_tiles * copying_b) + (splits - 1) * m * n
        tiles = batch * row_tiles * column_tiles * splits
        # Cores finish unevenly, by about half a tile.
        return (
            batch * (arithmetic + traffic) / tiles * (math.ceil(tiles / cores) + 0.5 * (cores > 1))
        )

    def kernels(
        self, problem: GemmProblem, parameters: Parameters, context: Context
    ) -> list[Kernel]:
        strip, vectors, columns, depth = (
            parameters[key] for key in ("strip", "vectors", "columns", "depth")
        )
        dtype, width, builder = problem.total.dtype, _width(problem, context), context.builder()
        rows = _even_share(problem.m.extent, parameters["rows"], strip)
        a, a_width = _side(problem, "a", context) or (
            packed_side(problem, "a", context, k_major=True, k_multiple=width),
            width,
        )
        b, b_width = _side(problem, "b", context) or (
            packed_side(
                problem, "b", context, k_major=False, outer_multiple=vectors * width, panels=True
            ),
            width,
        )
        if not a.k_major:  # its vectors run along m, so tiles must start on whole ones
            rows = ceil_divide(rows, a_width) * a_width
        most_rows = -(-(-(-parameters["rows"] // 16) * 16) // strip) * strip
        builder.define(
            number_t=c_type(dtype),
            vector_t=c_type(dtype, width),
            a_vector_t=c_type(dtype, a_width),
            b_vector_t=c_type(dtype, b_width),
            M=problem.m.extent,
            N=problem.n.extent,
            K=problem.k.extent,
            MOST_ROWS=-(-most_rows // 16) * 16,
            STRIP=strip,
            VECTORS=vectors,
            WIDTH=width,
            A_WIDTH=a_width,
            B_WIDTH=b_width,
            A_K_MAJOR=a.k_major,
            B_K_MAJOR=b.k_major,
        )
        overrun = ceil_divide(problem.m.extent + strip, 16) * 16
        builder.read("load_a", a.walks(a_width, outer_tile=overrun), a.value)
        is_packed = (
            problem.b.weights is not None and scalar.loads([b.value])[0].detail.dtype == dtype
        )
        builder.define(B_PACKED=is_packed)
        if is_packed:
            builder.address("address_b", b.walks(width), b.value)
        else:
            builder.read("load_b", b.walks(b_width, outer_tile=vectors * width), b.value)
        return self.finish(
            builder,
            ["gemm/cpu.cl"],
            problem,
            context,
            tile=(rows, columns, depth),
            threads=1,
            store_width=width,
            splits=parameters["splits"],
        )
