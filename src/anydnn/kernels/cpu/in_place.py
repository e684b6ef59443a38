"""How gemm.cl reads a left operand where it lies: as evenly spaced rows, or as runs along k.

A convolution's windows are runs. They are read through a list of their addresses, and a run of
padding from a buffer of zeros.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from anydnn.expr import index, scalar
from anydnn.expr.index import Atom, Binary, Coordinate, Index, Quotient, Remainder, divide_exactly
from anydnn.expr.scalar import Scalar
from anydnn.kernels.accessors import KernelBuilder
from anydnn.kernels.gemm import Side
from anydnn.kernels.problems import GemmProblem
from anydnn.kernels.template import Site
from anydnn.kernels.walk import Walk
from anydnn.tensor.dtype import BYTES, DType, int64

# Each row of a strip takes a register. Evenly spaced ones may all fall into one set of the cache.
MOST_RUNS, MOST_ROWS, _WAY_BYTES = 8, 6, 4096
SHORTEST_RUN = 4


def plain_stride(a: Side, width: int, dtype: DType) -> Index | None:
    """The vectors from row to row, if it lies in memory as evenly spaced rows of whole ones."""
    if not a.k_major or a.value.kind != "load" or a.value.detail.dtype != dtype:
        return None
    offset, *conditions = a.value.indices
    stride = index.by_coordinate(offset).get((a.outer,), 0)
    start = offset - a.outer.index * stride - a.k.index
    is_even = index.leaves(start).isdisjoint((a.outer, a.k)) and len(scalar.loads([a.value])) == 1
    is_whole = None not in (divide_exactly(x, width) for x in (start, a.k.extent))
    return divide_exactly(stride, width) if is_even and is_whole and not conditions else None


def share_a_set(stride_bytes: Index) -> bool:
    return divide_exactly(stride_bytes, _WAY_BYTES) is not None


class Runs(NamedTuple):
    load: Scalar
    length: int
    """In words."""

    def add_places(self, builder: KernelBuilder, a: Side, site: Site) -> None:
        """`place_a` gives the offsets of eight rows at one k, or -1 for padding. Rows beyond the
        last repeat it."""
        strip = Coordinate("strip", MOST_RUNS)
        row = index.minimum(a.outer.index + strip.index, a.outer.extent - 1)
        offset, *conditions = (index.substitute(x, {a.outer: row}) for x in self.load.indices)
        nowhere = scalar.literal(-1, int64)
        place = scalar.select(scalar.holds(conditions), scalar.from_index(offset, int64), nowhere)
        builder.read("place_a", [*a.walks(1), Walk("strip", (strip,), MOST_RUNS)], place)
        pointer = builder.signature.pointer
        builder.define(A_RUN=self.length, A_START=pointer(self.load.detail))
        builder.define(ZEROS=pointer(site.workspace.counters()) if conditions else 0)


def _divisors(x: Index, k: Atom) -> Iterator[int]:
    """The numbers that k is first divided by."""
    for atom in () if isinstance(x, int) else x.atoms:
        if isinstance(atom, Binary) and k in atom.leaves:
            yield from (inner := list(_divisors(atom.left, k)))
            if isinstance(atom, Quotient | Remainder) and isinstance(atom.right, int) and not inner:
                yield atom.right


@lru_cache(maxsize=1 << 8)
def _runs(load: Scalar, k: Coordinate, word: int) -> Runs | None:
    if not isinstance(k.extent, int) or not k.extent or len(scalar.loads([load])) > 1:
        return None
    length = math.gcd(k.extent, *(n for x in load.indices for n in _divisors(x, k)))
    if length % word or length < SHORTEST_RUN * word:
        return None
    within = Coordinate("within", length)
    at = index.coordinate("run", k.extent // length) * length + within.index
    offset, *conditions = (index.substitute(x, {k: at}) for x in load.indices)
    start = offset - within.index
    is_whole = all(within not in index.leaves(x) for x in (start, *conditions))
    is_aligned = divide_exactly(start, word) is not None
    return Runs(load, length // word) if is_whole and is_aligned else None


def runs_of(problem: GemmProblem, word: int) -> Runs | None:
    """If the left operand lies in runs of the very words that are multiplied."""
    value, dtype = problem.a.value, problem.a.dtype if word > 1 else problem.total.dtype
    if value and word > 1 and value.kind == "convert":
        (value,) = value.operands
    # As bytes are copied, they are flipped to suit the instruction, or widened if there is none.
    is_changed = dtype.kind == problem.b.dtype.kind if word > 1 else problem.a.dtype in BYTES
    if is_changed or not value or value.kind != "load" or value.detail.dtype != dtype:
        return None
    return _runs(value, problem.k, word)
