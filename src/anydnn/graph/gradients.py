"""The gradient of each core op, written with core ops."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial

from anydnn.errors import UnsupportedError
from anydnn.expr.size import Shape, Size, count, maximum, same
from anydnn.graph import compute, movement
from anydnn.graph.compute import (
    Cast,
    Gather,
    Map,
    Matmul,
    Reduce,
    Replace,
    Scan,
    Scatter,
    Select,
    elementwise,
)
from anydnn.graph.leaves import Iota, as_value, constant
from anydnn.graph.movement import (
    Arrange,
    Broadcast,
    Concat,
    Packed,
    Pad,
    Permute,
    Reshape,
    Slice,
    Unwindow,
    Window,
)
from anydnn.graph.node import Node, Value, with_axis
from anydnn.graph.singularities import is_least_at_zero, may_meet_infinity
from anydnn.tensor import dtype as dtypes

Gradients = Sequence["Value | None"]

_exp, _log, _sin, _cos, _rsqrt = (
    partial(elementwise, f) for f in ("exp", "log", "sin", "cos", "rsqrt")
)


def _where(condition: Value, chosen: Value | float, other: Value | float = 0) -> Value:
    return compute.select(condition, as_value(chosen), as_value(other))


def _ones_for_zeros(x: Value) -> Value:
    return _where(x == 0, 1, x)


def _share(g: Value, wins: Value, ties: Value) -> Value:
    return _where(wins, g, _where(ties, g * 0.5))


# From the result's gradient g, the result y and the operands, to each operand's gradient.
_FUNCTION_RULES: dict[str, Callable[..., Gradients]] = {
    "add": lambda g, y, a, b: (g, g),
    "subtract": lambda g, y, a, b: (g, -g),
    "multiply": lambda g, y, a, b: (g * b, g * a),
    "divide": lambda g, y, a, b: (g / b, -(g / b) * y),
    "fmod": lambda g, y, a, b: (g, -g * elementwise("trunc", a / b)),
    "power": lambda g, y, a, b: (
        _where(b != 0, g * b * a ** (b - 1)),
        _where(a != 0, g * y * _log(a)),
    ),
    "atan2": lambda g, y, a, b: [
        _where(a * a + b * b != 0, g * x / (a * a + b * b)) for x in (b, -a)
    ],
    "maximum": lambda g, y, a, b: (_share(g, a > b, a == b), _share(g, b > a, a == b)),
    "minimum": lambda g, y, a, b: (_share(g, a < b, a == b), _share(g, b < a, a == b)),
    "negative": lambda g, y, x: (-g,),
    "abs": lambda g, y, x: (_where(x > 0, g, _where(x < 0, -g)),),
    "sqrt": lambda g, y, x: (g * 0.5 / y,),
    "rsqrt": lambda g, y, x: (g * y * y * y * -0.5,),
    "exp": lambda g, y, x: (g * y,),
    "expm1": lambda g, y, x: (g * _exp(x),),
    "log": lambda g, y, x: (g / x,),
    "log2": lambda g, y, x: (g / (x * math.log(2)),),
    "log1p": lambda g, y, x: (g / (1 + x),),
    "erf": lambda g, y, x: (g * _exp(-x * x) * (2 / math.sqrt(math.pi)),),
    "sin": lambda g, y, x: (g * _cos(x),),
    "cos": lambda g, y, x: (-g * _sin(x),),
    "tan": lambda g, y, x: (g * (1 + y * y),),
    "asin": lambda g, y, x: (g * _rsqrt(1 - x * x),),
    "acos": lambda g, y, x: (-g * _rsqrt(1 - x * x),),
    "atan": lambda g, y, x: (g / (1 + x * x),),
    "sinh": lambda g, y, x: (g * elementwise("cosh", x),),
    "cosh": lambda g, y, x: (g * elementwise("sinh", x),),
    "tanh": lambda g, y, x: (g * (1 - y * y),),
    "asinh": lambda g, y, x: (g * _rsqrt(x * x + 1),),
    "acosh": lambda g, y, x: (g * _rsqrt(x * x - 1),),
    "atanh": lambda g, y, x: (g / (1 - x * x),),
    **dict.fromkeys(("floor", "ceil", "trunc", "round"), lambda g, y, x: (None,)),
}


def _of_map(op: Map, g: Value, y: Value, operands: Sequence[Value]) -> Gradients:
    grads = list(_FUNCTION_RULES[op.function](g, y, *operands))
    if may_meet_infinity(y, g):
        grads = [None if x is None else _where(g != 0, x) for x in grads]
    if op.function in ("sqrt", "power") and is_least_at_zero(operands[0]):
        # A power of 1 has a slope at 0, and a greater one has none anyway.
        is_root = op.function == "sqrt" or operands[1] < 1
        grads[0] = None if grads[0] is None else _where((operands[0] == 0) & is_root, 0, grads[0])
    return grads


def zeros_like(x: Value) -> Value:
    return movement.broadcast(constant(0, x.dtype), x.shape)


def unbroadcast(g: Value, shape: Shape) -> Value:
    """Sums a gradient over the axes along which its value was repeated."""
    added = g.ndim - len(shape)
    kept = (*[1] * added, *shape)
    axes = [a for a, size in enumerate(kept) if same(size, 1) or size != g.shape[a]]
    return movement.reshape(compute.reduce("add", g, axes), shape)


def _unslice(op: Slice, g: Value, size: Size) -> Value:
    start, step = op.start, abs(op.step)
    if op.step < 0:
        g, start = movement.flip(g, op.axis), op.start - (op.size - 1) * step
    if step > 1:
        spaced = Unwindow(op.axis, maximum((op.size - 1) * step + 1, 0), step)(
            g.reshape(*g.shape, 1)
        )
        g = spaced.reshape(spaced.shape[:-1])
    return movement.pad_axis(g, op.axis, start, size - start - g.shape[op.axis])


def _rewindow(op: Unwindow, g: Value, x: Value) -> Value:
    """Tap t of window o went to place o * stride + t * dilation: a window over (place, tap)."""
    taps, places = x.shape[-1], movement.move_axis(g, op.axis, g.ndim - 2)
    merged = places.reshape(*places.shape[:-2], op.size * taps)
    windows = Window(merged.ndim - 1, taps, op.stride * taps, op.dilation * taps + 1)(merged)
    return movement.move_axis(
        movement.narrow(windows, g.ndim - 2, 0, x.shape[op.axis]), g.ndim - 2, op.axis
    )


def _of_reduce(op: Reduce, g: Value, y: Value, x: Value) -> Value:
    if op.combine == "add":
        return movement.broadcast(g, x.shape)
    if op.combine == "multiply":
        zeros = compute.reduce("add", compute.cast(x == 0, x.dtype), op.axes)
        others = compute.reduce("multiply", _ones_for_zeros(x), op.axes)
        return g * _where(zeros == 0, others / x, _where((zeros == 1) & (x == 0), others))
    winners = compute.reduce("add", compute.cast(x == y, dtypes.computed_as(x.dtype)), op.axes)
    return _where(x == y, g / winners)


def _lies_transposed(matrix: Value) -> bool:
    while isinstance(matrix.op, Reshape | Cast) or len(matrix.node.expansion) == 1:
        node = matrix.node
        matrix = (node.expansion or node.operands)[0]
    return isinstance(matrix.op, Permute) and matrix.op.axes[-1] != matrix.ndim - 1


def _product_like(matrix: Value, a: Value, b: Value) -> Value:
    """a @ b, computed the way round that `matrix` lies, so that its stores are contiguous."""
    product = Matmul(matrix.dtype)
    if _lies_transposed(matrix):
        return product(b.transpose(0, 2, 1), a.transpose(0, 2, 1)).transpose(0, 2, 1)
    return product(a, b)


def _of_gather(op: Gather, g: Value, x: Value, indices: Value) -> Value:
    size, others = x.shape[op.axis], with_axis(x.shape, op.axis)
    rows = compute.cast(indices, dtypes.int64).reshape(indices.size)
    rows = elementwise("minimum", elementwise("maximum", rows, 0), as_value(size - 1))
    updates = movement.move_axis(g.reshape(with_axis(x.shape, op.axis, indices.size)), op.axis, 0)
    empty = movement.broadcast(constant(0, g.dtype), (size, count(others)))
    sums = compute.scatter("add", empty, rows, updates.reshape(indices.size, count(others)))
    return movement.move_axis(sums.reshape(size, *others), 0, op.axis)


def _of_scatter(
    op: Scatter, g: Value, y: Value, matrix: Value, keys: Value, updates: Value
) -> Gradients:
    counts = ((keys >= 0) & (keys < matrix.shape[0])).reshape(keys.size, 1)
    if op.combine == "add":
        return g, None, _where(counts, Gather(0)(g, keys))
    if op.combine == "replace":
        is_last = keys != movement.pad_axis(keys[1:], 0, 0, 1, -1)
        kept = op(g, keys, zeros_like(updates))
        return kept, None, _where(counts & is_last.reshape(keys.size, 1), Gather(0)(g, keys))
    if op.combine == "multiply":
        # The other factors of each, with a zero counted apart as in a product over an axis.
        others = op(_ones_for_zeros(matrix), keys, _ones_for_zeros(updates)) * g
        zeros = Scatter("add")(
            compute.cast(matrix == 0, g.dtype), keys, compute.cast(updates == 0, g.dtype)
        )

        def of(x: Value, others: Value, zeros: Value) -> Value:
            return _where(zeros == compute.cast(x == 0, g.dtype), others / _ones_for_zeros(x))

        return (
            of(matrix, others, zeros),
            None,
            _where(counts, of(updates, Gather(0)(others, keys), Gather(0)(zeros, keys))),
        )
    stays, wins = matrix == y, counts & (updates == Gather(0)(y, keys))
    share = g / Scatter("add")(compute.cast(stays, g.dtype), keys, compute.cast(wins, g.dtype))
    return _where(stays, share), None, _where(wins, Gather(0)(share, keys))


def _sums_from_the_end(rows: Value) -> Value:
    return movement.flip(Scan("add")(movement.flip(rows, 1)), 1)


def _of_running_product(g: Value, y: Value, x: Value) -> Value:
    """A row's first zero counts as a one for its own gradient. What follows it has none."""
    is_first_zero = (x == 0) & (Scan("add")(compute.cast(x == 0, dtypes.int32)) == 1)
    past_it = Scan("multiply")(_where(is_first_zero, 1, x))
    elsewhere = _sums_from_the_end(g * y) / _ones_for_zeros(x)
    return _where(is_first_zero, _sums_from_the_end(g * past_it), elsewhere)


def core_gradients(node: Node, g: Value) -> Gradients:
    """Each operand's gradient, which may still have the broadcast shape of the result."""
    op, y, operands = node.op, node.results[0], node.operands
    x = operands[0]
    match op:
        case Map():
            return _of_map(op, g, y, operands)
        case Select():
            return None, _where(x, g), _where(x, 0, g)
        case Cast() | Broadcast() | Arrange() | Packed():
            return [g]
        case Reshape():
            return [movement.reshape(g, x.shape)]
        case Permute():
            return [movement.permute(g, [op.axes.index(axis) for axis in range(x.ndim)])]
        case Slice():
            return [zeros_like(x) if same(op.size, 0) else _unslice(op, g, x.shape[op.axis])]
        case Pad():
            for axis, (lower, _) in enumerate(op.padding):
                g = movement.narrow(g, axis, lower, x.shape[axis])
            return [g]
        case Window():
            taps = Unwindow(op.axis, x.shape[op.axis], op.stride, op.dilation)(g)
            return [compute.reduce("add", taps, [x.ndim]).reshape(x.shape)]
        case Unwindow():
            return [_rewindow(op, g, x)]
        case Concat():
            return movement.split(g, op.axis, [part.shape[op.axis] for part in operands])
        case Reduce():
            return [_of_reduce(op, g, y, x)]
        case Matmul():
            a, b = operands
            of_a = _product_like(a, g, b.transpose(0, 2, 1))
            return of_a, _product_like(b, a.transpose(0, 2, 1), g)
        case Gather():
            return _of_gather(op, g, *operands), None
        case Scatter():
            return _of_scatter(op, g, y, *operands)
        case Replace():
            _, part, start = operands
            places = Iota(part.shape[op.axis])() + op.clamped(*operands)
            return op(g, zeros_like(part).astype(g.dtype), start), Gather(op.axis)(g, places), None
        case Scan(combine="add"):
            return [_sums_from_the_end(g)]
        case Scan(combine="multiply"):
            return [_of_running_product(g, y, *operands)]
    raise UnsupportedError(f"{node.label} has no gradient, because {op} has none")
