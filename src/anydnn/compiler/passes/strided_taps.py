"""Sums only the taps that reach an output of a deconvolution or of a pool's gradient.

At a stride of s, every s-th does. The others are zeros, which cost as much to test as to add.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

from anydnn.compiler.rewrite import rewrite
from anydnn.compiler.settings import Settings
from anydnn.expr.size import Size, ceil_divide, maximum, same
from anydnn.graph import compute, movement
from anydnn.graph.compute import Reduce
from anydnn.graph.movement import Permute, Slice, Unwindow
from anydnn.graph.node import Node, Value
from anydnn.graph.trace import Graph


def _by_phase(x: Value, axis: int, size: Size, stride: int) -> Value:
    """Taps `stride` apart make one phase of the outputs, at a stride of 1."""
    *outer, taps = x.shape
    reaching = ceil_divide(taps, stride)
    x = movement.pad_axis(x, x.ndim - 1, 0, reaching * stride - taps)
    x = movement.move_axis(x.reshape(*outer, reaching, stride), x.ndim, axis + 1)
    places = outer[axis] + reaching - 1
    x = Unwindow(axis, places)(x) if reaching > 1 else x
    x = x.reshape(*outer[:axis], places * stride, *outer[axis + 1 :], reaching)
    x = movement.pad_axis(x, axis, 0, maximum(size - places * stride, 0))
    return movement.narrow(x, axis, 0, size)


def _shortened(x: Value, summed: Collection[int]) -> Value:
    """A value with the same sum over these axes."""
    views: list[tuple[Value, Permute | Slice | Unwindow]] = []
    while isinstance(op := x.op, Permute | Slice | Unwindow):
        if isinstance(op, Permute):
            summed = [op.axes[axis] for axis in summed]
        elif op.axis in summed or (isinstance(op, Unwindow) and x.ndim - 1 not in summed):
            break
        views.append((x, op))
        x = x.operands[0]
    for view, op in reversed(views):
        if isinstance(op, Unwindow) and same(op.dilation, 1):
            stride, taps = op.stride, view.shape[-1]
            if isinstance(stride, int) and isinstance(taps, int) and 1 < stride <= taps:
                x = _by_phase(x, op.axis, op.size, stride)
                continue
        x = view if x is view.operands[0] else op(x)
    return x


def skip_idle_taps(graph: Graph, settings: Settings) -> Graph:
    def rule(node: Node, operands: Sequence[Value]) -> Value | None:
        if not (isinstance(node.op, Reduce) and node.op.combine == "add"):
            return None
        terms = _shortened(operands[0], node.op.axes)
        return None if terms is operands[0] else compute.reduce("add", terms, node.op.axes)

    is_needed = any(isinstance(node.op, Unwindow) for node in graph.nodes())
    return rewrite(graph, rule) if is_needed else graph
