"""Codes of a few bits, as onnxruntime's operators hold them in bytes."""

from __future__ import annotations

import numpy as np

from anydnn import ops
from anydnn.errors import ShapeError
from anydnn.graph.node import Value
from anydnn.ops.packed import joined

FIELD_WIDTHS = {2: 2, 4: 4, 8: 8}
_TILE_DEPTH = 64


def split_fields(packed: Value, bits: int) -> Value:
    """The fields of each byte on the last axis, lowest first."""
    shifts = ops.arange(0, 8, bits, dtype=np.uint8)
    return ops.flatten((packed[..., None] >> shifts) & ((1 << bits) - 1), -2)


def joined_fields(fields: Value, bits: int) -> Value:
    return joined(fields, bits, np.dtype(np.uint8))


def from_cutlass_order(
    packed: Value, rows: int, depth: int, bits: int, interleaved: bool = True
) -> Value:
    """Matrices that were shuffled for CUTLASS's kernels, as plain bytes (matrices, rows, any).

    The shuffle only permutes the digits of a code's position. Tiles of 64 codes from neighbouring
    rows are `interleaved` in the order for sm_80, and not in that for sm_90.
    """
    neighbours, word = 16 // bits if interleaved else 1, 32 // bits
    if rows % neighbours or depth % _TILE_DEPTH:
        raise ShapeError(f"prepacked weights cannot be {rows} rows of {depth}")
    tiles = rows // neighbours, depth // _TILE_DEPTH, neighbours
    within_tile = _TILE_DEPTH // (4 * word), 4, 2, word // 2
    shuffled = split_fields(packed, bits).reshape(-1, *tiles, *within_tile)
    ordered = shuffled.transpose([0, 1, 3, 2, 4, 7, 5, 6])
    return joined_fields(ordered.reshape(-1, rows, depth), bits)
