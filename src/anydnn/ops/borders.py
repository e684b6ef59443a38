"""Adding a border around a tensor, and cutting one away."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, get_args

from anydnn.errors import ShapeError
from anydnn.expr.size import Shape, Size, same
from anydnn.graph import compute, movement
from anydnn.graph.leaves import Iota, as_value, single_number
from anydnn.graph.node import Value
from anydnn.graph.primitive import primitive
from anydnn.ops.choices import check_choice, is_size
from anydnn.ops.elementwise import clip, minimum, where
from anydnn.ops.shapes import full
from anydnn.ops.spatial import PerAxis, SpatialPadding, padding_per_axis

PadMode = Literal["constant", "edge", "reflect", "symmetric", "wrap"]
BORDER_MODES: dict[str, PadMode] = {
    "constant": "constant",
    "zero": "constant",
    "mirror": "symmetric",
    "mirror_101": "reflect",
    "edge": "edge",
}


def _fold_back(places: Value, size: Size, mode: PadMode) -> Value:
    """The element that each place, inside the axis or beyond it, copies."""
    if mode == "edge":
        return clip(places, 0, size - 1)
    if mode == "wrap":
        return places % size
    if mode == "symmetric":
        phase = places % (2 * size)
        return minimum(phase, 2 * size - 1 - phase)
    period = 2 * size - 2
    phase = compute.elementwise("fmod", abs(places), as_value(period))
    return minimum(phase, period - phase)


@primitive
def pad(
    x: Value, padding: SpatialPadding, mode: PadMode = "constant", value: Value | float = 0
) -> Value:
    """Extends each axis by a size or a (lower, upper) pair, as NumPy's mode of that name does."""
    check_choice("mode", mode, get_args(PadMode))
    margins = padding_per_axis(padding, x.ndim)
    if mode == "constant":
        fill = value if isinstance(value, int | float) else single_number(as_value(value))
        if fill is not None:
            return movement.pad(x, margins, fill)
        is_data = movement.pad(full(x.shape, True), margins)
        return where(is_data, movement.pad(x, margins), as_value(value).astype(x.dtype))
    for axis, (lower, upper) in enumerate(margins):
        if not (same(lower, 0) and same(upper, 0)):
            places = Iota(x.shape[axis] + lower + upper)() - lower
            x = compute.Gather(axis)(x, _fold_back(places, x.shape[axis], mode))
    return x


def on_last_axes(name: str, given: PerAxis, x: Value, others: Shape | None = None) -> Shape:
    """A size for each axis of x, from one for its spatial axes or a list for its last axes."""
    sizes = tuple(given) if isinstance(given, Sequence) else (given,) * max(x.ndim - 2, 1)
    if len(sizes) > x.ndim or not all(map(is_size, sizes)):
        raise ShapeError(
            f"{name} must be a size from 0, or up to {x.ndim} of them for the last axes of "
            f"{x.shape}; got {given}"
        )
    return (*(others or (0,) * x.ndim)[: x.ndim - len(sizes)], *sizes)


@primitive
def border(
    x: Value,
    lower: PerAxis,
    upper: PerAxis | None = None,
    mode: Literal["constant", "zero", "mirror", "mirror_101", "edge"] = "constant",
    value: Value | float = 0,
) -> Value:
    """Adds `lower` elements before the data and `upper`, by default as many, after it.

    One size serves the spatial axes, and a list the last axes. "mirror" repeats the edge element
    and "mirror_101" does not. "constant" fills with `value`.
    """
    check_choice("mode", mode, BORDER_MODES)
    before = on_last_axes("lower", lower, x)
    after = before if upper is None else on_last_axes("upper", upper, x)
    margins = list(zip(before, after, strict=True))
    return pad(x, margins, BORDER_MODES[mode], 0 if mode == "zero" else value)


@primitive
def crop(
    x: Value, size: PerAxis | None = None, offset: PerAxis = 0, upper: PerAxis | None = None
) -> Value:
    """The box of `size` at `offset`, or what lies between `offset` and a border `upper` wide.

    One number serves the spatial axes, and a list the last axes.
    """
    if size is not None and upper is not None:
        raise ShapeError("give the box's size or its upper border, not both")
    starts, ends = on_last_axes("offset", offset, x), on_last_axes("upper", upper or 0, x)
    rest = tuple(n - start - end for n, start, end in zip(x.shape, starts, ends, strict=True))
    shape = rest if size is None else on_last_axes("size", size, x, rest)
    if not all(0 <= length <= room for length, room in zip(shape, rest, strict=True)):
        raise ShapeError(f"a box of {shape} at {starts} does not lie within {x.shape}")
    for axis, (start, length) in enumerate(zip(starts, shape, strict=True)):
        x = movement.narrow(x, axis, start, length)
    return x
