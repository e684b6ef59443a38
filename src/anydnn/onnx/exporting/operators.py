"""ONNX's operators as nodes of a graph, so that translations can mix them with ordinary ops."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from anydnn.expr.size import Size
from anydnn.graph.leaves import SizeValue, constant
from anydnn.graph.node import CoreOp, Node, Op, TensorType, Value
from anydnn.onnx.reading.tensors import code_of
from anydnn.tensor import dtype as dtypes
from anydnn.tensor.dtype import DType

OPSET, IR_VERSION = 20, 9


@dataclass(frozen=True, eq=False)
class Operator(Op):
    type: str
    attributes: dict[str, Any]
    present: tuple[bool, ...]
    """Which of its inputs are given."""


@dataclass(frozen=True)
class Retyped(CoreOp):
    """A change between floats that need not round. It becomes a Cast only where one is needed."""

    dtype: DType

    def result_type(self, x: Value) -> TensorType:
        return x.shape, self.dtype


def operators(
    type: str, inputs: Sequence[Value | None], results: Sequence[TensorType], **attributes: Any
) -> tuple[Value, ...]:
    op = Operator(type, attributes, tuple(x is not None for x in inputs))
    return Node(op, [x for x in inputs if x is not None], results).results


def operator(
    type: str,
    inputs: Sequence[Value | None],
    shape: Sequence[Size],
    dtype: DType | None = None,
    **attributes: Any,
) -> Value:
    """An operator with one result, by default of its first input's type."""
    first = next(x for x in inputs if x is not None)
    result = (tuple(shape), first.dtype if dtype is None else dtype)
    return operators(type, inputs, [result], **attributes)[0]


def retyped(x: Value, dtype: DType) -> Value:
    if x.dtype == dtype:
        return x
    if dtypes.is_float(x.dtype) and dtypes.is_float(dtype):
        return Retyped(dtype)(x)
    return converted(x, dtype)


def converted(x: Value, dtype: DType) -> Value:
    return operator("Cast", [x], x.shape, dtype, to=code_of(dtype))


def working_type(*operands: Value) -> DType:
    """The type to compute in. Runtimes have few kernels for narrow integers and for bfloat16."""
    dtype = operands[0].dtype
    if dtypes.is_float(dtype):
        is_half = all(x.dtype == dtypes.float16 for x in operands)
        return dtype if is_half else dtypes.computed_as(dtype)
    return dtype if dtype == np.uint64 else np.promote_types(dtype, dtypes.int32)


def vector(sizes: Sequence[Size]) -> Value:
    if all(isinstance(size, int) for size in sizes):
        return constant(sizes, dtypes.int64)
    parts = [
        vector([size])
        if isinstance(size, int)
        else operator("Unsqueeze", [SizeValue(size)(), vector([0])], (1,))
        for size in sizes
    ]
    return operator("Concat", parts, (len(parts),), axis=0) if len(parts) > 1 else parts[0]


def scalar(size: Size) -> Value:
    return constant(size, dtypes.int64) if isinstance(size, int) else SizeValue(size)()


def sides(padding: Sequence[tuple[Size, Size]]) -> list[Size]:
    """ONNX lists all the lower sides, and then all the upper."""
    return [*(lower for lower, _ in padding), *(upper for _, upper in padding)]
