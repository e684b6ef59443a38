"""What keeps numbers that are not finite out of the weights.

A fault holds back every update of its run, so every gradient has to be checked before the first
update. Most are checked by the kernel that finishes them, and stored until then. One that is
larger than its factors is bounded by those, and computed only afterwards, fused with its update.

The updates need no check of their own while `Optimizer.reach` shows that they cannot overflow.
Otherwise each is computed on trial, by the kernel that checks its gradient.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from functools import reduce

import numpy as np

from anydnn import ops
from anydnn.expr.size import Size, present
from anydnn.graph.compute import Cast, Gather, Matmul, Scatter, cast, require, widen
from anydnn.graph.leaves import as_value, constant, single_number
from anydnn.graph.movement import Arrange, Broadcast, Pad, Permute, Reshape, Window
from anydnn.graph.node import Value
from anydnn.target import Kind
from anydnn.tensor import dtype as dtypes
from anydnn.tensor.dtype import Array, DType
from anydnn.tensor.layout import Format

_ADVICE = "so the step changed nothing; lower the learning rate, or check the data"
LOSS_FAULT = f"the loss is not finite, {_ADVICE}"
GRADIENT_FAULT = f"the gradient is not finite, or too large to be squared, {_ADVICE}"
STATISTIC_FAULT = f"a running statistic is not finite, {_ADVICE}"
UPDATE_FAULT = f"the update is not finite, {_ADVICE}"


def largest_gradient(dtype: DType) -> float:
    """Three times this can still be squared."""
    return 2.0**510 if dtype == dtypes.float64 else 2.0**62


def harmless_change(dtype: DType) -> float:
    """A smaller change is lost in rounding the largest weight, so it overflows none."""
    return 2.0**4 if dtype == dtypes.float16 else 2.0**102


def worth_bounding(kind: Kind) -> int:
    """From this many elements, storing a gradient costs more than the launches that bound it."""
    return 2**21 if kind == "gpu" else 2**16


def stored(x: Value, format: Format) -> Value:
    """Its checks are made where it is computed, and not again by each of its readers."""
    return Arrange(format, required=True)(x)


def stored_if(is_sound: Value, x: Value, format: Format, fault: str) -> Value:
    return stored(x + cast(require(is_sound, fault), x.dtype), format)


@dataclass(frozen=True)
class Factors:
    """Each element of a gradient is a sum of `terms` products, of an element from each value."""

    terms: Size
    values: tuple[Value, ...]

    @staticmethod
    def of(grad: Value) -> Factors | None:
        """If it is a product, or an embedding's scattered rows, and larger than they are."""
        x = behind(grad, (Reshape, Permute, Cast))
        if isinstance(x.op, Matmul):
            found = Factors(x.operands[0].shape[2], tuple(map(_unwindowed, x.operands)))
        elif x.op == Scatter("add") and single_number(behind(x.operands[0], (Broadcast,))) == 0:
            rows = behind(x.operands[2], (Gather,))
            found = Factors(x.operands[2].shape[0], (rows,))
        else:
            return None
        return found if sum(present(x.size) for x in found.values) <= int(grad.size) else None

    def is_sound(self) -> Value:
        peaks = [ops.max(abs(widen(x))) for x in self.values]
        bound = reduce(ops.multiply, peaks) * as_value(self.terms)
        return bound < largest_gradient(bound.dtype)


def behind(x: Value, kinds: tuple[type, ...] = ()) -> Value:
    """Follows first operands through these ops, and through primitives."""
    while isinstance(x.op, kinds) or x.node.expansion:
        x = x.node.expansion[x.position] if x.node.expansion else x.operands[0]
    return x


def _unwindowed(x: Value) -> Value:
    """A convolution's input, whose windows would repeat each element many times."""
    if not isinstance(behind(x, (Reshape, Permute)).op, Window):
        return x
    while True:
        inner = behind(x, (Reshape, Permute))
        if not (isinstance(inner.op, Window) or (isinstance(inner.op, Pad) and inner.op.fill == 0)):
            return x
        x = inner.operands[0]


def stays_finite(old: Value, new: Value) -> Value:
    """Once it is stored as `old` is. A mask's infinities were there before."""
    is_narrowed = old.dtype in dtypes.HALVES and new.dtype != old.dtype
    fits = abs(new) <= dtypes.LARGEST[old.dtype] if is_narrowed else ops.isfinite(new)
    return fits | ~ops.isfinite(old)


def one_after(gradients: Iterable[Value]) -> Value:
    """A 1 that takes a kernel of its own. What it scales cannot fuse into an earlier kernel."""
    largest = max(gradients, key=lambda grad: int(grad.size))
    first = largest.reshape(largest.size)[:1]
    one = ops.where(ops.isnan(first), 0.0, constant(1.0, np.float32))
    return Arrange(Format.row_major(1), required=True)(one).reshape(())


def not_finite(array: Array) -> bytes:
    """The places and the values of its NaNs and infinities, for comparing."""
    places = np.flatnonzero(~np.isfinite(array))
    return places.tobytes() + np.sign(array.flat[places].astype(np.float32)).tobytes()
