"""A program that follows recipes on the device, for weights whose sources are newest there.

It gives the bits that NumPy would, so a result does not depend on where its weights were prepared.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from anydnn.compiler.pipeline import Compilation, compile_graph
from anydnn.compiler.rewrite import downstream, rewrite
from anydnn.compiler.settings import Settings
from anydnn.graph import movement
from anydnn.graph.compute import Cast, Gather, Map, Matmul, Select, cast, elementwise, select
from anydnn.graph.leaves import Stored, constant
from anydnn.graph.movement import Concat, View
from anydnn.graph.node import Node, Value, in_order
from anydnn.graph.trace import Graph
from anydnn.target import Target
from anydnn.tensor.dtype import HALVES, LARGEST, DType, float32, float64, is_float
from anydnn.tensor.layout import Layout

_ARITHMETIC = "add", "subtract", "multiply", "divide", "sqrt", "rsqrt", "negative", "abs"
_EXACT = *_ARITHMETIC, "maximum", "minimum", "equal", "not_equal", "less", "less_equal"


def _is_exact(node: Node) -> bool:
    op = node.op
    if isinstance(op, Map | Select):  # The compiler may store, and so round, a 16-bit value.
        return op.dtype not in HALVES and (isinstance(op, Select) or op.function in _EXACT)
    # The order of a sum in float64 is all but certain to vanish when that is rounded to float32.
    return isinstance(op, View | Concat | Gather | Cast) or op == Matmul(float64)


def suits_the_device(value: Value) -> bool:
    """Its sources there are bare `Stored`s. What follows from the others is left to the host."""
    on_device = downstream(in_order([value]), lambda node: type(node.op) is Stored)
    return all(_is_exact(x.node) for x in on_device if x.operands)


def _saturated(x: Value, dtype: DType) -> Value:
    """As `saturate`."""
    if dtype in HALVES and x.dtype != dtype:
        x = cast(x, float32)
        clipped = elementwise("minimum", elementwise("maximum", x, -LARGEST[dtype]), LARGEST[dtype])
        x = select(elementwise("less", elementwise("abs", x), np.inf), clipped, x)
    return cast(x, dtype)


def _packed(x: Value, layout: Layout) -> Value:
    """As `Layout.pack`. Kernels may read a weight's padding, so its zeros are written too."""
    order, merged, box = layout.as_logical()
    x = movement.pad(x, [(b.start, size - b.stop) for b, size in zip(box, merged, strict=True)])
    x = movement.reshape(x, [layout.physical_shape[axis] for axis in order])
    return movement.permute(x, np.argsort(order).tolist())


def compile_recipes(weights: Sequence[tuple[Value, Layout]], target: Target) -> Compilation:
    """Its outputs are the weights' buffers, in order."""
    on_cpu = target.kind == "cpu"

    def rounded_as_numpy(function: str, *operands: Value) -> Value:
        is_approximate = function in ("divide", "sqrt") and not on_cpu
        return Map(function + "_to_nearest" * is_approximate, float32)(*operands)

    def rule(node: Node, operands: Sequence[Value]) -> Value | None:
        if not (isinstance(op := node.op, Map) and is_float(op.dtype)):
            return None
        if op.function == "multiply":
            # A driver cannot see through this, so it does not fuse the product with a sum.
            product = op(*operands)
            return select(
                elementwise("equal", product, product), product, constant(np.nan, op.dtype)
            )
        apply = rounded_as_numpy if op.dtype == float32 else elementwise
        if op.function == "rsqrt":
            return apply("divide", constant(1, op.dtype), apply("sqrt", *operands))
        return apply(op.function, *operands) if op.function in ("divide", "sqrt") else None

    outputs = (_packed(_saturated(x, layout.dtype), layout) for x, layout in weights)
    graph = rewrite(Graph({str(number): x for number, x in enumerate(outputs)}), rule)
    return compile_graph(graph, Settings(target if on_cpu else target.portable(), chains=False), {})
