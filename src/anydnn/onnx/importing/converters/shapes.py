"""Operators that make tensors, ask for their shapes or rearrange them."""

from __future__ import annotations

import numpy as np

from anydnn import ops
from anydnn.errors import ModelError, ShapeError
from anydnn.expr import index, size as sizes
from anydnn.expr.size import Size, count, one_if_equal, present, same, unguarded
from anydnn.graph import movement
from anydnn.graph.node import Value, normalize_axis
from anydnn.graph.operators import slice_axis
from anydnn.graph.trace import Trace
from anydnn.onnx.importing.folding import contents, from_sizes
from anydnn.onnx.importing.items import Item, Tensor, numbers_of, tensor_of, typed_as, values_of
from anydnn.onnx.importing.parameters import Floats, Ints, Sizes, as_sizes, read_signed
from anydnn.onnx.reading.tensors import dtype_of
from anydnn.onnx.registry import choose, converts
from anydnn.ops.shapes import normalize_axes
from anydnn.tensor import dtype as dtypes
from anydnn.tensor.dtype import Array

_UNBOUNDED = 1 << 62
# A smaller bound is a shift or a few channels, and a greater one is an exporter's "to the end".
_LEAST_LIMIT, _LEAST_SENTINEL = 8, 1 << 20
_GREATEST_INTEGERS = 2**31 - 1, 2**63 - 1


@converts("Identity")
def identity(x: Item = None) -> Item:
    return x


@converts("Constant")
def constant_(
    *,
    value: Array | None = None,
    sparse_value: Array | None = None,
    value_float: float | None = None,
    value_floats: Floats | None = None,
    value_int: int | None = None,
    value_ints: Ints | None = None,
    value_string: str | None = None,
    value_strings: list[str] | None = None,
) -> Tensor:
    arrays = [array for array in (value, sparse_value) if array is not None]
    arrays += [np.array(x, np.float32) for x in (value_float, value_floats) if x is not None]
    arrays += [np.array(x, np.int64) for x in (value_int, value_ints) if x is not None]
    arrays += [np.array(x, object) for x in (value_string, value_strings) if x is not None]
    if len(arrays) != 1:
        raise ModelError(f"it must have exactly one value, but has {len(arrays)}")
    return tensor_of(arrays[0])


@converts("ConstantOfShape")
def constant_of_shape(shape: Sizes, *, value: Array | None = None) -> Tensor:
    filler = tensor_of(np.zeros((), np.float32) if value is None else value.reshape(()))
    return typed_as(ops.broadcast(numbers_of(filler), shape), filler.dtype)


@converts("EyeLike")
def eye_like(x: Value, *, dtype: int | None = None, k: int = 0) -> Value:
    rows, columns = x.shape
    return ops.eye(rows, columns, k, x.dtype if dtype is None else dtype_of(dtype))


@converts("Range")
def range_(start: Value, limit: Value, delta: Value, *, stash_type: int = 1) -> Value:
    dtype, arrays = start.dtype, [contents(operand) for operand in (start, limit, delta)]
    numbers = [array.item() for array in arrays if array is not None]
    if len(numbers) == 3 and not any(isinstance(n, float) and n % 1 for n in numbers):
        return ops.arange(*(int(n) if isinstance(n, float) else n for n in numbers), dtype=dtype)
    if dtype in dtypes.HALVES:
        start, limit, delta = (x.astype(dtype_of(stash_type)) for x in (start, limit, delta))
    if dtypes.is_float(dtype):  # onnxruntime counts in float64, which a device may lack
        first, last, step = (x.astype(dtypes.float64) for x in (start, limit, delta))
        precise = ops.ceil((last - first) / step)
        steps = ops.ceil((limit - start) / delta) if contents(precise) is None else precise
    else:
        steps = -((start - limit) // delta)
    (length,) = as_sizes(ops.maximum(steps, 0))
    y = ops.arange(length, dtype=start.dtype) * delta.reshape(()) + start.reshape(())
    return y.astype(dtype)


@converts("Shape")
def shape_(x: Item, *, start: int = 0, end: int | None = None) -> Value:
    return from_sizes(values_of(x)[0].shape[start:end])


@converts("Size")
def size_(x: Item) -> Value:
    return from_sizes([values_of(x)[0].size]).reshape(())


@converts("Reshape", moves=True)
def reshape(x: Value, shape: Sizes, *, allowzero: int = 0) -> Value:
    def meant(axis: int, size: Size) -> Size:
        # Where copying a size would change nothing, there is no need to ask whether it is zero.
        is_copy = not allowzero and axis < x.ndim and (same(size, x.shape[axis]) or size == 0)
        return x.shape[axis] if is_copy else size

    return x.reshape([meant(axis, size) for axis, size in enumerate(shape)])


@converts("Flatten", moves=True)
def flatten(x: Value, *, axis: int = 1) -> Value:
    axis = axis if axis == x.ndim else normalize_axis(axis, x.ndim)
    return x.reshape(count(x.shape[:axis]), count(x.shape[axis:]))


@converts("Squeeze", moves=True)
def squeeze(x: Value, axes: Ints | None = None) -> Value:
    return ops.squeeze(x, axes or None)


@converts("Unsqueeze", moves=True)
def unsqueeze(x: Value, axes: Ints) -> Value:
    return ops.expand_dims(x, axes)


@converts("Transpose", moves=True)
def transpose(x: Value, *, perm: Ints | None = None) -> Value:
    if perm is not None and len(perm) != x.ndim:
        raise ShapeError(f"the order {perm} must name each axis of {x.shape} once")
    return ops.transpose(x, perm)


@converts("Expand", moves=True)
def expand(x: Value, shape: Sizes) -> Value:
    return ops.broadcast(x, movement.broadcast_shapes(x.shape, tuple(shape)))


@converts("Tile", moves=True)
def tile(x: Value, repeats: Sizes) -> Value:
    if len(repeats) != x.ndim:
        raise ShapeError(f"the repeats {repeats} must have a number for each axis of {x.shape}")
    return ops.tile(x, repeats)


@converts("Concat", moves=True)
def concat(*parts: Value, axis: int) -> Value:
    return ops.concatenate(parts, axis)


def split_into(x: Value, lengths: Sizes, axis: int) -> list[Value]:
    starts = sizes.running_totals(lengths)
    if any(length < 0 for length in lengths) or starts[-1] != x.shape[axis]:
        raise ShapeError(f"the lengths {lengths} must add up to axis {axis} of {x.shape}")
    return [movement.narrow(x, axis, *part) for part in zip(starts, lengths, strict=False)]


@converts("Split", moves=True)
def split_(
    x: Value, split: Sizes | None = None, *, axis: int = 0, num_outputs: int = 0, outputs: int
) -> tuple[Value, ...]:
    if num_outputs not in (0, outputs):
        raise ModelError(f"num_outputs is {num_outputs}, but it has {outputs} outputs")
    axis = normalize_axis(axis, x.ndim)
    if not split:
        size, length = x.shape[axis], sizes.ceil_divide(x.shape[axis], outputs)
        split = [*[length] * (outputs - 1), size - length * (outputs - 1)]
    return tuple(split_into(x, split, axis))


def _bounds(starts: Value | Ints, ends: Value | Ints) -> tuple[Sizes, Sizes, bool]:
    """As sizes, and whether any comes from data. The host waits once for both."""
    readers = Trace.current().weight_readers
    unknown = [x for x in (starts, ends) if isinstance(x, Value) and contents(x, readers) is None]
    read = read_signed(ops.concatenate([ops.flatten(x) for x in unknown])) if unknown else []

    def sizes_of(given: Value | Ints) -> Sizes:
        if any(given is x for x in unknown):
            return [read.pop(0) for _ in range(given.size)]  # type: ignore[union-attr]
        return as_sizes(given) if isinstance(given, Value) else list(given)

    return sizes_of(starts), sizes_of(ends), bool(unknown)


def _may_be_clamped(bound: Size, size: Size) -> bool:
    """Otherwise a guard says that it never is, which keeps the sizes after it simple."""
    if isinstance(bound, int):
        is_limit = abs(bound) >= _LEAST_LIMIT or abs(bound) > present(size)
        return is_limit and abs(bound) < _LEAST_SENTINEL and not isinstance(size, int)
    return abs(present(bound)) > present(size)


def _clamped_in_each_run(x: Value, axis: int, start: Size, end: Size, step: int) -> Value:
    size = x.shape[axis]
    last = size if step > 0 else size - 1

    def clamp(bound: Size, first: int) -> Size:
        if isinstance(bound, int) and abs(bound) >= _UNBOUNDED:
            return last if bound > 0 else unguarded(index.minimum, first, last)
        wrapped = bound + size * unguarded(index.one_if_positive, -bound)
        return unguarded(index.minimum, unguarded(index.maximum, wrapped, first), last)

    start, stop = clamp(start, 0), clamp(end, 0 if step > 0 else -1)
    if step < 0:
        stop -= (stop + 1) * sum(one_if_equal(end, greatest) for greatest in _GREATEST_INTEGERS)
    length = sizes.ceil_divide(stop - start if step > 0 else start - stop, abs(step))
    return movement.narrow(x, axis, start, unguarded(index.maximum, length, 0), step)


@converts("Slice", moves=True)
def slice_(
    x: Value,
    starts: Value | Ints,
    ends: Value | Ints,
    axes: Ints | None = None,
    steps: Ints | None = None,
) -> Value:
    firsts, lasts, is_from_data = _bounds(starts, ends)
    chosen = normalize_axes(range(len(firsts)) if axes is None else axes, x.ndim)
    for axis, start, end, step in zip(
        chosen, firsts, lasts, steps or [1] * len(firsts), strict=True
    ):
        size = x.shape[axis]
        is_read = is_from_data and not (isinstance(start, int) and isinstance(end, int))
        if step and (is_read or _may_be_clamped(start, size) or _may_be_clamped(end, size)):
            x = _clamped_in_each_run(x, axis, start, end, step)
            continue
        if step < 0 and start < -x.shape[axis]:
            start = 0  # Python would give nothing here
        is_open = isinstance(end, int) and (end if step > 0 else -end) >= _UNBOUNDED
        # To onnxruntime these mean "to the end" in either direction.
        is_open |= step < 0 and any(same(end, greatest) for greatest in _GREATEST_INTEGERS)
        x = slice_axis(x, axis, start, None if is_open else end, step)
    return x


@converts("Pad", moves=True)
def pad(
    x: Value,
    pads: Sizes,
    value: Value | None = None,
    axes: Ints | None = None,
    *,
    mode: str = "constant",
) -> Value:
    chosen = normalize_axes(axes, x.ndim)
    if len(pads) != 2 * len(chosen):
        raise ShapeError(f"the pads {pads} must have two numbers for each of {len(chosen)} axes")
    margins: list[tuple[Size, Size]] = [(0, 0)] * x.ndim
    crops = []
    for axis, lower, upper in zip(chosen, pads, pads[len(chosen) :], strict=False):
        margins[axis] = sizes.maximum(lower, 0), sizes.maximum(upper, 0)
        crops.append((axis, margins[axis][0] - lower, margins[axis][1] - upper))

    def cropped(x: Value) -> Value:
        for axis, lower, upper in crops:
            if x.shape[axis] < lower + upper:
                raise ShapeError(f"the pads {pads} remove more than there is of {x.shape}")
            x = movement.narrow(x, axis, lower, x.shape[axis] - lower - upper)
        return x

    if mode != "constant":  # what is copied into a margin comes from what the crop leaves
        return ops.pad(cropped(x), margins, mode)
    return cropped(ops.pad(x, margins, value=0 if value is None else value.reshape(())))


@converts("CenterCropPad", moves=True)
def center_crop_pad(x: Value, shape: Sizes, *, axes: Ints | None = None) -> Value:
    for axis, size in zip(normalize_axes(axes, x.ndim), shape, strict=True):
        excess = x.shape[axis] - size
        if excess >= 0:
            x = movement.narrow(x, axis, excess // 2, size)
        else:
            x = movement.pad_axis(x, axis, -excess // 2, -excess - -excess // 2)
    return x


@converts("Trilu", moves=True)
def trilu(x: Value, k: Value | None = None, *, upper: int = 1) -> Value:
    return (ops.triu if upper else ops.tril)(x, 0 if k is None else k.reshape(()))


@converts("DepthToSpace", moves=True)
def depth_to_space(x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    batch, features, height, width = x.shape
    depth = features // blocksize**2
    parts, order = [depth, blocksize, blocksize], [0, 1, 4, 2, 5, 3]
    if choose("mode", mode, {"DCR": True, "CRD": False}):
        parts, order = parts[::-1], [0, 3, 4, 1, 5, 2]
    blocks = x.reshape(batch, *parts, height, width).transpose(order)
    return blocks.reshape(batch, depth, height * blocksize, width * blocksize)


@converts("SpaceToDepth", moves=True)
def space_to_depth(x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    batch, depth, height, width = x.shape
    rows, columns = height // blocksize, width // blocksize
    order = choose("mode", mode, {"DCR": (0, 3, 5, 1, 2, 4), "CRD": (0, 1, 3, 5, 2, 4)})
    blocks = x.reshape(batch, depth, rows, blocksize, columns, blocksize).transpose(order)
    return blocks.reshape(batch, depth * blocksize**2, rows, columns)
