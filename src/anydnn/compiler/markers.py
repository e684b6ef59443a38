"""Ops that exist only inside the compiler."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from anydnn.expr.size import Shape, Size
from anydnn.graph.compute import Elementwise, Matmul
from anydnn.graph.leaves import Input
from anydnn.graph.movement import Arrange, At, Concat, Conditions, Unmoved
from anydnn.graph.node import CoreOp, Label, Node, Op, TensorType, Value
from anydnn.program import Recipe
from anydnn.tensor.dtype import Array, DType, float32
from anydnn.tensor.layout import Layout


@dataclass(frozen=True)
class Weight(CoreOp):
    """A tensor that is prepared from constants and variables, and kept until they change."""

    recipe: Recipe
    layout: Layout
    constants: Mapping[str, Array] = field(compare=False)
    """Those that the recipe names by their digests."""
    labels: tuple[Label, ...] = field(compare=False)

    def result_type(self) -> TensorType:
        return self.layout.shape, self.layout.dtype


@dataclass(frozen=True)
class Placed(Arrange):
    """A value that must be written to a particular place."""

    required: bool = True
    loops: frozenset[object] = frozenset()
    """The loops on each of whose steps it is written, even if it does not change."""

    def enclosing_loops(self, inherited: frozenset[object]) -> frozenset[object]:
        return inherited | self.loops


class Delivery(Placed):
    """An output, a next state, or what a loop or branch hands on. It keeps its declared type."""


class Part(Placed):
    """An operand of a concatenation, written straight into the concatenation's buffer."""


@dataclass(frozen=True)
class Patch(CoreOp):
    """A `Replace`'s slice and start. The slice is written there, in a home of the whole's shape."""

    axis: int
    size: Size
    """The whole's, on that axis."""

    def result_type(self, part: Value, start: Value) -> TensorType:
        return part.shape, part.dtype


class Inherited(Input):
    """An input, as the start of the output that extends it. It lies there when the run begins."""


@dataclass(frozen=True)
class Grown(Concat):
    """An output that is an `Inherited` input and then Parts, with `spare` places after them."""

    capacity: str
    """The symbol that counts all its places, in units."""
    unit: int
    spare: Size


def is_written_in_parts(node: Node) -> bool:
    return isinstance(node.op, Concat) and isinstance(node.operands[-1].op, Part)


class KernelEnd(Arrange):
    """A value that takes a kernel of its own, which can write it, and an epilogue, anywhere."""


@dataclass(frozen=True)
class Blanked(Unmoved):
    """Zeros in place of each line's elements from `length` on. Unlike padding, those exist, so a
    kernel may load whole vectors across them."""

    length: int

    def evaluate(self, x: Array) -> Array:
        return np.where(np.arange(x.shape[-1]) < self.length, x, 0)

    def conditions(self, at: At, shape: Shape) -> Conditions:
        return (self.length - 1 - at[-1],)


@dataclass(frozen=True)
class Redone(CoreOp):
    """A sum of products that was computed by a shortcut, and then its two factors. They broadcast
    to the sum's axes, followed by those that are summed. Each element that came out NaN or infinite
    is summed again, term by term."""

    def result_type(self, total: Value, a: Value, b: Value) -> TensorType:
        return total.shape, total.dtype

    def evaluate(self, total: Array, a: Array, b: Array) -> Array:
        again = (a * b).sum(tuple(range(total.ndim, a.ndim)), total.dtype)
        return np.where(np.isfinite(total), total, again)


class RoundedProduct(Matmul):
    """Its float32 factors have been rounded to TF32."""


class TwoProducts(Matmul):
    """a @ b + c @ d, as one product along both inner axes."""

    def result_type(self, a: Value, b: Value, *others: Value) -> TensorType:
        return super().result_type(a, b)

    def evaluate(self, a: Array, b: Array, *others: Array) -> Array:
        return np.asarray(super().evaluate(a, b) + super().evaluate(*others))


@dataclass(frozen=True)
class Later(Elementwise):
    """The first operand, for use no sooner than in the kernel that computes the second."""

    def result_type(self, x: Value, awaited: Value) -> TensorType:
        return x.shape, x.dtype

    def evaluate(self, x: Array, awaited: Array) -> Array:
        return x


@dataclass(frozen=True)
class Recomputed(CoreOp):
    """A matrix product that is never stored: each `Attend` that needs it computes it again."""

    dtype: DType

    def result_type(self, a: Value, b: Value) -> TensorType:
        return (a.shape[0], a.shape[1], b.shape[2]), self.dtype


@dataclass(frozen=True)
class Attend(Op):
    """scores @ values, where the scores are an elementwise function of `Recomputed` products.

    With `softmax` the scores are normalised along each row first, and multiplied by a further
    matrix if there is one. Each row's maximum and sum are then further results. A further vector
    has a length for each of the batch: from there on, scores must be -inf and no value is read.
    """

    dtype: DType
    transposed: bool = False
    softmax: bool = False
    zeroes_nan_rows: bool = False

    def result_types(self, *operands: Value) -> Sequence[TensorType]:
        scores, values = operands[:2]
        rows = scores.shape[0], scores.shape[1 + self.transposed]
        statistics = [((*rows, 1), float32)] * (2 * self.softmax)
        return [((*rows, values.shape[2]), self.dtype), *statistics]
