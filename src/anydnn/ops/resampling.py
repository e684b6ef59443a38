"""Resizing, and sampling an image between its pixels."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import product
from operator import add, and_, mul
from typing import Literal, NamedTuple, get_args

from anydnn.errors import ShapeError
from anydnn.expr import size as sizes
from anydnn.expr.size import Size, ceil_divide, count, same
from anydnn.graph import compute, movement
from anydnn.graph.compute import typed_like, widen
from anydnn.graph.leaves import as_value
from anydnn.graph.node import Value, with_axis
from anydnn.graph.primitive import primitive
from anydnn.ops import elementwise, reductions, spatial
from anydnn.ops.choices import check_choice
from anydnn.ops.elementwise import clip, floor, maximum, minimum, where
from anydnn.ops.indexing import flat_index
from anydnn.ops.shapes import along, arange, expand_dims, repeat
from anydnn.ops.spatial import PerAxis
from anydnn.tensor import dtype as dtypes

Mode = Literal["nearest", "linear", "cubic"]
Rounding = Literal["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"]
Outside = Literal["zeros", "border", "reflection"]

_RADIUS = {"linear": 1, "cubic": 2}
_PYTORCH_CUBIC = -0.75


class Sources(NamedTuple):
    """Element i of `size` comes from the place (slope * i + offset) / divisor.

    They are whole numbers, so that a place halfway between two elements rounds alike on any device.
    """

    size: Size
    slope: Size
    offset: Size
    divisor: Size

    def numerators(self) -> Value:
        return arange(self.size) * self.slope + self.offset


def check_mode(mode: str) -> None:
    check_choice("mode", mode, get_args(Mode))


def _weight(distance: Value, mode: str, a: float) -> Value:
    """The triangle, or Keys's cubic with the coefficient `a`."""
    d = abs(distance)
    if mode == "linear":
        return maximum(1 - d, 0)
    near, far = ((a + 2) * d - (a + 3)) * d * d + 1, (((d - 5) * d + 8) * d - 4) * a
    return where(d <= 1, near, where(d < 2, far, 0))


def nearest_along(x: Value, axis: int, sources: Sources, rounding: Rounding) -> Value:
    size, slope, offset, divisor = sources
    biases = {"floor": 0, "ceil": 2 * divisor - 1, "round_prefer_floor": divisor - 1}
    bias = biases.get(rounding, divisor)
    if all(isinstance(n, int) for n in sources[1:]) and slope > 0 and divisor % slope == 0:
        copies = divisor // slope
        if 0 <= 2 * offset + bias < 2 * slope and same(size, x.shape[axis] * copies):
            return repeat(x, copies, axis)
    # The gather clamps, so truncation serves as well as a floor would.
    places = compute.elementwise("divide", sources.numerators() * 2 + bias, as_value(2 * divisor))
    return compute.Gather(axis)(x, places)


def filter_along(
    x: Value,
    axis: int,
    sources: Sources,
    mode: str,
    cubic: float = _PYTORCH_CUBIC,
    stretch: tuple[Size, Size] = (1, 1),
    exclude_outside: bool = False,
) -> Value:
    """Weighted sums of neighbours, under a filter widened by the ratio `stretch`."""
    radius = ceil_divide(_RADIUS[mode] * stretch[0], stretch[1])
    numerators = sources.numerators()[:, None]
    places = numerators // sources.divisor + arange(1 - radius, radius + 1)
    distance = ((places * sources.divisor - numerators) * stretch[1]).astype(x.dtype)
    weights = _weight(distance / (sources.divisor * stretch[0]), mode, cubic)
    seen, shape = compute.Gather(axis)(x, places), (*weights.shape, *[1] * (x.ndim - axis - 1))
    if exclude_outside or not same(*stretch):
        is_read = abs(distance) < _RADIUS[mode] * sources.divisor * stretch[0]
        if exclude_outside:
            is_read &= (places >= 0) & (places < x.shape[axis])
        # A weight of zero would not keep out a NaN or an infinity.
        seen, weights = where(is_read.reshape(shape), seen, 0), where(is_read, weights, 0)
        total = reductions.sum(weights, 1, keepdims=True)
        weights = weights / where(total == 0, 1, total)
    return reductions.sum(seen * weights.reshape(shape), axis + 1)


@primitive
def interpolate(
    x: Value, size: PerAxis, mode: Mode = "nearest", align_corners: bool = False
) -> Value:
    """Resizes the spatial axes to `size`, as PyTorch's function of this name does."""
    check_mode(mode)
    y = x if mode == "nearest" else widen(x)
    for axis, new in enumerate(spatial.per_axis("size", size, spatial.spatial_rank(x)), 2):
        old = x.shape[axis]
        if mode == "nearest":
            y = nearest_along(y, axis, Sources(new, old, 0, new), "floor")
        elif new == old:
            y = movement.reshape(y, with_axis(y.shape, axis, new))
        elif align_corners:
            y = filter_along(y, axis, Sources(new, old - 1, 0, sizes.maximum(new - 1, 1)), mode)
        else:
            y = filter_along(y, axis, Sources(new, 2 * old, old - new, 2 * new), mode)
    return typed_like(y, x)


def _blended_along(x: Value, axis: int, scale: Size) -> Value:
    """Each element becomes `scale` of them, each leaning toward its nearer neighbour."""
    size, padded = x.shape[axis], movement.pad_axis(x, axis, 1, 1)
    before, own, after = (
        expand_dims(movement.narrow(padded, axis, start, size), axis + 1) for start in range(3)
    )
    numerators = along(arange(scale) * 2 + (1 - scale), axis + 1, x.ndim + 1)
    lean = abs(numerators).astype(x.dtype) / (2 * scale)
    after = after if same(scale % 2, 0) else where(numerators == 0, 0, after)
    y = own * (1 - lean) + where(numerators < 0, before, after) * lean
    return y.reshape(with_axis(x.shape, axis, size * scale))


@primitive
def upsampling(x: Value, scale: PerAxis, mode: Literal["nearest", "bilinear"] = "nearest") -> Value:
    """Enlarges the spatial axes by whole factors.

    "bilinear" equals a deconvolution with a triangular filter, so the outermost pixels fade toward
    the zeros beyond the image. Those of `interpolate` do not.
    """
    check_choice("mode", mode, ("nearest", "bilinear"))
    y = x if mode == "nearest" else widen(x)
    for axis, factor in enumerate(spatial.per_axis("scale", scale, spatial.spatial_rank(x)), 2):
        if not same(factor, 1):
            y = repeat(y, factor, axis) if mode == "nearest" else _blended_along(y, axis, factor)
    return typed_like(y, x)


def _reflected(place: Value, size: Size, align_corners: bool) -> Value:
    """Mirrored at the outer pixels' centres, or at their outer edges."""
    margin, period = (0.0, 2 * size - 2) if align_corners else (0.5, 2 * size)
    phase = elementwise.fmod(abs(place + margin), maximum(period, 1))
    return minimum(phase, period - phase) - margin


class _Neighbour(NamedTuple):
    at: Value
    weight: Value
    is_inside: Value


def sample_terms(
    x: Value,
    images: Value,
    places: Sequence[Value],
    mode: str = "linear",
    outside: str = "zeros",
    align_corners: bool = False,
) -> Iterator[Value]:
    """The weighted neighbours whose sum is each sample, as (samples..., features).

    `images` picks from x's batch, and `places` has the pixel coordinates on each spatial axis.
    """

    def neighbours(place: Value, size: Size) -> Iterator[_Neighbour]:
        if mode == "nearest" and outside == "reflection":
            place = _reflected(place, size, align_corners)
        elif mode != "nearest" and outside == "border":  # so that an infinite place has weights
            place = clip(place, -_RADIUS[mode], size + _RADIUS[mode])
        first = elementwise.round(place) if mode == "nearest" else floor(place)
        for offset in [0] if mode == "nearest" else range(1 - _RADIUS[mode], _RADIUS[mode] + 1):
            at = first + offset
            is_inside = (at >= 0) & (at <= size - 1)
            weight = _weight(first - place + offset, mode, _PYTORCH_CUBIC)
            if outside == "zeros":
                weight = where(is_inside, weight, 0)
            elif outside == "reflection":
                at = _reflected(at, size, align_corners)
            yield _Neighbour(clip(at.astype(dtypes.int64), 0, size - 1), weight, is_inside)

    extents = (x.shape[0], *x.shape[2:])
    pixels = movement.move_axis(x, 1, x.ndim - 1).reshape(count(extents), x.shape[1])
    for corner in product(*map(neighbours, places, x.shape[2:])):
        ats, weights, are_inside = zip(*corner, strict=True)
        term = compute.Gather(0)(pixels, flat_index([images, *ats], extents))
        if outside == "zeros":  # a weight of zero would not keep out a NaN or an infinity
            term = where(reduce(and_, are_inside)[..., None], term, 0)
        if mode != "nearest":
            term = term * reduce(mul, weights)[..., None]
        yield term


@primitive
def grid_sample(
    x: Value,
    grid: Value,
    mode: Mode = "linear",
    padding_mode: Outside = "zeros",
    align_corners: bool = False,
) -> Value:
    """Samples x at grid (batch, places..., rank), whose coordinates run from -1 to 1, x first."""
    check_mode(mode)
    check_choice("padding_mode", padding_mode, get_args(Outside))
    rank = spatial.spatial_rank(x)
    if grid.ndim != x.ndim or grid.shape[0] != x.shape[0] or grid.shape[-1] != rank:
        raise ShapeError(
            f"an input {x.shape} needs a grid ({x.shape[0]}, ..., {rank}), got {grid.shape}"
        )
    shifted = (widen(grid)[..., rank - 1 - axis] + 1 for axis in range(rank))
    places = [
        place * (size - 1) * 0.5 if align_corners else (place * size - 1) * 0.5
        for place, size in zip(shifted, x.shape[2:], strict=True)
    ]
    images = along(arange(x.shape[0]), 0, rank + 1)
    y = reduce(add, sample_terms(x, images, places, mode, padding_mode, align_corners))
    return movement.move_axis(y, y.ndim - 1, 1).astype(x.dtype)
