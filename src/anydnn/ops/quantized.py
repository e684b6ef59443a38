"""Products of 8-bit integers with exact int32 sums, and weights that stay small on the device."""

from __future__ import annotations

from numpy.typing import DTypeLike

from anydnn.errors import ShapeError
from anydnn.expr.size import ceil_divide, count
from anydnn.graph import compute, movement
from anydnn.graph.compute import cast, elementwise, widen
from anydnn.graph.leaves import Constant, Iota, constant
from anydnn.graph.node import Value
from anydnn.graph.operators import multiply_matrices
from anydnn.graph.primitive import primitive, whole_primitive
from anydnn.ops import spatial
from anydnn.ops.borders import pad
from anydnn.ops.channels import one_or_per_channel, per_channel
from anydnn.ops.convolution import checked_geometry, correlate
from anydnn.ops.linear import flat_weights
from anydnn.ops.shapes import flatten
from anydnn.ops.spatial import PerAxis, SpatialPadding
from anydnn.tensor import dtype as dtypes
from anydnn.tensor.dtype import BYTES, int32
from anydnn.tensor.layout import Format


def _require_bytes(**operands: Value) -> None:
    for name, x in operands.items():
        if x.dtype not in BYTES:
            raise ShapeError(f"{name} must be int8 or uint8, not {x.dtype}")


def _zero_point(zero: Value | None) -> Value | None:
    """As int32, or None if it is known to change nothing."""
    if zero is None:
        return None
    if not dtypes.is_integer(zero.dtype):
        raise ShapeError(f"a zero point must be an integer, not {zero.dtype}")
    source = zero
    while isinstance(source.op, movement.Reshape):
        (source,) = source.operands
    is_zero = isinstance(source.op, Constant) and not source.op.array.any()
    return None if is_zero else cast(zero, int32)


@primitive
def integer_matmul(
    a: Value, b: Value, a_zero: Value | None = None, b_zero: Value | None = None
) -> Value:
    """(a - a_zero) @ (b - b_zero) for int8 or uint8 matrices, exactly, as int32.

    The zero points broadcast against the result: one number, or one for each row of a or for each
    column of b.
    """
    _require_bytes(a=a, b=b)
    a_zero, b_zero = _zero_point(a_zero), _zero_point(b_zero)
    y = multiply_matrices(a, b, int32)
    # As the first operand, a correction is computed first, in time for the product's epilogue.
    if a_zero is not None:
        columns = compute.reduce("add", cast(b, int32), [max(b.ndim - 2, 0)])
        columns = columns if b_zero is None else columns - b_zero * a.shape[-1]
        columns = columns if a.ndim > 1 else columns[..., 0, :] if b.ndim > 1 else columns[0]
        y = -a_zero * columns + y
    if b_zero is not None:
        rows = compute.reduce("add", cast(a, int32), [a.ndim - 1])
        y = -b_zero * (rows if b.ndim > 1 else rows[..., 0]) + y
    return y


@primitive
def integer_convolution(
    x: Value,
    weights: Value,
    x_zero: Value | None = None,
    weights_zero: Value | None = None,
    stride: PerAxis = 1,
    padding: SpatialPadding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> Value:
    """The convolution of x - x_zero with weights - weights_zero, exactly, as int32.

    Both are int8 or uint8. `x_zero` is one number, and `weights_zero` one or one for each output.
    """
    _require_bytes(x=x, weights=weights)
    stride, padding, dilation = checked_geometry(x, weights, stride, padding, dilation, groups)
    x_zero, weights_zero = _zero_point(x_zero), _zero_point(weights_zero)
    if x_zero is not None and any(map(any, padding)):
        x = pad(x, [0, 0, *padding], value=cast(x_zero.reshape(()), x.dtype))
        x, padding = spatial.channels_last(x), ((0, 0),) * len(padding)
    y = correlate(x, weights, stride, padding, dilation, groups)
    features, taps = weights.shape[0], count(weights.shape[1:])
    if weights_zero is not None:
        weights_zero = one_or_per_channel("weights_zero", weights_zero, y)
        ones = movement.broadcast(constant(1, weights.dtype), (groups, *weights.shape[1:]))
        windows = correlate(x, ones, stride, padding, dilation, groups)
        repeated = (y.shape[0], groups, features // groups, *y.shape[2:])
        y = y - weights_zero * movement.broadcast(windows[:, :, None], repeated).reshape(y.shape)
    if x_zero is not None:
        sums = compute.reduce("add", cast(weights, int32).reshape(features, taps), [1])
        sums = per_channel("", sums.reshape(features), y)
        y = -x_zero.reshape(()) * (sums if weights_zero is None else sums - weights_zero * taps) + y
    return y


@whole_primitive
def decoded_from(y: Value, codes: Value, scale: Value, zero: Value) -> Value:
    """y itself, which is (codes - zero) * scale. A product may then take the bytes instead."""
    return y


@decoded_from.define_gradient
def _(grad: Value, result: Value, **operands: Value) -> dict[str, Value]:
    return {"y": grad}


def _rescaled(
    sums: Value,
    scale: Value | None,
    bias: Value | None,
    output_scale: Value | None,
    dtype: DTypeLike,
) -> Value:
    if bias is not None and dtypes.is_integer(bias.dtype):
        sums, bias = sums + cast(one_or_per_channel("bias", bias, sums), int32), None
    if scale is None and bias is None and output_scale is None:
        return sums
    y = widen(sums)
    y = y if scale is None else y * widen(one_or_per_channel("scale", scale, y))
    y = y if bias is None else y + widen(one_or_per_channel("bias", bias, y))
    if output_scale is None:
        return y
    steps = elementwise("round", y / widen(one_or_per_channel("output_scale", output_scale, y)))
    return cast(steps, dtypes.as_dtype(dtype))


@primitive
def convolution_int8(
    x: Value,
    weights: Value,
    scale: Value | None = None,
    bias: Value | None = None,
    output_scale: Value | None = None,
    stride: PerAxis = 1,
    padding: SpatialPadding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> Value:
    """Convolves int8 or uint8 tensors with exact int32 sums, and gives sums * scale + bias.

    `scale`, `bias` and `output_scale` have one element or one for each output feature. An integer
    bias joins the sums. With nothing to scale by, the result is int32. With `output_scale` it is
    divided by that, rounded to even and saturated to x's type; otherwise it is float32.
    """
    sums = integer_convolution(x, weights, None, None, stride, padding, dilation, groups)
    return _rescaled(sums, scale, bias, output_scale, x.dtype)


@primitive
def fully_connected_int8(
    x: Value,
    weights: Value,
    scale: Value | None = None,
    bias: Value | None = None,
    output_scale: Value | None = None,
) -> Value:
    """`fully_connected` on int8 or uint8 tensors, scaled as in `convolution_int8`."""
    columns = flat_weights(weights, x).T
    return _rescaled(integer_matmul(flatten(x, 1), columns), scale, bias, output_scale, x.dtype)


@primitive
def keep_packed(x: Value, bits: int = 8) -> Value:
    """x itself: int8 or uint8 weights that the device holds in 8, 4 or 2 bits each.

    Arithmetic on the result is not folded into the weights: a product decodes them as it reads.
    They lie in row-major order, so a product is fastest with its outputs on their last axis. Values
    must fit in `bits`, as signed numbers if x is int8.
    """
    _require_bytes(x=x)
    if bits not in (2, 4, 8) or x.ndim == 0:
        raise ShapeError(f"it packs a tensor into 8, 4 or 2 bits, not {x.shape} into {bits}")
    plain, parts = movement.Arrange(Format.row_major(x.ndim)), 8 // bits
    if parts == 1:
        return movement.Packed()(plain(x))
    # Rows that share a byte lie far apart, so that neighbours still come from neighbouring bytes.
    uint8, (rows, *others) = BYTES[1], x.shape
    share = ceil_divide(rows, parts)
    fields = movement.pad_axis(cast(x, uint8) & (2**bits - 1), 0, 0, parts * share - rows)
    fields = fields.reshape(parts, share, *others)
    packed = sum((fields[n] << n * bits for n in range(1, parts)), fields[0])
    spare = cast(8 - bits - Iota(parts, int32)() * bits, x.dtype).reshape(parts, *[1] * x.ndim)
    stored = compute.Bitcast(uint8, x.dtype)(movement.Packed()(plain(packed)))
    unpacked = (stored << spare) >> 8 - bits
    return movement.narrow(unpacked.reshape(parts * share, *others), 0, 0, rows)
