"""Formats and layouts: where each element of a tensor lies in its buffer."""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import cached_property
from typing import TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from anydnn.errors import ShapeError
from anydnn.expr import index
from anydnn.expr.index import Index
from anydnn.expr.size import Shape, Size, ceil_divide, count, index_of, indices_of
from anydnn.records import record
from anydnn.tensor.dtype import Array, DType, as_dtype

Padding: TypeAlias = "tuple[tuple[Size, Size], ...]"
PaddingLike: TypeAlias = "int | Sequence[int | Sequence[int]] | None"

LINE_MULTIPLE = 16
"""Lines whose length may change are padded to this many elements, which keeps vectors aligned."""

_AXIS_LETTERS = {1: "b", 2: "bf", 3: "bfx", 4: "bfyx", 5: "bfzyx", 6: "bfwzyx"}
_BLOCK = re.compile(r"_([a-z])sv([1-9]\d*)")


@record
class Format:
    """Axes from slowest to fastest, then blocks: `(axis, n)` puts n neighbours on it innermost."""

    order: tuple[int, ...]
    blocks: tuple[tuple[int, int], ...] = ()

    @staticmethod
    def row_major(rank: int) -> Format:
        return Format(tuple(range(rank)))

    @staticmethod
    def channels_last(rank: int) -> Format:
        return Format((0, *range(2, rank), 1))

    @staticmethod
    def parse(spec: str | Format | None, rank: int) -> Format:
        """Reads a name such as `byxf`, or a blocked one such as `b_fs_yx_fsv16`."""
        if spec is None:
            return Format.row_major(rank)
        if isinstance(spec, str):
            letters = _AXIS_LETTERS.get(rank, "")
            axes = _BLOCK.sub("", spec).replace("s", "").replace("_", "")
            blocks = _BLOCK.findall(spec)
            if sorted(axes) != sorted(letters) or any(axis not in letters for axis, _ in blocks):
                raise ShapeError(
                    f"the format {spec!r} must name each axis of a rank-{rank} tensor once "
                    f"({letters!r} in any order, then blocks such as '_fsv16')"
                )
            spec = Format(
                tuple(map(letters.index, axes)),
                tuple((letters.index(axis), int(size)) for axis, size in blocks),
            )
        blocked = dict(spec.blocks)
        if (
            sorted(spec.order) != list(range(rank))
            or len(blocked) != len(spec.blocks)
            or any(axis not in spec.order or size < 1 for axis, size in spec.blocks)
        ):
            raise ShapeError(f"{spec!r} must order {rank} axes, and block each at most once")
        return spec

    def __str__(self) -> str:
        letters = _AXIS_LETTERS.get(len(self.order))
        if letters is None:
            return f"order {self.order}" + (f", blocks {self.blocks}" if self.blocks else "")
        blocked = dict(self.blocks)
        axes = "".join(f"_{letters[a]}s_" if a in blocked else letters[a] for a in self.order)
        blocks = "".join(f"_{letters[axis]}sv{size}" for axis, size in self.blocks)
        return (axes + blocks).replace("__", "_").strip("_")


def parse_padding(spec: PaddingLike, rank: int) -> Padding:
    """One number pads the spatial axes; otherwise each axis has a number or a (lower, upper)."""
    if spec is None:
        return ()
    if not isinstance(spec, Sequence):
        spec = [spec if axis >= 2 or rank <= 2 else 0 for axis in range(rank)]
    pairs = [tuple(item) if isinstance(item, Sequence) else (item, item) for item in spec]
    if len(pairs) != rank or any(len(pair) != 2 or min(pair) < 0 for pair in pairs):
        raise ShapeError(
            f"padding needs a size or a (lower, upper) pair, none negative, for each of {rank} "
            f"axes; got {spec}"
        )
    return tuple((int(a), int(b)) for a, b in pairs) if any(map(any, pairs)) else ()


@record
class Layout:
    """A tensor as it is stored. Padding is space around the data, which kernels never read."""

    dtype: DType
    shape: Shape
    format: Format
    padding: Padding = ()

    @cached_property
    def form(self) -> str:
        """All but the type. Text remembers its hash, and each call looks up its inputs' forms."""
        return repr((self.shape, self.format.order, self.format.blocks, self.padding))

    @staticmethod
    def plain(dtype: DType, shape: Shape) -> Layout:
        return Layout(dtype, shape, Format.row_major(len(shape)))

    @staticmethod
    def parse(
        dtype: DTypeLike,
        shape: Shape,
        format: str | Format | None = None,
        padding: PaddingLike = None,
    ) -> Layout:
        rank = len(shape)
        return Layout(
            as_dtype(dtype), shape, Format.parse(format, rank), parse_padding(padding, rank)
        )

    @property
    def is_plain(self) -> bool:
        return not self.padding and self.format == Format.row_major(len(self.shape))

    @property
    def margins(self) -> Padding:
        return self.padding or ((0, 0),) * len(self.shape)

    @cached_property
    def physical_shape(self) -> Shape:
        blocks = dict(self.format.blocks)
        padded = [size + a + b for size, (a, b) in zip(self.shape, self.margins, strict=True)]
        outer = (ceil_divide(padded[axis], blocks.get(axis, 1)) for axis in self.format.order)
        return (*outer, *blocks.values())

    @property
    def nbytes(self) -> Size:
        return count(self.physical_shape) * self.dtype.itemsize

    def offset(self, at: Sequence[Index]) -> Index:
        """The position, in elements, of a logical index."""
        blocks = dict(self.format.blocks)
        at = [i + index_of(lower) for i, (lower, _) in zip(at, self.margins, strict=True)]
        outer = (at[axis] // blocks.get(axis, 1) for axis in self.format.order)
        inner = (at[axis] % size for axis, size in blocks.items())
        return index.flatten((*outer, *inner), indices_of(self.physical_shape))

    def as_logical(self) -> tuple[list[int], list[int], tuple[slice, ...]]:
        """The order that puts each block after its axis, the merged shape, and the data's box."""
        rank, blocks = len(self.shape), dict(self.format.blocks)
        order, merged = [], []
        for axis in range(rank):
            order.append(self.format.order.index(axis))
            merged.append(int(self.physical_shape[order[-1]]) * blocks.get(axis, 1))
            if axis in blocks:
                order.append(rank + list(blocks).index(axis))
        box = (slice(a, a + size) for size, (a, _) in zip(self.shape, self.margins, strict=True))
        return order, merged, tuple(box)

    def pack(self, array: Array) -> Array:
        """The contiguous contents of a buffer that holds `array`."""
        if not self.is_plain:
            order, merged, box = self.as_logical()
            if list(array.shape) != merged:
                padded = np.zeros(merged, self.dtype)
                padded[box] = array
                array = padded
            split = [int(self.physical_shape[axis]) for axis in order]
            array = array.reshape(split).transpose(np.argsort(order))
        return np.asarray(array, self.dtype, order="C")

    def unpack(self, contents: Array) -> Array:
        """The inverse of `pack`."""
        physical = contents.reshape([int(size) for size in self.physical_shape])
        if self.is_plain:
            return physical
        order, merged, box = self.as_logical()
        return np.ascontiguousarray(physical.transpose(order).reshape(merged)[box])
