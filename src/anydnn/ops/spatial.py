"""What convolution and pooling share: per-axis parameters, and windows over the spatial axes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from anydnn.errors import ShapeError
from anydnn.expr.size import Shape, Size, maximum
from anydnn.graph import compute, movement
from anydnn.graph.node import Value
from anydnn.ops.choices import is_size
from anydnn.tensor.layout import Format, Padding

PerAxis: TypeAlias = "Size | Sequence[Size]"
SpatialPadding: TypeAlias = "Size | Sequence[Size | Sequence[Size]]"


def spatial_rank(x: Value) -> int:
    if x.ndim < 3:
        raise ShapeError(f"the input must be (batch, features, spatial...), got {x.shape}")
    return x.ndim - 2


def per_axis(name: str, given: PerAxis, rank: int) -> tuple[Size, ...]:
    sizes = tuple(given) if isinstance(given, Sequence) else (given,) * rank
    if len(sizes) != rank or not all(is_size(size, 1) for size in sizes):
        raise ShapeError(f"{name} must be a positive integer or {rank} of them, got {given}")
    return sizes


def padding_per_axis(given: SpatialPadding, rank: int) -> Padding:
    items = given if isinstance(given, Sequence) else [given] * rank
    pairs = [tuple(item) if isinstance(item, Sequence) else (item, item) for item in items]
    if len(pairs) != rank or not all(len(p) == 2 and all(map(is_size, p)) for p in pairs):
        raise ShapeError(
            f"padding must be a size from 0, or {rank} sizes or (lower, upper) pairs; got {given}"
        )
    return tuple((lower, upper) for lower, upper in pairs)


def span(taps: Size, dilation: Size) -> Size:
    return (taps - 1) * dilation + 1


class Geometry(NamedTuple):
    """How windows lie on each spatial axis."""

    stride: Shape
    padding: Padding
    dilation: Shape

    def _ends(self, positions: Shape, taps: Shape) -> list[Size]:
        """Where the last window ends, counted from the first element of the data."""
        axes = zip(positions, taps, *self, strict=True)
        return [(n - 1) * s + span(k, d) - lower for n, k, s, (lower, _), d in axes]

    def covered(self, positions: Shape, taps: Shape, given: PerAxis | None = None) -> Shape:
        """The sizes that so many windows cover, less the padding, unless they are given."""
        if given is not None:
            return per_axis("output_size", given, len(taps))
        ends = zip(self._ends(positions, taps), self.padding, strict=True)
        extents = tuple(end - upper for end, (_, upper) in ends)
        if any(extent < 0 for extent in extents):
            raise ShapeError(f"the padding {self.padding} cuts away more than the whole result")
        return extents

    def holding(self, positions: Shape, taps: Shape, extents: Shape) -> Padding:
        """The least padding, with the same lower sides, in which so many windows fit."""
        axes = zip(self.padding, self._ends(positions, taps), extents, strict=True)
        return tuple((lower, maximum(end - extent, 0)) for (lower, _), end, extent in axes)


def geometry(rank: int, stride: PerAxis, padding: SpatialPadding, dilation: PerAxis) -> Geometry:
    return Geometry(
        per_axis("stride", stride, rank),
        padding_per_axis(padding, rank),
        per_axis("dilation", dilation, rank),
    )


def windows(
    x: Value,
    taps: Sequence[Size],
    stride: Sequence[Size],
    dilation: Sequence[Size],
    padding: Padding,
    fill: float = 0,
) -> Value:
    """(batch, features, spatial...) as (batch, features, positions..., taps...)."""
    padded = movement.pad(x, ((0, 0), (0, 0), *padding), fill)
    if any(span(k, d) > size for k, d, size in zip(taps, dilation, padded.shape[2:], strict=True)):
        raise ShapeError(
            f"the window {tuple(taps)} with dilation {tuple(dilation)} is larger than the padded "
            f"input {padded.shape[2:]}"
        )
    for axis, parameters in enumerate(zip(taps, stride, dilation, strict=True), 2):
        padded = movement.Window(axis, *parameters)(padded)
    return padded


def unwindows(
    x: Value,
    shape: Sequence[Size],
    stride: Sequence[Size],
    dilation: Sequence[Size],
    padding: Padding,
) -> Value:
    """Undoes `windows` but for the sum: (batch, features, spatial `shape`..., taps...)."""
    rank = len(shape)
    for axis, (size, (lower, upper)) in enumerate(zip(shape, padding, strict=True)):
        x = movement.move_axis(x, 2 + rank, x.ndim - 1)
        x = movement.Unwindow(2 + axis, size + lower + upper, stride[axis], dilation[axis])(x)
        x = movement.narrow(x, 2 + axis, lower, size)
    return x


def over_taps(combine: compute.Combine, x: Value) -> Value:
    """Reduces the taps of what `windows` or `unwindows` gave, and drops their axes."""
    first_tap = 2 + (x.ndim - 2) // 2
    total = compute.reduce(combine, x, range(first_tap, x.ndim))
    return movement.reshape(total, x.shape[:first_tap])


def channels_last(x: Value) -> Value:
    """Advises the format in which a window's innermost run is contiguous."""
    return movement.Arrange(Format.channels_last(x.ndim))(x)
