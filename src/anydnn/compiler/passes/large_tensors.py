"""Divides weights that no buffer of the device can hold, such as an embedding table on a Mac.

Whatever is as large and goes with them, as a gradient does, is only ever computed span by span.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import reduce

from anydnn.compiler.rewrite import known_before_the_run, rebuilt, rewrite, users_of
from anydnn.compiler.settings import Settings
from anydnn.graph.compute import (
    Elementwise,
    Gather,
    Matmul,
    Reduce,
    Scatter,
    Words,
    cast,
    elementwise,
    select,
)
from anydnn.graph.leaves import Constant, Variable
from anydnn.graph.movement import (
    Broadcast,
    Concat,
    Permute,
    Reshape,
    Slice,
    Unmoved,
    broadcast,
    narrow,
    reshape,
)
from anydnn.graph.node import Node, Value, labelled, with_axis
from anydnn.graph.trace import Graph
from anydnn.program.parts import Span, is_too_large, parts_of, spans_of
from anydnn.tensor.dtype import computed_as, float32, int64
from anydnn.tensor.layout import Layout


def _sizes(x: Value | Layout) -> list[int]:
    return [int(size) for size in x.shape]


def _joined(parts: Sequence[Value], axis: int) -> Value:
    return Concat(axis)(*parts) if len(parts) > 1 else parts[0]


def _overlaps(sizes: Iterable[int], span: Span) -> Iterable[tuple[int, Span]]:
    """Which of some parts, end to end on the span's axis, it covers, and what of each."""
    start = 0
    for number, size in enumerate(sizes):
        first, end = max(span.start - start, 0), min(span.start + span.size - start, size)
        if first < end:
            yield number, Span(span.axis, first, end - first)
        start += size


def _large_values(graph: Graph, limit: int) -> set[Value]:
    """Weights that are too large, and whatever is joined to them by values with as many numbers."""
    leaves = (x.results[0] for x in graph.nodes() if isinstance(x.op, Variable | Constant))
    waiting = [x for x in leaves if is_too_large(_sizes(x), x.dtype, limit)]
    updated = graph.variables.items()
    waiting += [graph.updates[n] for n, x in updated if is_too_large(_sizes(x), x.dtype, limit)]
    found, users = set(waiting), users_of(graph) if waiting else {}
    while waiting:
        value = waiting.pop()
        for x in (*value.operands, *(x for user in users[value] if user for x in user.results)):
            is_large = isinstance(x.size, int) and is_too_large([x.size], float32, limit)
            if is_large and x not in found:
                found.add(x)
                waiting.append(x)
    return found


class _Divider:
    def __init__(self, graph: Graph, large: set[Value], limit: int) -> None:
        self._large, self._limit, self._updated = large, limit, graph.updates
        self._known = known_before_the_run(graph)
        self._wholes: dict[Value, Value] = {}
        self._cuts: dict[tuple[Value, Span], Value] = {}

    def parts(self, name: str, layout: Layout) -> dict[str, tuple[Span, Layout]]:
        return {
            part: (span, replace(layout, shape=with_axis(layout.shape, span.axis, span.size)))
            for part, span in parts_of(name, _sizes(layout), self._limit).items()
        }

    def whole(self, node: Node, operands: Sequence[Value]) -> Sequence[Value]:
        """The rule for `rewrite`. A large whole is dropped, unless something cannot do without."""
        op, results = node.op, rebuilt(node, operands)
        if isinstance(op, Variable) and op.name in self._updated:
            if is_too_large(_sizes(op.layout), op.layout.dtype, self._limit):
                parts = self.parts(op.name, op.layout)
                axis = next(iter(parts.values()))[0].axis
                results = [_joined([Variable(n, x)() for n, (_, x) in parts.items()], axis)]
        elif node.results[0] not in self._known and not self._large.isdisjoint(node.operands):
            found = self._from_spans(node)
            results = results if found is None else [found]
        self._wholes.update(zip(node.results, results, strict=True))
        return results

    def _from_spans(self, node: Node) -> Value | None:
        x = next(x for x in node.operands if x in self._large)
        spans = spans_of(_sizes(x), self._limit)
        match op := node.op:
            case Gather() if x is node.operands[0]:
                return self._gathered(op, x, self._wholes[node.operands[1]], spans)
            case Matmul():
                return self._multiplied(node, x is node.operands[0], spans)
            case Reduce():
                totals, axis = [op(self.cut(x, span)) for span in spans], spans[0].axis
                return op(_joined(totals, axis)) if axis in op.axes else _joined(totals, axis)
            case Slice(axis, int(start), int(size), 1) if size:
                return self.cut(x, Span(axis, start, size))
        return None

    def _gathered(self, op: Gather, table: Value, indices: Value, spans: list[Span]) -> Value:
        if (axis := spans[0].axis) != op.axis:
            parts = [op(self.cut(table, span), indices) for span in spans]
            return _joined(parts, axis + (indices.ndim - 1) * (axis > op.axis))
        indices = cast(indices, int64)
        places = reshape(indices, (*indices.shape, *[1] * (table.ndim - 1 - axis)))
        result = op(self.cut(table, spans[0]), indices)
        for span in spans[1:]:
            rows = op(self.cut(table, span), elementwise("subtract", indices, span.start))
            result = select(elementwise("less", places, span.start), result, rows)
        return result

    def _multiplied(self, node: Node, is_left: bool, spans: list[Span]) -> Value:
        (a, b), (result,), axis = node.operands, node.results, spans[0].axis
        if axis != (2 if is_left else 1):
            return _joined([self._cut_product(node, span) for span in spans], axis)
        wide = Matmul(computed_as(result.dtype))
        terms = (
            wide(self.cut(a, x._replace(axis=2)), self.cut(b, x._replace(axis=1))) for x in spans
        )
        return cast(reduce(lambda x, y: elementwise("add", x, y), terms), result.dtype)

    def _cut_product(self, node: Node, span: Span) -> Value:
        pairs = zip(node.operands, (2, 1), strict=True)
        factors = (self._wholes[x] if span.axis == k else self.cut(x, span) for x, k in pairs)
        return node.op.apply(*factors)[0]

    def cut(self, x: Value, span: Span) -> Value:
        if (x, span) not in self._cuts:
            with labelled(x.node.label):
                is_computed = x in self._large and x not in self._known
                found = self._pushed_down(x, span) if is_computed else None
                self._cuts[x, span] = narrow(self._wholes[x], *span) if found is None else found
        return self._cuts[x, span]

    def _pushed_down(self, x: Value, span: Span) -> Value | None:
        """The span, from spans of the operands."""
        operands, axis = x.operands, span.axis
        match op := x.op:
            case Variable() if isinstance((whole := self._wholes[x]).op, Concat):
                return self._of_parts(whole, span, lambda part, own: narrow(part, *own))
            case Concat():
                return self._of_parts(x, span, self.cut)
            case Elementwise():
                return op(*(self._as_broadcast(operand, x, span) for operand in operands))
            case Broadcast():
                shape = with_axis(x.shape, axis, span.size)
                return broadcast(self._as_broadcast(operands[0], x, span), shape)
            case Permute():
                return op(self.cut(operands[0], span._replace(axis=op.axes[axis])))
            case Reshape():
                return self._reshaped(x, span)
            case Slice(op_axis, int(start), _, 1) if op_axis == axis:
                return self.cut(operands[0], span._replace(start=start + span.start))
            case Unmoved() | Words() | Slice() if not (isinstance(op, Slice) and op.axis == axis):
                return op(self.cut(operands[0], span))
            case Matmul():
                return self._cut_product(x.node, span)
            case Scatter():
                matrix, keys = self.cut(operands[0], span), self._wholes[operands[1]]
                if axis:
                    return op(matrix, keys, self.cut(operands[2], span))
                return op(
                    matrix, elementwise("subtract", keys, span.start), self._wholes[operands[2]]
                )
        return None

    def _of_parts(self, x: Value, span: Span, cut: Callable[[Value, Span], Value]) -> Value:
        assert isinstance(x.op, Concat)
        parts, axis = x.operands, x.op.axis
        if axis != span.axis:
            return x.op(*(cut(part, span) for part in parts))
        covered = _overlaps((int(part.shape[axis]) for part in parts), span)
        return _joined([cut(parts[number], own) for number, own in covered], axis)

    def _as_broadcast(self, operand: Value, result: Value, span: Span) -> Value:
        axis = span.axis - result.ndim + operand.ndim
        if axis < 0 or operand.shape[axis] == 1:
            return self._wholes[operand]
        return self.cut(operand, span._replace(axis=axis))

    def _reshaped(self, x: Value, span: Span) -> Value | None:
        """From the operand's rows that cover it, on the axis that starts where its own does."""
        (source,), sizes = x.operands, _sizes(x)
        outer, inner = math.prod(sizes[: span.axis]), math.prod(sizes[span.axis + 1 :])
        old = _sizes(source)
        starts = (a for a, size in enumerate(old) if size > 1 and math.prod(old[:a]) == outer)
        if (axis := next(starts, None)) is None:
            return None
        row, shape = math.prod(old[axis + 1 :]), with_axis(sizes, span.axis, span.size)
        (first, skipped), count = divmod(span.start * inner, row), span.size * inner
        rows = self.cut(source, Span(axis, first, math.ceil((skipped + count) / row)))
        if rows.size != outer * count:
            rows = narrow(reshape(rows, (outer, rows.size // outer)), 1, skipped, count)
        return reshape(rows, shape)


def divide_large_tensors(graph: Graph, settings: Settings) -> Graph:
    limit = settings.target.max_buffer_bytes
    if not (large := _large_values(graph, limit)):
        return graph
    divider = _Divider(graph, large, limit)
    divided = rewrite(graph, divider.whole)
    updates, layouts = dict(divided.updates), dict(graph.variables)
    for name, layout in graph.variables.items():
        if is_too_large(_sizes(layout), layout.dtype, limit):
            del updates[name], layouts[name]
            for part, (span, own) in divider.parts(name, layout).items():
                updates[part], layouts[part] = divider.cut(graph.updates[name], span), own
    return replace(divided, updates=updates, variables=layouts)
