"""Learns, in the middle of tracing, a size that depends on the data at hand.

The device can tell only once all that leads up to that size has been compiled, and a graph may ask
many times. So NumPy answers wherever that is less work.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from anydnn.errors import DeviceError
from anydnn.expr.size import present
from anydnn.graph.compute import Matmul
from anydnn.graph.control import Loop
from anydnn.graph.custom import Custom
from anydnn.graph.evaluate import Contents, evaluate
from anydnn.graph.node import Node, Value, in_order
from anydnn.graph.trace import Graph
from anydnn.network.run import Run
from anydnn.tensor import dtype as dtypes
from anydnn.tensor.dtype import Array

_SHAPE_ARITHMETIC = 4096
"""Tensors of no more elements are never worth a program."""
_LARGEST_ON_HOST, _KEPT = 1 << 24, 1 << 18
# Times, in elements that NumPy goes through meanwhile.
_COMPILING_A_NODE, _EVALUATING_A_NODE, _MULTIPLY_ADD = 1 << 17, 1 << 13, 1 / 16


@dataclass
class Measure:
    contents: Contents
    run: Callable[[Graph], Run | str]
    """On the device. It gives the guard that failed, if one does."""
    may_use_numpy: bool
    must_use_numpy: bool
    used_numpy: bool = False
    used_device: bool = False
    _products: dict[Value, Array] = field(default_factory=dict)
    """The next size mostly depends on them too."""

    @property
    def may_disagree(self) -> bool:
        """The last bits of NumPy's floats need not be the device's, and so nor need its sizes."""
        return self.used_numpy and self.used_device

    def __call__(self, graph: Graph) -> Array:
        from anydnn.compiler.passes.widening import computed_wide

        with graph.scope.forgetting_guards():
            if self.must_use_numpy or (self.may_use_numpy and _suits_numpy(graph)):
                self.used_numpy = True
                return self._evaluated(*computed_wide(graph).outputs.values())
            self.used_device = True
            if isinstance(run := self.run(graph), str):
                raise DeviceError(f"two runs on the same inputs gave different sizes: {run}")
        return run.outputs.popitem()[1].numpy()

    def _evaluated(self, value: Value) -> Array:
        nodes = in_order([value], lambda node: node.expansion or node.op.eager_operands(node))
        products = (node.results[0] for node in nodes if isinstance(node.op, Matmul))
        kept = [x for x in products if x.dtype not in dtypes.HALVES and present(x.size) <= _KEPT]
        result, *arrays = evaluate([value, *kept], self.contents, self._products)
        self._products.update(zip(kept, arrays, strict=True))
        return result


def _suits_numpy(graph: Graph) -> bool:
    from anydnn.compiler.delicacy import has_halves

    nodes = in_order(graph.outputs.values(), lambda node: node.expansion or node.operands)
    # Only the compiler knows where it rounds to 16 bits.
    if has_halves(nodes) or any(isinstance(node.op, Custom) for node in nodes):
        return False
    nodes = [node for node in nodes if not node.expansion]
    sizes = [sum(present(x.size) for x in node.results) for node in nodes]
    counts = [present(node.op.count) for node in nodes if isinstance(node.op, Loop)]
    if max(*sizes, *counts, 0) <= _SHAPE_ARITHMETIC:
        return True
    return max(sizes) <= _LARGEST_ON_HOST and _work(nodes, sizes) <= _COMPILING_A_NODE * len(nodes)


def _work(nodes: Sequence[Node], sizes: Sequence[int]) -> float:
    steps = {node.op.loop: present(node.op.count) for node in nodes if isinstance(node.op, Loop)}
    work = 0.0
    for node, size in zip(nodes, sizes, strict=True):
        once: float = _EVALUATING_A_NODE + size
        if isinstance(node.op, Matmul):  # NumPy has no fast product of integers.
            each = _MULTIPLY_ADD if dtypes.is_float(node.op.dtype) else 1
            once += size * present(node.operands[0].shape[2]) * each
        # A loop that is still being traced has no count yet.
        work += once * math.prod(steps.get(loop, 1) for loop in node.loops)
    return work
