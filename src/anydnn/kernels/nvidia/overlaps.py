"""Finds that neighbouring rows of a left operand overlap, as a convolution's windows do at a stride
of 1. One line of local memory then serves every tap along the image's width.

The image's rows are laid end to end with their padding, and each tap is that run of lines, shifted.
The product gains a few idle rows for each row of the image, which are not stored.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from itertools import product
from typing import NamedTuple

from anydnn.expr import index, scalar
from anydnn.expr.index import Atom, Binary, Coordinate, Index
from anydnn.kernels.accessors import KernelBuilder
from anydnn.kernels.chunks import CHUNK_BYTES
from anydnn.kernels.gemm import Side, computed_side
from anydnn.kernels.nvidia.tensor_cores import slice_depth
from anydnn.kernels.problems import GemmProblem
from anydnn.kernels.template import Site
from anydnn.tensor.dtype import HALVES

TAPS = 3


class Overlap(NamedTuple):
    lines: Side
    """Over the padded pixels, and over k without its axis of taps."""
    width: int
    """Of a row of results."""
    features: int

    @property
    def padded_width(self) -> int:
        return self.width + TAPS - 1


def _divisors(x: Index, axis: Coordinate) -> Iterator[int]:
    for atom in (atom for atoms, _ in index.terms_of(x) for atom in atoms):
        if isinstance(atom, Binary) and axis in atom.leaves:
            yield from [atom.right] if isinstance(atom.right, int) and atom.right > 1 else []
            yield from _divisors(atom.left, axis)


def _tried(side: Side, width: int, features: int) -> Overlap | None:
    image_rows = index.divide_exactly(side.outer.extent, width)
    outer_taps = index.divide_exactly(side.k.extent, TAPS * features)
    if image_rows is None or outer_taps is None:
        return None
    padded = width + TAPS - 1
    names = "y", "x", "padded_x", "outer_tap", "tap", "feature"
    extents = image_rows, width, padded, outer_taps, TAPS, features
    y, x, padded_x, outer_tap, tap, feature = map(Coordinate, names, extents)
    k = (outer_tap.index * TAPS + tap.index) * features + feature.index
    (apart,) = scalar.substitute([side.value], {side.outer: y.index * width + x.index, side.k: k})
    (joined,) = scalar.substitute([apart], {x: padded_x.index, tap: 0})
    if scalar.substitute([joined], {padded_x: x.index + tap.index}) != [apart]:
        return None
    line, depth = Coordinate("line", image_rows * padded), Coordinate("k", outer_taps * features)
    places: dict[Atom, Index] = {
        y: line.index // padded,
        padded_x: line.index % padded,
        outer_tap: depth.index // features,
        feature: depth.index % features,
    }
    (value,) = scalar.substitute([joined], places)
    return Overlap(replace(side, value=value, outer=line, k=depth), width, features)


@lru_cache(maxsize=4)
def _found(side: Side, depth: int) -> Overlap | None:
    """The sizes are guessed from what its positions are divided by, and then proved."""
    positions = [x for load in scalar.loads([side.value]) for x in load.indices]
    widths, lengths = (
        {divisor for x in positions for divisor in _divisors(x, axis)}
        for axis in (side.outer, side.k)
    )
    widths |= {side.outer.extent} if isinstance(side.outer.extent, int) else set()
    features = {n // parts for n in lengths for parts in (1, TAPS) if n % (parts * depth) == 0}
    found = (_tried(side, *sizes) for sizes in product(sorted(widths), sorted(features)))
    return next(filter(None, found), None)


def overlap_in(problem: GemmProblem, site: Site) -> Overlap | None:
    if problem.a.dtype not in HALVES or problem.block_sums:
        return None
    a = computed_side(problem, "a", CHUNK_BYTES // problem.a.dtype.itemsize, site)
    return _found(a, slice_depth(problem)) if a else None


def define_overlap(builder: KernelBuilder, problem: GemmProblem, overlap: Overlap) -> None:
    width, padded = overlap.width, overlap.padded_width
    builder.define(TAPS=TAPS, FEATURES=overlap.features)
    row = f"(index_t)((line) - (uint)(line) / {padded} * {TAPS - 1})"
    beyond = f"(index_t){builder.signature.size(problem.m.extent)}"
    builder.macro("ROW_OF(line)", f"((uint)(line) % {padded} < {width} ? {row} : {beyond})")
