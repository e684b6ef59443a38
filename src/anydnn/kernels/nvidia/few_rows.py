"""Descriptor of few_rows.cl."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import ClassVar

from anydnn.expr import scalar
from anydnn.kernels.accessors import KernelBuilder
from anydnn.kernels.chain import WIDE_THREADS
from anydnn.kernels.chunks import define_chunk
from anydnn.kernels.examples import SelfCheck, few_rows
from anydnn.kernels.few_rows import FewRows, Stream
from anydnn.kernels.gemm import Side, Tile
from anydnn.kernels.nvidia.chunks import CHUNK, define_loading_early, define_narrowing
from anydnn.kernels.nvidia.tensor_cores import MmaGemm
from anydnn.kernels.problems import GemmProblem
from anydnn.kernels.template import Parameters, Site, power_of_two_below
from anydnn.program import Kernel
from anydnn.tensor.dtype import HALVES, DType, float16

_ROWS, _PANEL, _STEP, _THREADS = 8, 16, 32, 256
_WORDS_AHEAD = 48
"""The registers that a thread spends on loads that are on their way."""
_MOST_NORMALISED_BYTES, _MOST_COLUMNS_AFTER_A_NORM = 64 * 1024, 16384


class MmaGemv(FewRows):
    name, tiled = "gemv_mma", MmaGemm()
    self_checks: ClassVar = {"": SelfCheck(few_rows, {})}
    joins_chains = True

    def refusal_of_operands(self, problem: GemmProblem, site: Site) -> str | None:
        dtype, operands = problem.a.dtype, problem.right_operands
        if not site.target.matrix_instruction("mma") or site.target.max_group_size < _THREADS:
            return "it needs an NVIDIA GPU from sm_80, and `portable` off"
        if dtype not in HALVES or any(b.dtype != dtype for b in operands):
            return "it multiplies float16 or bfloat16"
        if len({b.is_decoded for b in operands}) > 1:
            return "its right operands must all be packed, or none"
        if refusal := super().refusal_of_operands(problem, site):
            return refusal
        m, n, k = (site.present(axis.extent) for axis in (problem.m, problem.n, problem.k))
        if k % _STEP or (problem.b.is_decoded and n % 2):
            return "it takes whole steps of 32 terms, and packed columns in pairs"
        room = min(_MOST_NORMALISED_BYTES, site.target.local_bytes // 2)
        is_much = min(m, _ROWS) * k * dtype.itemsize > room or n > _MOST_COLUMNS_AFTER_A_NORM
        if problem.row_sums and is_much:
            return "each group would work the rows out again, which costs more than a launch"
        return None

    def refusal_of_layout(self, problem: GemmProblem, sides: Sequence[Side]) -> str | None:
        return super().refusal_of_layout(problem, sides) if problem.b.is_decoded else None

    def estimate(self, problem: GemmProblem, parameters: Parameters, site: Site) -> float:
        return super().estimate(problem, parameters, site) / 2

    def candidates(self, problem: GemmProblem, site: Site) -> Iterator[Parameters]:
        """A wide group on each unit can be a chain's link. Beyond that, small ones overlap."""
        batch, m, n, _ = self.sizes(problem, site)
        rows = math.ceil(m / (row_tiles := math.ceil(m / _ROWS)))
        widths = (_PANEL << n for n in range((WIDE_THREADS // 32).bit_length()))
        for columns in widths if site.target.max_group_size >= WIDE_THREADS else ():
            if batch * row_tiles * math.ceil(n / columns) <= site.target.compute_units:
                yield {"rows": rows, "columns": columns, "threads": WIDE_THREADS}
                break
        yield {"rows": rows, "columns": 2 * _PANEL, "threads": _THREADS}

    def kernels(self, problem: GemmProblem, parameters: Parameters, site: Site) -> list[Kernel]:
        builder, sides = site.builder(), self.sides(problem, site)
        rows, columns, threads = (parameters[key] for key in ("rows", "columns", "threads"))
        dtype = problem.a.dtype
        define_narrowing(builder, dtype)
        has_nibbles = False
        if problem.b.is_decoded:
            stream = Stream.of(sides, 2, _STEP)
            self.add_stream(builder, stream, 2)
            has_nibbles = _define_nibbles(builder, stream)
        else:
            _define_plain_weights(builder, sides, dtype)
        if problem.row_sums:
            self.add_rows(builder, problem, CHUNK, rows)
        else:
            a = self.left(problem)
            define_chunk(builder, "a", a.walks(CHUNK), a.value, dtype)
        turns = math.ceil(site.present(problem.k.extent) * columns / _PANEL / threads)
        words = len(sides) * (4 if has_nibbles else 8) + (0 if problem.row_sums else 4)
        define_loading_early(builder, WIDE_THREADS // threads)
        self.define_sizes(builder, problem)
        builder.define(
            DECODES=problem.b.is_decoded,
            NIBBLES=has_nibbles,
            IS_BFLOAT=dtype != float16,
            AHEAD=min(power_of_two_below(_WORDS_AHEAD / words), turns),
        )
        tile = Tile(rows, columns, _STEP, splits=1, threads=threads, store_width=2)
        return self.finish(builder, ["nvidia/chunks.cl", "nvidia/few_rows.cl"], problem, tile, site)


def _define_plain_weights(builder: KernelBuilder, sides: Sequence[Side], dtype: DType) -> None:
    choices = ""
    for p, side in enumerate(sides):
        define_chunk(builder, f"weights{p}", side.walks(CHUNK), side.value, dtype)
        choices += f"(p) == {p} ? chunk_weights{p}(batch, n, k) : "
    builder.macro("chunk_weights(p, batch, n, k)", f"({choices}(uint4)0)")


def _define_nibbles(builder: KernelBuilder, stream: Stream) -> bool:
    """Says whether each run is the 4-bit fields of one word, less one zero point."""
    fields = [x.operands[0] for x in stream.factors if x.kind == "bitcast"]
    if len(fields) < len(stream.factors) or any(x.detail != "field4" for x in fields):
        return False
    words, places, zeros = zip(*(x.operands for x in fields), strict=True)
    in_turn = scalar.from_index(stream.term.index, words[0].dtype)
    if set(places) != {in_turn} or any(stream.term in x.leaves for x in (*words, *zeros)):
        return False
    builder.read_many("load_words", stream.walks(2)[:4], words)
    builder.read_many("load_zeros", stream.walks(2)[:4], zeros)
    return True
