"""The primitives behind a value's Python operators. They follow NumPy."""

from __future__ import annotations

import builtins
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from anydnn.errors import ShapeError
from anydnn.expr import size as sizes
from anydnn.expr.size import Size, SymbolicSize, count, same
from anydnn.graph import compute, movement
from anydnn.graph.compute import elementwise
from anydnn.graph.leaves import as_value, single_number
from anydnn.graph.node import Value, normalize_axis, with_axis
from anydnn.graph.primitive import Primitive, primitive
from anydnn.tensor import dtype as dtypes
from anydnn.tensor.layout import Format, PaddingLike, parse_padding


def unary(name: str, doc: str, function: str = "") -> Primitive[Value]:
    def body(x: Value) -> Value:
        return elementwise(function or name, x)

    body.__name__, body.__doc__ = name, doc
    return primitive(body)


def binary(name: str, doc: str, function: str = "", swapped: bool = False) -> Primitive[Value]:
    def body(a: Value, b: Value) -> Value:
        return elementwise(function or name, *((b, a) if swapped else (a, b)))

    body.__name__, body.__doc__ = name, doc
    return primitive(body)


add = binary("add", "a + b.")
subtract = binary("subtract", "a - b.")
multiply = binary("multiply", "a * b.")
bitwise_and = binary("bitwise_and", "a & b, on integers or booleans.", function="and")
bitwise_or = binary("bitwise_or", "a | b, on integers or booleans.", function="or")
bitwise_xor = binary("bitwise_xor", "a ^ b, on integers or booleans.", function="xor")
left_shift = binary("left_shift", "a << b.", function="shift_left")
right_shift = binary("right_shift", "a >> b.", function="shift_right")
equal = binary("equal", "a == b.")
not_equal = binary("not_equal", "a != b.")
less = binary("less", "a < b.")
less_equal = binary("less_equal", "a <= b.")
greater = binary("greater", "a > b.", function="less", swapped=True)
greater_equal = binary("greater_equal", "a >= b.", function="less_equal", swapped=True)
negative = unary("negative", "-x.")
abs = unary("abs", "|x|.")
invert = unary("invert", "~x: the logical or bitwise complement.", function="not")


@primitive
def cast(x: Value, dtype: DTypeLike) -> Value:
    """Converts, and always rounds. Floats become integers toward zero, saturating."""
    return compute.cast(x, dtypes.as_dtype(dtype))


@primitive
def divide(a: Value, b: Value) -> Value:
    """a / b. Integers give float32."""
    if not dtypes.is_float(compute.common_dtype(a, b)):
        a = compute.widen(a)
    return elementwise("divide", a, b)


@primitive
def remainder(a: Value, b: Value) -> Value:
    """a % b, with the sign of b."""
    rest = elementwise("fmod", a, b)
    return compute.select((rest != 0) & ((rest < 0) ^ (b < 0)), rest + b, rest)


@primitive
def floor_divide(a: Value, b: Value) -> Value:
    """a // b. An integer divided by zero is zero."""
    rest = elementwise("fmod", a, b)
    if dtypes.is_float(rest.dtype):  # A NaN here would take the place of an infinite quotient.
        rest = compute.select(b == 0, as_value(0), rest)
    toward_zero = elementwise("round", elementwise("divide", a - rest, b))
    return compute.select((rest != 0) & ((rest < 0) ^ (b < 0)), toward_zero - 1, toward_zero)


@primitive
def power(a: Value, b: Value) -> Value:
    """a ** b."""
    dtype, exponent = compute.common_dtype(a, b), single_number(b)
    if exponent in (1, 2, 3, 4) or (exponent == 0.5 and dtypes.is_float(dtype)):
        a = movement.broadcast(compute.cast(a, dtype), movement.broadcast_shapes(a.shape, b.shape))
        if exponent == 0.5:
            return elementwise("sqrt", a)
        return {1: a, 2: a * a, 3: a * a * a, 4: (a * a) * (a * a)}[int(exponent)]
    if dtypes.is_float(dtype):
        return elementwise("power", a, b)
    # Square and multiply, which wraps as a product does.
    a, b, bits = compute.cast(a, dtype), compute.cast(b, dtype), 8 * dtype.itemsize
    result, square = a * 0 + 1, a
    for bit in range(bits if exponent is None else min(int(exponent).bit_length(), bits)):
        result = compute.select((b >> bit) & 1, result * square, result)
        square = square * square
    return compute.select((b < 0) & (builtins.abs(a) != 1), result * 0, result)


@primitive
def reshape(x: Value, shape: Sequence[Size], zero_keeps: bool = False) -> Value:
    """The same elements in row-major order. One size may be -1; with `zero_keeps`, 0 keeps x's."""
    shape = list(shape) if isinstance(shape, Sequence) else [shape]
    if zero_keeps:
        shape = [
            x.shape[normalize_axis(a, x.ndim)] if same(n, 0) else n for a, n in enumerate(shape)
        ]
    unknown = [axis for axis, size in enumerate(shape) if same(size, -1)]
    known = [size for size in shape if not same(size, -1)]
    if len(unknown) > 1 or any(size < 0 for size in known) or (unknown and count(known) == 0):
        raise ShapeError(f"{x.shape} cannot become {tuple(shape)}: the sizes are not determined")
    if unknown:
        if x.size // count(known) * count(known) != x.size:
            raise ShapeError(f"{x.shape} has {x.size} elements, so it cannot become {tuple(shape)}")
        shape[unknown[0]] = x.size // count(known)
    return movement.reshape(x, shape)


@primitive
def transpose(x: Value, axes: Sequence[int] | None = None) -> Value:
    """Reorders the axes; by default it reverses them."""
    order = range(x.ndim)[::-1] if axes is None else axes
    return movement.permute(x, [normalize_axis(axis, x.ndim) for axis in order])


@primitive
def reorder(x: Value, format: str | Format | None = None, padding: PaddingLike = None) -> Value:
    """The same tensor, stored in the given format and with the given padding around it."""
    return movement.Arrange(Format.parse(format, x.ndim), parse_padding(padding, x.ndim), True)(x)


@primitive
def matmul(a: Value, b: Value) -> Value:
    """a @ b, with NumPy's rules for vectors and batches. Sums of 16-bit floats are float32."""
    dtype = compute.common_dtype(a, b)
    sums = dtypes.int32 if dtype == dtypes.bool_ else dtype
    return compute.cast(
        multiply_matrices(compute.cast(a, dtype), compute.cast(b, dtype), sums), dtype
    )


def multiply_matrices(a: Value, b: Value, sums: dtypes.DType) -> Value:
    """`matmul`, with the operands' types as they are."""
    if a.ndim == 0 or b.ndim == 0 or a.shape[-1] != b.shape[-min(b.ndim, 2)]:
        raise ShapeError(f"{a.shape} times {b.shape}: the inner sizes must be equal")
    product = compute.Matmul(sums)
    rows, inner, columns = a.shape[-2:-1], a.shape[-1], b.shape[-1:] if b.ndim > 1 else ()
    batch = movement.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    m, n = count(rows), count(columns)
    if same(count(b.shape[:-2]), 1):  # one tall product is faster than a batch of short ones
        result = product(a.reshape(1, count(batch) * m, inner), b.reshape(1, inner, n))
    else:
        a = movement.broadcast(a, (*batch, m, inner)).reshape(count(batch), m, inner)
        b = movement.broadcast(b, (*batch, inner, n)).reshape(count(batch), inner, n)
        result = product(a, b)
    return movement.reshape(result, (*batch, *rows, *columns))


def slice_axis(x: Value, axis: int, start: Size | None, stop: Size | None, step: int) -> Value:
    """One axis of `x[start:stop:step]`, clamped as Python does."""
    if step == 0:
        raise ShapeError("a slice's step must not be zero")
    size = x.shape[axis]
    first, last = (0, size) if step > 0 else (-1, size - 1)

    def clamp(position: Size | None, default: Size) -> Size:
        if position is None:
            return default
        if position < 0:
            return sizes.maximum(position + size, first)
        return sizes.minimum(position, last)

    start = clamp(start, first if step > 0 else last)
    stop = clamp(stop, last if step > 0 else first)
    length = sizes.ceil_divide(stop - start if step > 0 else start - stop, builtins.abs(step))
    return movement.narrow(x, axis, start, sizes.maximum(length, 0), step)


def _take_together(x: Value, indices: dict[int, Value], in_place: bool) -> Value:
    """NumPy's advanced indexing: the index arrays broadcast, and walk their axes together."""
    axes = list(indices)
    flat = compute.check_index(indices[axes[0]], x.shape[axes[0]])
    for axis in axes[1:]:
        checked = compute.check_index(indices[axis], x.shape[axis])
        flat = compute.cast(flat, dtypes.int64) * x.shape[axis] + checked
    others = [axis for axis in range(x.ndim) if axis not in indices]
    place = axes[0] if in_place else 0
    kept = [x.shape[axis] for axis in others]
    merged = (*kept[:place], count(x.shape[axis] for axis in axes), *kept[place:])
    x = movement.permute(x, [*others[:place], *axes, *others[place:]])
    return compute.Gather(place)(movement.reshape(x, merged), flat)


@primitive
def getitem(x: Value, key: Sequence[Any]) -> Value:
    """x[key], with integers, slices, None, an ellipsis and arrays of indices."""
    used = sum(item is not None and item is not Ellipsis for item in key)
    if used > x.ndim or sum(item is Ellipsis for item in key) > 1:
        raise ShapeError(f"{len(key)} indices are too many for the shape {x.shape}")
    is_advanced = any(isinstance(item, Value | list | tuple | np.ndarray) for item in key)
    arrays: dict[int, Value] = {}
    places, axis, skipped = [], 0, x.ndim - used
    for place, item in enumerate(key):
        if item is Ellipsis:
            axis += skipped
        elif item is None:
            x = movement.reshape(x, (*x.shape[:axis], 1, *x.shape[axis:]))
            axis += 1
        elif isinstance(item, slice):
            x = slice_axis(x, axis, item.start, item.stop, 1 if item.step is None else item.step)
            axis += 1
        elif is_advanced:
            arrays[axis] = as_value(item)
            places.append(place)
            axis += 1
        elif type(item) in (int, SymbolicSize) and -x.shape[axis] <= item < x.shape[axis]:
            row = movement.narrow(x, axis, item + x.shape[axis] if item < 0 else item, 1)
            x = movement.reshape(row, with_axis(x.shape, axis))
        else:
            raise ShapeError(f"{item!r} is no index for an axis of size {x.shape[axis]}")
    if arrays:
        return _take_together(x, arrays, in_place=places[-1] - places[0] == len(places) - 1)
    return x
