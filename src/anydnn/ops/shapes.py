"""Making, joining and rearranging tensors, with NumPy's names."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import TypeAlias

from numpy.typing import DTypeLike

from anydnn.errors import ShapeError
from anydnn.expr import size as sizes
from anydnn.expr.size import Size, count, same
from anydnn.graph import compute, movement
from anydnn.graph.leaves import Iota, as_value, constant
from anydnn.graph.node import Value, normalize_axis, with_axis
from anydnn.graph.primitive import Primitive, primitive
from anydnn.ops.choices import as_shape, is_size
from anydnn.ops.elementwise import where
from anydnn.tensor import dtype as dtypes
from anydnn.tensor.dtype import DType

Axes: TypeAlias = "int | Sequence[int] | None"


def normalize_axes(axes: Axes, rank: int) -> list[int]:
    """One axis or several, counted from 0. None means them all."""
    if axes is None:
        return list(range(rank))
    found = [normalize_axis(a, rank) for a in (axes if isinstance(axes, Sequence) else [axes])]
    if len(set(found)) != len(found):
        raise ShapeError(f"the axes {axes} name one axis twice")
    return found


def along(vector: Value, axis: int, rank: int) -> Value:
    """A vector laid along one axis, ready to broadcast against a tensor of this rank."""
    return movement.reshape(vector, with_axis([1] * rank, axis, vector.size))


def positions(x: Value, axis: int, dtype: DType = dtypes.int64) -> Value:
    """Each element's coordinate on one axis, ready to broadcast against `x`."""
    return along(Iota(x.shape[axis], dtype)(), axis, x.ndim)


@primitive
def broadcast(
    x: Value, shape: Sequence[Size], new_axes: Axes = None, cyclic: bool = False
) -> Value:
    """x repeated to fill `shape`: NumPy's `broadcast_to`.

    `new_axes` says which axes of the result x lacks; by default they are the first. With `cyclic`,
    an axis may repeat whose size is not 1, if that size divides the result's.
    """
    target = as_shape(shape)
    if new_axes is not None:
        added = normalize_axes(new_axes, len(target))
        if x.ndim + len(added) != len(target):
            raise ShapeError(f"{x.shape} with the new axes {new_axes} lacks the rank of {target}")
        x = expand_dims(x, added)
    if cyclic and x.ndim <= len(target):
        pairs = list(zip(x.shape, target[len(target) - x.ndim :], strict=True))
        if any(own != size and (own == 0 or size % own != 0) for own, size in pairs):
            raise ShapeError(f"each size of {x.shape} must divide its counterpart in {target}")
        x = tile(x, [1 if own == size else size // own for own, size in pairs])
    return movement.broadcast(x, target)


@primitive
def full(shape: Sequence[Size], value: Value | float, dtype: DTypeLike | None = None) -> Value:
    """A tensor that holds one value throughout."""
    filler = constant(value, dtype) if isinstance(value, int | float) else as_value(value)
    return broadcast(filler if dtype is None else filler.astype(dtype), shape)


@primitive
def zeros(shape: Sequence[Size], dtype: DTypeLike = "float32") -> Value:
    """A tensor of zeros."""
    return full(shape, 0, dtype)


@primitive
def ones(shape: Sequence[Size], dtype: DTypeLike = "float32") -> Value:
    """A tensor of ones."""
    return full(shape, 1, dtype)


@primitive
def arange(
    start: Size | float,
    stop: Size | float | None = None,
    step: Size | float = 1,
    dtype: DTypeLike | None = None,
) -> Value:
    """start, start + step, ... short of `stop`. With one argument it counts from 0."""
    start, stop = (0, start) if stop is None else (start, stop)
    if step == 0:
        raise ShapeError("the step must not be zero")
    length: Size
    if isinstance(start, float) or isinstance(stop, float) or isinstance(step, float):
        # The quotient is rounded first, as in NumPy: `//` finds over three steps of 0.3 in 0.9.
        length, kind = math.ceil((stop - start) / step), dtypes.float32  # type: ignore[operator, arg-type]
    else:
        length, kind = -((start - stop) // step), dtypes.int64
    result = kind if dtype is None else dtypes.as_dtype(dtype)
    steps = Iota(sizes.maximum(length, 0), dtypes.float64 if result == dtypes.float64 else kind)()
    if not (isinstance(step, int) and step == 1):
        steps = steps * step
    return compute.cast(steps if isinstance(start, int) and start == 0 else steps + start, result)


@primitive
def eye(
    rows: Size, columns: Size | None = None, k: Size = 0, dtype: DTypeLike = "float32"
) -> Value:
    """A matrix with ones on the diagonal that lies `k` above the main one."""
    return (arange(rows)[:, None] + k == arange(rows if columns is None else columns)).astype(dtype)


def _above_diagonal(x: Value) -> Value:
    if x.ndim < 2:
        raise ShapeError(f"the input must be a matrix or a batch of them, got {x.shape}")
    return positions(x, x.ndim - 1) - positions(x, x.ndim - 2)


@primitive
def tril(x: Value, k: Value | float = 0) -> Value:
    """Each matrix with zeros above its diagonal `k`."""
    return where(_above_diagonal(x) <= k, x, constant(0, x.dtype))


@primitive
def triu(x: Value, k: Value | float = 0) -> Value:
    """Each matrix with zeros below its diagonal `k`."""
    return where(_above_diagonal(x) >= k, x, constant(0, x.dtype))


@primitive
def concatenate(parts: Sequence[Value], axis: int = 0) -> Value:
    """Joins tensors along an axis that they have."""
    if not parts:
        raise ShapeError("there must be at least one tensor to join")
    dtype, axis = compute.common_dtype(*parts), normalize_axis(axis, parts[0].ndim)
    parts = [compute.cast(part, dtype) for part in parts]
    shape, _ = movement.Concat(axis).result_type(*parts)
    filled = [part for part in parts if not same(part.shape[axis], 0)] or parts[:1]
    return movement.Concat(axis)(*filled) if len(filled) > 1 else movement.reshape(filled[0], shape)


concatenation = Primitive(concatenate.body, name="concatenation")


@primitive
def stack(parts: Sequence[Value], axis: int = 0) -> Value:
    """Joins tensors of one shape along a new axis."""
    return concatenate([expand_dims(part, axis) for part in parts], axis)


def _between(x: Value, corner: Sequence[Size], following: Sequence[Size]) -> Value:
    corner, following = as_shape(corner), as_shape(following)
    if not len(corner) == len(following) == x.ndim or not all(
        start <= stop <= size for start, stop, size in zip(corner, following, x.shape, strict=True)
    ):
        raise ShapeError(f"the offsets {corner} and {following} must ascend within {x.shape}")
    sides = zip(corner, following, strict=True)
    return x[tuple(slice(start, None if stop == start else stop) for start, stop in sides)]


@primitive
def split(
    x: Value,
    sections: int | Sequence[Size] | None = None,
    axis: int = 0,
    offsets: Sequence[Sequence[Size]] | None = None,
) -> tuple[Value, ...]:
    """Cuts an axis into so many equal parts, or before each of the given positions.

    Or `offsets` gives the first corner of each part. A part ends at the next one's corner on the
    axes where the two differ, and at the tensor's end on the others.
    """
    if sections is None and offsets:
        return tuple(map(partial(_between, x), offsets, [*offsets[1:], offsets[-1]]))
    if sections is None or offsets is not None:
        raise ShapeError("give either sections or offsets")
    axis = normalize_axis(axis, x.ndim)
    size = x.shape[axis]
    if isinstance(sections, Sequence):
        cuts = zip([None, *sections], [*sections, None], strict=True)
        return tuple(x[(*[slice(None)] * axis, slice(start, stop))] for start, stop in cuts)
    if not is_size(sections, 1) or size % sections != 0:
        raise ShapeError(f"axis {axis} of {x.shape} does not divide into {sections} equal parts")
    return tuple(movement.split(x, axis, [size // sections] * sections))


@primitive
def squeeze(x: Value, axis: Axes = None) -> Value:
    """Removes the given axes, which must have size 1; by default, all that have."""
    axes = normalize_axes(axis, x.ndim)
    ones = [a for a in axes if x.shape[a] == 1]
    if axis is not None and ones != axes:
        raise ShapeError(f"only axes of size 1 can be removed, not {axis} of {x.shape}")
    return movement.reshape(x, [size for a, size in enumerate(x.shape) if a not in ones])


@primitive
def expand_dims(x: Value, axis: int | Sequence[int]) -> Value:
    """Adds axes of size 1, at these places in the result."""
    rank = x.ndim + (len(axis) if isinstance(axis, Sequence) else 1)
    new, old = normalize_axes(axis, rank), iter(x.shape)
    return movement.reshape(x, [1 if a in new else next(old) for a in range(rank)])


@primitive
def flatten(x: Value, start_axis: int = 0, end_axis: int = -1) -> Value:
    """Merges the axes from `start_axis` to `end_axis`, both included."""
    first, last = (normalize_axis(axis, max(x.ndim, 1)) for axis in (start_axis, end_axis))
    if first > last:
        raise ShapeError(f"start_axis {start_axis} comes after end_axis {end_axis} in {x.shape}")
    merged = count(x.shape[first : last + 1])
    return movement.reshape(x, (*x.shape[:first], merged, *x.shape[last + 1 :]))


@primitive
def permute(x: Value, order: Sequence[int]) -> Value:
    """Axis i of the result is axis `order[i]` of x."""
    return x.transpose(order)


@primitive
def moveaxis(x: Value, source: int, destination: int) -> Value:
    """Moves one axis, keeping the order of the others."""
    return movement.move_axis(x, *(normalize_axis(a, x.ndim) for a in (source, destination)))


@primitive
def swapaxes(x: Value, first: int, second: int) -> Value:
    """Exchanges two axes."""
    a, b = normalize_axis(first, x.ndim), normalize_axis(second, x.ndim)
    return movement.permute(x, [{a: b, b: a}.get(axis, axis) for axis in range(x.ndim)])


@primitive
def flip(x: Value, axis: Axes = None) -> Value:
    """Reverses the given axes; by default, all."""
    for a in normalize_axes(axis, x.ndim):
        x = movement.flip(x, a)
    return x


@primitive
def tile(x: Value, repeats: Size | Sequence[Size], axis: int | None = None) -> Value:
    """Lays copies of x side by side: so many along each axis, or along `axis` alone."""
    copies = as_shape(repeats)
    if axis is not None:
        if len(copies) != 1:
            raise ShapeError(f"one axis takes one count, got {repeats}")
        copies = with_axis([1] * x.ndim, normalize_axis(axis, x.ndim), *copies)
    rank = max(x.ndim, len(copies))
    pairs = list(zip(*((1,) * (rank - len(s)) + s for s in (copies, x.shape)), strict=True))
    spaced = movement.reshape(x, [size for _, own in pairs for size in (1, own)])
    spread = movement.broadcast(spaced, [size for pair in pairs for size in pair])
    return movement.reshape(spread, [count(pair) for pair in pairs])


@primitive
def repeat(x: Value, repeats: Size, axis: int) -> Value:
    """Repeats each element in place along an axis."""
    axis = normalize_axis(axis, x.ndim)
    size = x.shape[axis]
    spread = broadcast(expand_dims(x, axis + 1), with_axis(x.shape, axis, size, repeats))
    return movement.reshape(spread, with_axis(x.shape, axis, size * repeats))
