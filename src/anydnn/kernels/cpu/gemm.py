"""Descriptor of gemm.cl."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import product

from anydnn.expr import scalar
from anydnn.expr.index import Index, ceil_divide, maximum
from anydnn.expr.signature import c_type
from anydnn.kernels.cpu import epilogue, in_place
from anydnn.kernels.few_rows import FEWEST_WEIGHT_BYTES
from anydnn.kernels.gemm import (
    GemmMember,
    Needs,
    Side,
    Tile,
    Which,
    computed_side,
    packed_side,
    split_counts,
)
from anydnn.kernels.problems import GemmProblem
from anydnn.kernels.template import Parameters, Site
from anydnn.program import Kernel
from anydnn.target import Target
from anydnn.tensor.dtype import BYTES, DType, float32, int32

PARAMETERS = ("strip", "vectors", "rows", "columns", "depth", "splits")

# (strip, vectors): blocks of totals that fit beside a row of B, in 32 registers and in 16.
# (14, 2) would just fit too, but runs a quarter slower on Intel's runtime.
_BLOCKS_32 = ((6, 4), (5, 4), (8, 3), (7, 3), (12, 2), (10, 2), (16, 1))
_BLOCKS_16 = ((6, 2), (5, 2), (4, 3), (8, 1))
# For narrow products whose left operand is not copied.
_NARROW_BLOCKS_32 = ((5, 5), (8, 2), (8, 1))
_FOR_FEW_ROWS = ((1, 4), (2, 4))
_SHARED_WEIGHT_BYTES = 1 << 20
_MOST_ROWS, _MOST_COLUMNS, _MOST_DEPTH = (56, 112, 224), (64, 128, 256, 512), 256
_PANEL_BYTES = 24 * 1024
# A thread's stack holds the totals, and some drivers' threads have small ones.
_TOTALS_BYTES = 192 * 1024
_WIDEST_VECTOR = 16
_WORD = 4


def _round_up(n: int, multiple: int) -> int:
    return math.ceil(n / multiple) * multiple


def even_share(extent: Index, most: int, multiple: int) -> Index:
    """The size of equal parts of at most `most`, which is a multiple of `multiple`."""
    units = ceil_divide(extent, multiple)
    parts = maximum(ceil_divide(units, max(most // multiple, 1)), 1)
    return maximum(ceil_divide(units, parts), 1) * multiple


def vector_width(problem: GemmProblem, site: Site) -> int:
    return max(site.vector_width(problem.total.dtype.itemsize), 2)


def _dots(problem: GemmProblem, site: Site) -> str | None:
    """The file of an instruction that multiplies bytes, if this product can use one."""
    found = site.target.instruction_for(problem.a.dtype.name, problem.b.dtype.name)
    fits = problem.total.dtype == int32 and problem.a.value and problem.b.weights
    return found.file if found and fits else None


def _word(problem: GemmProblem, site: Site) -> int:
    """The terms that one multiplication takes."""
    return _WORD if _dots(problem, site) else 1


def _side(problem: GemmProblem, which: Which, panel: int, site: Site) -> tuple[Side, int]:
    """An operand, and the width at which it is cheapest to copy."""
    options: list[tuple[float, Side, int]] = []
    width = vector_width(problem, site)
    if _dots(problem, site) and problem.a.value:
        if which == "a":
            return Side(which, problem.a.value, problem.batch, problem.m, problem.k, True), width
        b = packed_side(problem, which, site, outer_multiple=panel, k_multiple=_WORD, panels=True)
        return b, 1
    while width >= 2 and not any(cost <= 1.2 / width for cost, _, _ in options):
        side = computed_side(problem, which, width, site)
        if side is None and which == "a":
            return packed_side(problem, which, site, k_major=True, k_multiple=width), width
        if side is None:
            return packed_side(problem, which, site, outer_multiple=panel, panels=True), width
        options.append((side.cost(width, site), side, width))
        width //= 2
    return min(options, key=lambda option: option[0])[1:]


def _usual_blocks(site: Site) -> tuple[tuple[int, int], ...]:
    return _BLOCKS_32 if site.target.vector_width >= 16 else _BLOCKS_16


def _shared_block(problem: GemmProblem, site: Site) -> tuple[int, int]:
    vectors = GemmMember.sizes(problem, site)[2] / vector_width(problem, site)
    return min(_usual_blocks(site), key=lambda x: _step(*x) / x[0] * math.ceil(vectors / x[1]))


def shared_panel(problem: GemmProblem, site: Site) -> int:
    """The columns in a panel of large weights."""
    return _shared_block(problem, site)[1] * vector_width(problem, site)


def _blocks(problem: GemmProblem, m: int, n: int, k: int, site: Site) -> list[tuple[int, int]]:
    """Large weights are packed in panels that no count of rows decides, so one copy serves all."""
    # Where the rows may change, another program is likely to serve a few.
    fewest = _SHARED_WEIGHT_BYTES if isinstance(problem.m.extent, int) else FEWEST_WEIGHT_BYTES
    runs = in_place.runs_of(problem, _word(problem, site))
    if problem.b.weights is None or n * k * problem.b.dtype.itemsize < fewest:
        narrow = _NARROW_BLOCKS_32 if site.target.vector_width >= 16 and runs else ()
        return [*_usual_blocks(site), *narrow, *(block for block in _FOR_FEW_ROWS if m <= block[0])]
    longest, vectors = _shared_block(problem, site)
    strips = [strip for strip in range(longest, 0, -1) if strip >= min(m, longest - 2)]
    if strips[-1] > in_place.MOST_RUNS and runs:
        strips.append(in_place.MOST_RUNS)
    return [(strip, vectors) for strip in strips]


def _step(strip: int, vectors: int) -> float:
    """Two multiply-adds in a cycle, and four cycles before a total can be used again."""
    return max(strip * vectors / 2, 4) + (strip + vectors) / 8


class CpuGemm(GemmMember):
    name = "gemm_cpu"

    def refusal(self, problem: GemmProblem, site: Site) -> str | None:
        return super().refusal(problem, site) if site.on_cpu else "it is written for a CPU"

    def needs(self, target: Target, dtype: DType) -> Needs | None:
        width = _WIDEST_VECTOR if target.instruction_for(dtype.name) else 8
        shortest_run = in_place.SHORTEST_RUN if dtype == float32 else None
        needs = Needs(
            load_width=width,
            aligned_loads=False,
            shortest_run=shortest_run,
            fewest_columns=target.vector_width if dtype == float32 else 1,
        )
        return needs if target.kind == "cpu" else None

    def packed(self, problem: GemmProblem, which: Which, site: Site) -> Side:
        return _side(problem, which, shared_panel(problem, site), site)[0]

    def candidates(self, problem: GemmProblem, site: Site) -> Iterator[Parameters]:
        batch, m, n, k = self.sizes(problem, site)
        itemsize, cores = problem.total.dtype.itemsize, site.target.compute_units
        width, word = vector_width(problem, site), _word(problem, site)
        for strip, vectors in _blocks(problem, m, n, k, site):
            panel = vectors * width
            most_depth = min(_PANEL_BYTES // (panel * itemsize), _MOST_DEPTH) * word
            depth = site.present(even_share(k, most_depth, _WIDEST_VECTOR))
            # Rows are shared out evenly at run time, so a size that may change keeps the limit.
            is_fixed = isinstance(problem.m.extent, int)
            all_rows = {
                site.present(even_share(m if is_fixed else most // strip * strip, most, strip))
                for most in _MOST_ROWS
            }
            all_columns = {site.present(even_share(n, most, panel)) for most in _MOST_COLUMNS}
            for rows, columns in product(sorted(all_rows), sorted(all_columns)):
                if rows * columns * itemsize <= _TOTALS_BYTES:
                    tiles = batch * math.ceil(m / rows) * math.ceil(n / columns)
                    for splits in split_counts(tiles, k // 4096, 2 * cores, 1):
                        values = strip, vectors, rows, columns, depth, splits
                        yield dict(zip(PARAMETERS, values, strict=True))

    def estimate(self, problem: GemmProblem, parameters: Parameters, site: Site) -> float:
        batch, m, n, k = self.sizes(problem, site)
        strip, vectors, rows, columns, depth, splits = (parameters[key] for key in PARAMETERS)
        width, cores = vector_width(problem, site), site.target.compute_units
        row_tiles, column_tiles = math.ceil(m / rows), math.ceil(n / columns)
        step, word = _step(strip, vectors), _word(problem, site)
        k, depth = math.ceil(k / word), depth // word
        blocks = math.ceil(m / strip) * math.ceil(n / (vectors * width))
        arithmetic = blocks * (k * step + math.ceil(k / depth) * (strip * vectors * 1.5 + 30))
        of_a = 0.5 if strip > in_place.MOST_RUNS and in_place.runs_of(problem, word) else 0.3
        fetching = m * column_tiles * of_a + n * row_tiles * (0.25 if problem.b.weights else 0.5)
        cycles = batch * (arithmetic + k * fetching + (splits - 1) * m * n)
        tiles = batch * row_tiles * column_tiles * splits
        # Cores finish unevenly, by about half a tile.
        return float(cycles / tiles * (math.ceil(tiles / cores) + 0.5 * (cores > 1)))

    def kernels(self, problem: GemmProblem, parameters: Parameters, site: Site) -> list[Kernel]:
        strip, vectors, most_rows, columns, depth, splits = (parameters[key] for key in PARAMETERS)
        dtype, width, builder = problem.total.dtype, vector_width(problem, site), site.builder()
        a, a_width = _side(problem, "a", strip, site)
        dots, word = _dots(problem, site), _word(problem, site)
        runs = in_place.runs_of(problem, word) if strip <= in_place.MOST_RUNS else None
        a = replace(a, k_major=True) if runs else a
        b, b_width = _side(problem, "b", vectors * width, site)
        total_type = c_type(dtype, width)
        # A slice's sum of 8-bit products stays below 2^24, so floats, which are faster, are exact.
        if problem.a.dtype in BYTES and problem.b.dtype in BYTES and dtype == int32 and not dots:
            dtype = float32
            a, b = (replace(side, value=scalar.convert(side.value, dtype)) for side in (a, b))
        rows = even_share(problem.m.extent, most_rows, strip)
        stores_columns = splits == 1 and epilogue.lies_by_columns(problem, width, site)
        store_width = width if stores_columns else epilogue.width_along_rows(problem, width)
        if stores_columns or not a.k_major:  # Vectors run along m, so tiles start on whole ones.
            whole = width if stores_columns else a_width
            rows = ceil_divide(rows, whole) * whole
            most_rows = _round_up(_round_up(most_rows, whole), strip)
        is_packed = problem.b.weights is not None and problem.b.weights.dtype == dtype
        held_rows = _round_up(most_rows, _WIDEST_VECTOR)
        is_signed = [x.dtype.kind == "i" for x in (problem.a, problem.b)]
        stride = None if dots else in_place.plain_stride(a, a_width, dtype)
        is_in_place = stride is not None and strip <= in_place.MOST_ROWS
        if is_in_place or (stride and in_place.share_a_set(stride * a_width * dtype.itemsize)):
            runs = None
        # The spare line keeps a strip's rows out of each other's cache sets.
        pitch = (depth // word if a.k_major else held_rows) + _WIDEST_VECTOR
        builder.shared(
            "multiply_strip",
            number_t=c_type(dtype),
            total_t=total_type,
            AS_TOTAL="" if dtype == problem.total.dtype else f"convert_{total_type}",
            vector_t=c_type(dtype, width),
            STRIP=strip,
            VECTORS=vectors,
            WORD=word,
            A_K_MAJOR=a.k_major,
            A_IN_PLACE=is_in_place,
            A_IN_RUNS=bool(runs),
            A_PITCH=0 if is_in_place or runs else pitch,
            B_PACKED=is_packed or bool(dots),
            B_IS_SIGNED=bool(dots) and is_signed[1],
        )
        # Unrolling costs build time, and pays only where a window's addresses have much in common.
        has_edges = any(len(load.indices) > 1 for load in scalar.loads([a.value]))
        builder.define(
            a_vector_t=c_type(dtype, a_width),
            b_vector_t=c_type(dtype, b_width),
            M=problem.m.extent,
            N=problem.n.extent,
            K=problem.k.extent,
            MOST_ROWS=held_rows,
            STORES_COLUMNS=stores_columns,
            STORE_WIDTH=store_width,
            stored_t=c_type(problem.total.dtype, store_width),
            total_number_t=c_type(problem.total.dtype),
            WIDTH=width,
            A_WIDTH=a_width,
            B_WIDTH=b_width,
            B_K_MAJOR=b.k_major,
            FLIPS_A=bool(dots) and is_signed[0] == is_signed[1],
            UNROLL_COPY="" if has_edges else "NO_UNROLL",
        )
        if runs:
            runs.add_places(builder, a, site)
        elif stride is None:
            last_strip_end = ceil_divide(problem.m.extent + strip, _WIDEST_VECTOR) * _WIDEST_VECTOR
            builder.read("load_a", a.walks(a_width, outer_tile=last_strip_end), a.value)
        else:
            if not is_in_place:
                builder.shared("copy_rows", a_vector_t=c_type(dtype, a_width))
            builder.define(A_STRIDE=stride)
            builder.pointer("address_a", a.walks(1), a.value)
        if dots:
            (weights,) = scalar.loads([b.value])
            builder.pointer("address_b", b.walks(1), weights)
        elif is_packed:
            builder.address("address_b", b.walks(width), b.value)
        else:
            builder.read("load_b", b.walks(b_width, outer_tile=vectors * width), b.value)
        epilogue.add_fetches(builder, problem)
        builder.shared("list_lines", STRIP=strip, VECTORS=vectors)
        builder.shared("clear_lines")
        tile = Tile(rows, columns, depth, splits, 1, store_width, stores_columns=stores_columns)
        files = ["cpu/prefetch.cl", *filter(None, [dots]), "cpu/strip.cl"]
        files += ["cpu/chores.cl", "cpu/gemm.cl"]
        return self.finish(builder, files, problem, tile, site)
