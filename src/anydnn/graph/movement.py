"""The core ops that move data and compute nothing. Most never run: kernels read through them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, TypeAlias

import numpy as np

from anydnn.errors import ShapeError
from anydnn.expr.index import Index, flatten, product, unflatten
from anydnn.expr.size import (
    Shape,
    Size,
    count,
    index_of,
    indices_of,
    maximum,
    running_totals,
    same,
    same_shape,
)
from anydnn.graph.node import CoreOp, TensorType, Value, with_axis
from anydnn.records import record
from anydnn.tensor.dtype import Array
from anydnn.tensor.layout import Format, Padding

At: TypeAlias = "tuple[Index, ...]"
Conditions: TypeAlias = "tuple[Index, ...]"
"""Each holds where it is not negative."""

# A step like this would not fit a kernel's indices, but is taken only in a tensor with wide ones.
_LONG_STEP = 2**30


class View(CoreOp):
    """Each element of the result is one element of the operand, or a filler."""

    fill: float = 0

    def source(self, at: At, shape: Shape) -> At:
        """Where, in an operand of this shape, the result's element `at` comes from."""
        raise NotImplementedError

    def conditions(self, at: At, shape: Shape) -> Conditions:
        """What must hold for the element to be data and not filler."""
        return ()


def reshape_index(at: At, shape: Sequence[Index], target: Sequence[Index]) -> At:
    """The same element under another shape, taken run by run so that the expressions stay small."""
    result: list[Index] = []
    start = 0
    for end in range(1, len(shape) + 1):
        size = product(shape[start:end])
        for stop in range(len(result), len(target) + 1):
            if product(target[len(result) : stop]) == size:
                flat = flatten(at[start:end], shape[start:end])
                result += unflatten(flat, target[len(result) : stop])
                start = end
                break
    return (*result, *unflatten(flatten(at[start:], shape[start:]), target[len(result) :]))


@record
class Reshape(View):
    shape: Shape

    def result_type(self, x: Value) -> TensorType:
        if count(self.shape) != x.size:
            raise ShapeError(f"{x.shape} has {x.size} elements, so it cannot become {self.shape}")
        return self.shape, x.dtype

    def evaluate(self, x: Array) -> Array:
        return x.reshape([int(size) for size in self.shape])

    def source(self, at: At, shape: Shape) -> At:
        return reshape_index(at, indices_of(self.shape), indices_of(shape))


@record
class Permute(View):
    axes: tuple[int, ...]

    def result_type(self, x: Value) -> TensorType:
        if sorted(self.axes) != list(range(x.ndim)):
            raise ShapeError(f"the order {self.axes} must name each axis of {x.shape} once")
        return tuple(x.shape[axis] for axis in self.axes), x.dtype

    def evaluate(self, x: Array) -> Array:
        return x.transpose(self.axes)

    def source(self, at: At, shape: Shape) -> At:
        return tuple(at[self.axes.index(axis)] for axis in range(len(at)))


def broadcast_shapes(*shapes: Shape) -> Shape:
    result: list[Size] = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis, size in enumerate(shape, len(result) - len(shape)):
            if same(result[axis], 1):
                result[axis] = size
            elif same(size, 1) or size == result[axis] or size == 1:
                continue
            elif result[axis] == 1:
                result[axis] = size
            else:
                raise ShapeError(f"the shapes {' and '.join(map(str, shapes))} do not broadcast")
    return tuple(result)


def broadcast_index(at: At, shape: Shape, result: Shape) -> At:
    """Where an operand of `shape` is read for the element `at` of its broadcast to `result`."""
    skipped = len(result) - len(shape)
    return tuple(
        0 if same(size, 1) or size != full else position
        for position, size, full in zip(at[skipped:], shape, result[skipped:], strict=True)
    )


@record
class Broadcast(View):
    shape: Shape

    def result_type(self, x: Value) -> TensorType:
        if broadcast_shapes(self.shape, x.shape) != self.shape:
            raise ShapeError(f"{x.shape} does not broadcast to {self.shape}")
        return self.shape, x.dtype

    def evaluate(self, x: Array) -> Array:
        return np.broadcast_to(x, [int(size) for size in self.shape])

    def source(self, at: At, shape: Shape) -> At:
        return broadcast_index(at, shape, self.shape)


@record
class Slice(View):
    """`size` elements of one axis, from `start` in steps of `step`."""

    axis: int
    start: Size
    size: Size
    step: int = 1

    def result_type(self, x: Value) -> TensorType:
        return with_axis(x.shape, self.axis, self.size), x.dtype

    def evaluate(self, x: Array) -> Array:
        from_start = x[(*[slice(None)] * self.axis, slice(int(self.start), None, self.step))]
        return from_start[(*[slice(None)] * self.axis, slice(int(self.size)))]

    def source(self, at: At, shape: Shape) -> At:
        return with_axis(at, self.axis, at[self.axis] * self.step + index_of(self.start))


@record
class Pad(View):
    padding: Padding
    fill: float = 0

    def __eq__(self, other: object) -> bool:
        """As numbers, zeros of either sign are equal."""
        if type(other) is not Pad or math.copysign(1, self.fill) != math.copysign(1, other.fill):
            return False
        return (self.padding, self.fill) == (other.padding, other.fill)

    def result_type(self, x: Value) -> TensorType:
        sizes = (size + a + b for size, (a, b) in zip(x.shape, self.padding, strict=True))
        return tuple(sizes), x.dtype

    def evaluate(self, x: Array) -> Array:
        widths = [(int(a), int(b)) for a, b in self.padding]
        return np.pad(x, widths, constant_values=np.asarray(self.fill, x.dtype))

    def source(self, at: At, shape: Shape) -> At:
        return tuple(i - index_of(lower) for i, (lower, _) in zip(at, self.padding, strict=True))

    def conditions(self, at: At, shape: Shape) -> Conditions:
        conditions: list[Index] = []
        for i, size, (lower, upper) in zip(
            self.source(at, shape), shape, self.padding, strict=True
        ):
            conditions += [] if same(lower, 0) else [i]
            conditions += [] if same(upper, 0) else [index_of(size) - 1 - i]
        return tuple(conditions)


@record
class Window(View):
    """Slides along one axis, which then counts positions. The taps become a new last axis."""

    axis: int
    taps: Size
    stride: Size = 1
    dilation: Size = 1

    def result_type(self, x: Value) -> TensorType:
        span = (self.taps - 1) * self.dilation + 1
        positions = maximum((x.shape[self.axis] - span) // self.stride + 1, 0)
        return (*with_axis(x.shape, self.axis, positions), self.taps), x.dtype

    def evaluate(self, x: Array) -> Array:
        span = int((self.taps - 1) * self.dilation + 1)
        if span > x.shape[self.axis]:
            return np.zeros((*with_axis(x.shape, self.axis, 0), int(self.taps)), x.dtype)
        windows = np.lib.stride_tricks.sliding_window_view(x, span, self.axis)
        steps = with_axis([slice(None)] * x.ndim, self.axis, slice(None, None, int(self.stride)))
        return windows[(*steps, slice(None, None, int(self.dilation)))]

    def source(self, at: At, shape: Shape) -> At:
        position = at[self.axis] * index_of(self.stride) + at[-1] * index_of(self.dilation)
        return with_axis(at[:-1], self.axis, position)


@record
class Unwindow(View):
    """Puts each tap back where Window took it, on an axis of `size`, with zeros in between.

    Summed over the taps, this is Window's transpose: a gradient that reads, with no atomics.
    """

    axis: int
    size: Size
    stride: Size = 1
    dilation: Size = 1

    def result_type(self, x: Value) -> TensorType:
        return with_axis(x.shape, self.axis, self.size), x.dtype

    def evaluate(self, x: Array) -> Array:
        result = np.zeros(with_axis(x.shape, self.axis, int(self.size)), x.dtype)
        before: list[Any] = [slice(None)] * self.axis
        for tap in range(x.shape[-1]):
            places = np.arange(x.shape[self.axis]) * int(self.stride) + tap * int(self.dilation)
            result[..., tap][(*before, places)] = x[..., tap]
        return result

    def _distance(self, at: At) -> Index:
        return at[self.axis] - at[-1] * index_of(self.dilation)

    def source(self, at: At, shape: Shape) -> At:
        return with_axis(at, self.axis, self._distance(at) // index_of(self.stride))

    def conditions(self, at: At, shape: Shape) -> Conditions:
        distance, stride = self._distance(at), index_of(self.stride)
        last = (index_of(shape[self.axis]) - 1) * stride
        return distance, last - distance, -(distance % stride)


class Unmoved(View):
    """Each element stays at its place."""

    def result_type(self, x: Value) -> TensorType:
        return x.shape, x.dtype

    def evaluate(self, x: Array) -> Array:
        return x

    def source(self, at: At, shape: Shape) -> At:
        return at


@record
class Arrange(Unmoved):
    """The operand itself, lying in memory in the given format and padding."""

    format: Format
    padding: Padding = ()
    required: bool = False
    """Otherwise it is advice, which costs nothing where the operand's axes already lie so."""


@record
class Packed(Unmoved):
    """The operand itself. What follows from it is not folded, so it stays small on the device."""


@record
class Concat(CoreOp):
    axis: int

    def result_type(self, *parts: Value) -> TensorType:
        first = parts[0]
        for part in parts:
            if with_axis(part.shape, self.axis) != with_axis(first.shape, self.axis) or (
                part.ndim != first.ndim
            ):
                raise ShapeError(
                    f"{first.shape} and {part.shape} must agree on every axis but {self.axis}"
                )
        joined = running_totals([part.shape[self.axis] for part in parts])[-1]
        return with_axis(first.shape, self.axis, joined), first.dtype

    def evaluate(self, *parts: Array) -> Array:
        return np.concatenate(parts, self.axis)


def reshape(x: Value, shape: Sequence[Size]) -> Value:
    return x if same_shape(x.shape, shape) else Reshape(tuple(shape))(x)


def permute(x: Value, axes: Sequence[int]) -> Value:
    return x if list(axes) == list(range(x.ndim)) else Permute(tuple(axes))(x)


def move_axis(x: Value, source: int, destination: int) -> Value:
    others = [axis for axis in range(x.ndim) if axis != source]
    return permute(x, [*others[:destination], source, *others[destination:]])


def broadcast(x: Value, shape: Sequence[Size]) -> Value:
    return x if same_shape(x.shape, shape) else Broadcast(tuple(shape))(x)


def narrow(x: Value, axis: int, start: Size, size: Size, step: int = 1) -> Value:
    if abs(step) >= _LONG_STEP and size <= 1:
        step = 1
    is_whole = step == 1 and same(start, 0) and same(size, x.shape[axis])
    return x if is_whole else Slice(axis, start, size, step)(x)


def flip(x: Value, axis: int) -> Value:
    return narrow(x, axis, x.shape[axis] - 1, x.shape[axis], -1)


def split(x: Value, axis: int, lengths: Sequence[Size]) -> list[Value]:
    pieces = zip(accumulate(lengths, initial=0), lengths, strict=False)
    return [narrow(x, axis, start, length) for start, length in pieces]


def pad(x: Value, padding: Sequence[tuple[Size, Size]], fill: float = 0) -> Value:
    is_empty = all(same(side, 0) for sides in padding for side in sides)
    return x if is_empty else Pad(tuple(padding), fill)(x)


def pad_axis(x: Value, axis: int, lower: Size, upper: Size, fill: float = 0) -> Value:
    return pad(x, with_axis([(0, 0)] * x.ndim, axis, (lower, upper)), fill)
