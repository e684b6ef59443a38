"""Making, viewing and joining tensors."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from anydnn import ops
from anydnn.errors import UnsupportedError
from anydnn.expr import size as sizes
from anydnn.expr.size import Size, same, same_shape
from anydnn.graph import compute, movement
from anydnn.graph.autodiff import pull_back
from anydnn.graph.node import Value, normalize_axis
from anydnn.graph.operators import slice_axis
from anydnn.ops.borders import PadMode
from anydnn.ops.shapes import normalize_axes, positions
from anydnn.tensor import dtype as dtypes
from anydnn.tensor.dtype import DType
from anydnn.torch.converters.registry import converts, number
from anydnn.torch.sizes import example_of, memory_order

Sizes = Sequence[Size]

_LAST = 2**63 - 1
"""How PyTorch writes the open end of a slice."""

converts("alias", "clone", "detach", "lift_fresh_copy", "_to_copy")(lambda x: x)
converts("convert_element_type", namespace="prims")(lambda x, _: x)
converts("copy")(lambda x, source, _: ops.broadcast(source, x.shape))
converts("view")(ops.reshape)
converts("permute")(ops.transpose)
converts("unsqueeze")(ops.expand_dims)
converts("flip")(ops.flip)
converts("repeat")(ops.tile)


@converts("full")
def _full(shape: Sizes, value: Any, *, dtype: DType) -> Value:
    return ops.broadcast(number(value, dtype), shape)


@converts("full_like", "fill.Scalar")
def _full_like(x: Value, value: Any, *, dtype: DType) -> Value:
    return _full(x.shape, value, dtype=dtype)


@converts("scalar_tensor")
def _scalar(value: Any, *, dtype: DType) -> Value:
    return number(value, dtype)


@converts("empty.memory_format", "empty_strided", "empty_permuted")
def _empty(shape: Sizes, *_: Any, dtype: DType) -> Value:
    return ops.zeros(shape, dtype)


@converts("new_empty_strided")
def _new_empty(_: Value, shape: Sizes, strides: Any, *, dtype: DType) -> Value:
    return ops.zeros(shape, dtype)


@converts("iota", namespace="prims")
def _iota(length: Size, *, start: Size, step: Size, requires_grad: bool) -> Value:
    return ops.arange(length) * step + start


@converts("arange.start_step")
def _arange(start: Any, stop: Any, step: Any, *, dtype: DType) -> Value:
    return ops.arange(start, stop, step, dtype)


@converts("expand")
def _expand(x: Value, shape: Sizes) -> Value:
    kept = (x.shape[axis] if same(n, -1) else n for axis, n in enumerate(shape, -len(shape)))
    return ops.broadcast(x, list(kept))


@converts("squeeze.dim", "squeeze.dims")
def _squeeze(x: Value, dims: Any) -> Value:
    axes = normalize_axes(dims, x.ndim) if x.ndim else []
    return ops.squeeze(x, [axis for axis in axes if x.shape[axis] == 1])


@converts("slice.Tensor")
def _slice(x: Value, dim: int, start: Size | None, stop: Size | None, step: Size) -> Value:
    stop = None if stop is None or same(stop, _LAST) else stop
    return slice_axis(x, normalize_axis(dim, x.ndim), start, stop, int(step))


@converts("select.int")
def _select(x: Value, dim: int, index: Size) -> Value:
    return x[(*[slice(None)] * normalize_axis(dim, x.ndim), index)]


@converts("split_with_sizes")
def _split(x: Value, lengths: Sizes, dim: int) -> list[Value]:
    return movement.split(x, normalize_axis(dim, x.ndim), lengths)


def _ending_in(x: Value, first: int, second: int) -> list[int]:
    axes = normalize_axes([first, second], x.ndim)
    return [*(axis for axis in range(x.ndim) if axis not in axes), *axes]


@converts("diagonal_scatter")
def _diagonal_scatter(x: Value, source: Value, offset: int, first: int, second: int) -> Value:
    if source.size == 0:
        return x
    order = _ending_in(x, first, second)
    x = x.transpose(order)
    rows, columns = ops.arange(x.shape[-2])[:, None], ops.arange(x.shape[-1])
    spread = compute.Gather(source.ndim - 1)(source, ops.minimum(rows, columns))
    return undo_order(order, ops.where(columns - rows == offset, spread, x))


@converts("diagonal")
def _diagonal(x: Value, offset: int, first: int, second: int) -> Value:
    x = x.transpose(_ending_in(x, first, second))
    x = x[..., max(-offset, 0) :, max(offset, 0) :]
    length = sizes.minimum(*x.shape[-2:])
    return movement.narrow(ops.flatten(x, -2), x.ndim - 2, 0, length, int(x.shape[-1]) + 1)


@converts("unfold")
def _unfold(x: Value, dim: int, size: Size, step: Size) -> Value:
    return movement.Window(normalize_axis(dim, x.ndim), size, step)(x)


def _addresses(x: Value, shape: Sizes, strides: Sizes, offset: Size | None, traced: Any) -> Value:
    """Where the elements of a strided view lie in x's own memory, which must have no gaps."""
    step = 1
    for axis in reversed(memory_order(traced)):
        size = example_of(traced.shape[axis])
        if size != 1 and example_of(traced.stride(axis)) != step:
            raise UnsupportedError("its operand has gaps in memory")
        step *= size
    start = traced.storage_offset()
    if offset is not None and not isinstance(start, int):
        raise UnsupportedError("its operand starts at a changing place in memory")
    first = 0 if offset is None else offset - start
    if first < 0 or first + sum((n - 1) * s for n, s in zip(shape, strides, strict=True)) >= x.size:
        raise UnsupportedError("it reaches beyond its operand")
    addresses = ops.full(shape, first, dtypes.int64)
    for axis, stride in enumerate(strides):
        addresses += positions(addresses, axis) * stride
    return addresses


@converts("as_strided")
def _as_strided(
    x: Value, shape: Sizes, strides: Sizes, offset: Size | None, *, traced: Any
) -> Value:
    memory = ops.flatten(x.transpose(memory_order(traced)))
    return compute.Gather(0)(memory, _addresses(x, shape, strides, offset, traced))


@converts("as_strided_scatter")
def _as_strided_scatter(
    x: Value, source: Value, shape: Sizes, strides: Sizes, offset: Size | None, *, traced: Any
) -> Value:
    order = memory_order(traced)
    addresses = ops.flatten(_addresses(x, shape, strides, offset, traced))
    memory = ops.scatter(ops.flatten(x.transpose(order)), addresses, ops.flatten(source))
    return undo_order(order, memory.reshape([x.shape[axis] for axis in order]))


def undo_order(order: Sequence[int], x: Value) -> Value:
    return x.transpose([order.index(axis) for axis in range(x.ndim)])


@converts("cat")
def _concatenate(parts: Sequence[Value], dim: int, *, dtype: DType) -> Value:
    """PyTorch passes over an empty vector, whatever the rank of the others."""
    parts = [part for part in parts if not same_shape(part.shape, (0,))] or parts
    return ops.concatenate([compute.cast(part, dtype) for part in parts], dim)


@converts("slice_scatter")
def _slice_scatter(
    x: Value, source: Value, dim: int, start: Size | None, stop: Size | None, step: Size
) -> Value:
    axis = normalize_axis(dim, x.ndim)
    size, length = x.shape[axis], source.shape[axis]
    if length == 0:
        return x
    start = 0 if start is None else sizes.maximum(start + size, 0) if start < 0 else start
    if same(step, 1):
        before, _, after = movement.split(x, axis, [start, length, size - start - length])
        return ops.concatenate([before, compute.cast(source, x.dtype), after], axis)
    offset = positions(x, axis) - start
    is_new = (offset >= 0) & (offset < length * step) & (offset % step == 0)
    return ops.where(is_new, compute.Gather(axis)(source, ops.flatten(offset // step)), x)


@converts("select_scatter")
def _select_scatter(x: Value, source: Value, dim: int, index: Size) -> Value:
    return _slice_scatter(x, ops.expand_dims(source, dim), dim, index, None, 1)


def _pad(mode: PadMode, x: Value, amounts: Sizes, value: Any = 0) -> Value:
    """The amounts start at the last axis, and a negative one crops."""
    pairs = list(zip(amounts[::2], amounts[1::2], strict=True))[::-1]
    margins: list[tuple[Size, Size]] = [(0, 0)] * (x.ndim - len(pairs))
    margins += [(sizes.maximum(lower, 0), sizes.maximum(upper, 0)) for lower, upper in pairs]
    y = ops.pad(x, margins, mode, number(value, x.dtype))
    for axis, (lower, upper) in enumerate(pairs, x.ndim - len(pairs)):
        y = movement.narrow(y, axis, sizes.maximum(-lower, 0), x.shape[axis] + lower + upper)
    return y


def _pad_backward(mode: PadMode, grad: Value, x: Value, amounts: Sizes) -> Value:
    return pull_back(lambda x: _pad(mode, x, amounts), [x], grad)[0]


converts("constant_pad_nd")(partial(_pad, "constant"))
_PADDINGS: dict[str, PadMode] = {"reflection": "reflect", "replication": "edge"}
for _name, _mode in _PADDINGS.items():
    converts(*(f"{_name}_pad{rank}d" for rank in (1, 2, 3)))(partial(_pad, _mode))
    converts(*(f"{_name}_pad{rank}d_backward" for rank in (1, 2, 3)))(partial(_pad_backward, _mode))
