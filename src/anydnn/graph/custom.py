"""The core op behind a user's own kernel."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import field
from typing import Any

import numpy as np

from anydnn.errors import ShapeError, UnsupportedError
from anydnn.expr.size import Shape
from anydnn.graph.node import Node, Op, TensorType, Value
from anydnn.records import record
from anydnn.tensor.dtype import Array
from anydnn.tensor.layout import Layout


@record
class Custom(Op):
    """The compiler sees nothing of it but the layouts that it reads and writes."""

    source: str
    entry: str
    options: str
    inputs: tuple[Layout, ...]
    outputs: tuple[Layout, ...]
    arguments: tuple[int, ...]
    """Each of the kernel's arguments, as a position among the inputs and then the outputs."""
    global_size: Shape
    local_size: tuple[int, ...] | None
    gradient: Callable[..., Any] | None = field(compare=False)
    reference: Callable[..., Any] | None = field(compare=False)

    def __repr__(self) -> str:
        return f"Custom({self.entry})"

    def result_types(self, *operands: Value) -> Sequence[TensorType]:
        return [(layout.shape, layout.dtype) for layout in self.outputs]

    def evaluate_all(self, node: Node, *arrays: Array) -> Sequence[Array]:
        if self.reference is None:
            raise UnsupportedError(f"{node.label} needs an OpenCL device, or else `reference=`")
        found = self.reference(*arrays)
        results = [np.asarray(x) for x in (found if isinstance(found, tuple | list) else [found])]
        given, wanted = [x.shape for x in results], [layout.shape for layout in self.outputs]
        if given != wanted:
            raise ShapeError(f"{node.label}: `reference` gave the shapes {given}, not {wanted}")
        return results

    def gradients(self, node: Node, grads: Sequence[Value]) -> Sequence[Value | None]:
        if self.gradient is None:
            raise UnsupportedError(f"{node.label} has no gradient; give it one with `gradient=`")
        is_single = len(grads) == 1
        found = self.gradient(
            *((grads[0], node.results[0]) if is_single else (grads, node.results)), *node.operands
        )
        found = list(found) if isinstance(found, tuple | list) else [found]
        wanted = [x.shape for x in node.operands]
        if len(found) != len(wanted) or not all(
            g is None or (isinstance(g, Value) and g.shape == shape)
            for g, shape in zip(found, wanted, strict=True)
        ):
            raise ShapeError(
                f"{node.label}: `gradient` must give None or a value for each input, "
                f"of the shapes {wanted}; got {found}"
            )
        return found
