"""Matrices that are quantised in blocks, and stay packed on the device.

A row's codes fill 32-bit words, and the words of 16 neighbouring rows lie side by side. A product
with the transpose thus reads one unbroken stream, with a vector's lanes on its outputs. No count of
rows and no device decides that layout, so every program of a model shares one copy.
"""

from __future__ import annotations

import numpy as np

from anydnn.expr.size import Size, ceil_divide, same
from anydnn.graph import movement
from anydnn.graph.compute import Bitcast, Map, Words, cast, select, widen
from anydnn.graph.leaves import Iota, constant
from anydnn.graph.node import Value
from anydnn.ops.shapes import flatten, repeat, swapaxes
from anydnn.tensor.dtype import DType, computed_as, float32, is_float
from anydnn.tensor.layout import Format

PANEL_ROWS = 16
_WORD = np.dtype(np.uint32)


def _in_groups(x: Value, axis: int, size: int) -> Value:
    """Splits the axis, which counts from the end. Zeros fill the last group."""
    groups = ceil_divide(x.shape[axis], size)
    x = movement.pad_axis(x, x.ndim + axis, 0, groups * size - x.shape[axis])
    return x.reshape(*x.shape[:axis], groups, size, *x.shape[x.ndim + axis + 1 :])


def _first(x: Value, axis: int, size: Size) -> Value:
    return movement.narrow(x, x.ndim + axis, 0, size)


def joined(fields: Value, bits: int, dtype: DType) -> Value:
    """Neighbours on the last axis, of so many bits each, as wider numbers. The first is lowest."""
    parts = _in_groups(fields, -1, count := 8 * dtype.itemsize // bits)
    whole = cast(parts[..., 0], dtype)
    for place in range(1, count):
        whole = whole | (cast(parts[..., place], dtype) << place * bits)
    return whole


def in_panels(x: Value) -> Value:
    """x (..., rows, length) itself. Nothing is folded into it, and it lies in panels of rows."""
    panels = swapaxes(_in_groups(x, -2, PANEL_ROWS), -1, -2)
    kept = movement.Packed()(movement.Arrange(Format.row_major(panels.ndim))(panels))
    return _first(flatten(swapaxes(kept, -1, -2), -3, -2), -2, x.shape[-2])


def _words(packed: Value, bits: int, length: Size) -> tuple[Value, Value]:
    """For each of a row's fields: its word, and its place there."""
    words, per_word = in_panels(Words()(_in_groups(packed, -1, 4))), 32 // bits
    places = movement.broadcast(Iota(per_word, _WORD)(), (words.shape[-1], per_word))
    return _first(repeat(words, per_word, -1), -1, length), _first(flatten(places), -1, length)


def dequantized(
    codes: Value,
    scales: Value,
    zero_points: Value | int,
    bits: int,
    blocks: int | Value,
    length: Size,
    dtype: DType,
) -> Value:
    """(code - zero point) * scale, as (..., rows, length). Whatever reads it decodes it.

    `codes` are bytes (..., rows, any), of unsigned fields with the lowest first. `scales` are
    (..., rows, blocks). Zero points are floats of that shape, bytes like the codes, or one number.
    `blocks` is the length of a block, or else gives each column's block.
    """

    def per_column(x: Value) -> Value:
        if isinstance(blocks, Value):
            return x[..., blocks]
        return x if same(x.shape[-1], 1) else _first(repeat(x, blocks, -1), -1, length)

    offsets = None
    if isinstance(zero_points, int):
        zeros = constant(zero_points, _WORD)
    elif is_float(zero_points.dtype):
        zeros, offsets = constant(0, _WORD), per_column(in_panels(zero_points))
    else:
        words, places = _words(zero_points, bits, scales.shape[-1])
        zeros = per_column((words >> places * bits) & (1 << bits) - 1)
    fields = Map(f"field{bits}", _WORD)(*_words(codes, bits, length), zeros)
    centred = Bitcast(_WORD, float32)(fields)
    centred = centred if offsets is None else centred - widen(offsets)
    # Unlike a cast, this leaves a 16-bit weight unrounded on its way to a product.
    operands = centred, per_column(in_panels(scales))
    return Map("multiply", dtype)(*(cast(x, computed_as(dtype)) for x in operands))


def from_float4(codes: Value, scales: Value, factors: Value, dtype: DType) -> Value:
    """As `dequantized`, for codes that are floats of a sign, two bits of exponent and one more.

    Each matrix has one of the `factors` besides, and the scales' blocks fill its rows.
    """
    length = 2 * codes.shape[-1]
    words, places = _words(codes, 4, length)
    fields = words >> places * 4
    # Read as normal numbers, the two least codes would be 0.5 and 0.75, not 0 and 0.5.
    normal = Bitcast(_WORD, float32)(((fields & 7) << 22) + (126 << 23))
    sizes = Bitcast(float32, _WORD)(select(normal < 1, normal * 2 - 1, normal))
    numbers = Bitcast(_WORD, float32)(sizes | (fields & 8) << 28)
    steps = widen(in_panels(scales)) * widen(factors)[..., None, None]
    return Map("multiply", dtype)(numbers, repeat(steps, length // scales.shape[-1], -1))
