"""What the attention kernels serve, and in what form they are best given it."""

from __future__ import annotations

import math
from collections.abc import Sequence

from anydnn.compiler.markers import Attend, Recomputed
from anydnn.compiler.rewrite import base_of, is_map, through_views
from anydnn.expr.size import Size, same, same_shape
from anydnn.graph import movement
from anydnn.graph.compute import Map
from anydnn.graph.movement import Broadcast, Permute, Reshape
from anydnn.graph.node import Value
from anydnn.ops.elementwise import where
from anydnn.tensor.dtype import HALVES, DType, float32

_MOST_DEPTH = 256


def is_served(depth: Size, dtype: DType) -> bool:
    return isinstance(depth, int) and depth <= _MOST_DEPTH and dtype in (float32, *HALVES)


def with_nan_rows(product: Value, total: Value, rows: Value) -> Value:
    """Undoes `zeroes_nan_rows` for these rows. The others stay products of zeros with the values,
    which are NaN where a value is not finite."""
    return where(rows & ~(total > 0), math.nan, product)


def without_scales(
    op: Attend | Recomputed, operands: Sequence[Value], which: Sequence[int]
) -> Sequence[Value]:
    """The op, with single numbers that scale these operands applied to its first result instead."""
    operands, scales = list(operands), []
    for position in which:
        x = base_of(operands[position], Reshape | Permute | Broadcast)
        if is_map(x.op, "multiply", "divide") and same(x.operands[1].size, 1):
            unscaled, number = x.operands
            if unscaled.dtype == x.dtype and same_shape(unscaled.shape, x.shape):
                scales.append((Map(x.op.function, op.dtype), movement.reshape(number, ())))
                operands[position] = through_views(operands[position], unscaled)
    first, *others = op.apply(*operands)
    for scaling, number in scales:
        first = scaling(first, number)
    return [first, *others]
