"""A sequence whose length may change from run to run, and so cannot be a list."""

from __future__ import annotations

from itertools import accumulate

from anydnn import ops
from anydnn.expr.size import Shape, Size, count, same
from anydnn.graph import compute, movement
from anydnn.graph.leaves import as_value
from anydnn.graph.node import Value, with_axis
from anydnn.graph.trace import Trace
from anydnn.onnx.importing.folding import from_sizes
from anydnn.records import record


@record
class Ragged:
    joined: Value
    """The elements, flattened and end to end."""
    shapes: Value
    """A row for each element."""
    common: tuple[Size | None, ...]
    """For each axis, the size that all elements have, if they agree."""

    @staticmethod
    def of_rows(stacked: Value) -> Ragged:
        length, *shape = stacked.shape
        shapes = movement.broadcast(from_sizes(shape), (length, len(shape)))
        return Ragged(ops.flatten(stacked), shapes, tuple(shape))

    @staticmethod
    def of_list(elements: list[Value]) -> Ragged:
        """There must be some, of one rank."""
        shapes = [x.shape for x in elements]
        table = from_sizes([size for shape in shapes for size in shape])
        return Ragged(
            ops.concatenate(list(map(ops.flatten, elements))),
            table.reshape(len(elements), elements[0].ndim),
            tuple(
                x[0] if all(same(x[0], y) for y in x) else None for x in zip(*shapes, strict=True)
            ),
        )

    @property
    def length(self) -> Size:
        return self.shapes.shape[0]

    @property
    def is_uniform(self) -> bool:
        return all(size is not None for size in self.common)

    def _shape(self, own: list[Size]) -> Shape:
        return tuple(own[n] if size is None else size for n, size in enumerate(self.common))

    def stacked(self) -> Value:
        """Only if it is uniform."""
        return self.joined.reshape(self.length, *self._shape([]))

    def elements(self) -> list[Value]:
        """The program then serves this length alone."""
        length, rank = int(self.length), len(self.common)
        if self.is_uniform or not length:
            return [self.stacked()[n] for n in range(length)]
        read = Trace.current().read_sizes(self.shapes)
        shapes = [self._shape(read[n * rank :]) for n in range(length)]
        starts = accumulate([0, *map(count, shapes)])
        return [self._element(*pair) for pair in zip(starts, shapes, strict=False)]

    def _element(self, start: Size, shape: Shape) -> Value:
        return movement.narrow(self.joined, 0, start, count(shape)).reshape(shape)

    def _start(self, position: Value) -> Value:
        is_before = ops.arange(self.length) < position
        return ops.sum(ops.where(is_before, ops.prod(self.shapes, 1), 0)).reshape(1)

    def _span(self, position: Value) -> tuple[Size, Shape]:
        facts = ops.concatenate([self._start(position), compute.Gather(0)(self.shapes, position)])
        start, *own = Trace.current().read_sizes(facts)
        return start, self._shape(own)

    def at(self, position: Value) -> Value:
        """`position` counts from the start, and lies inside."""
        if self.is_uniform:
            return compute.Gather(0)(self.stacked(), position)
        return self._element(*self._span(position))

    def replaced(self, position: Size, removed: int, added: list[Value]) -> Ragged:
        """With elements of the same rank in place of none or one."""
        if same(position, self.length):
            start, shape = self.joined.size, self._shape([0] * len(self.common))
        elif self.is_uniform:
            shape = self._shape([])
            start = position * count(shape)
        else:
            start, shape = self._span(as_value(position).astype("int64"))

        def spliced(whole: Value, first: Size, gap: Size, new: list[Value]) -> Value:
            after = movement.narrow(whole, 0, first + gap, whole.shape[0] - first - gap)
            return ops.concatenate([movement.narrow(whole, 0, 0, first), *new, after])

        rows = [from_sizes(x.shape)[None] for x in added]
        common = (
            size if size is not None and all(x.shape[axis] == size for x in added) else None
            for axis, size in enumerate(self.common)
        )
        return Ragged(
            spliced(self.joined, start, removed * count(shape), list(map(ops.flatten, added))),
            spliced(self.shapes, position, removed, rows),
            tuple(common),
        )

    def after(self, first: list[Value] | Ragged) -> list[Value] | Ragged:
        """`first`'s elements, and then its own."""
        if isinstance(first, list):
            if all(x.ndim == len(self.common) for x in first):
                return self.replaced(0, 0, first) if first else self
            return [*first, *self.elements()]
        if len(first.common) != len(self.common):
            return [*first.elements(), *self.elements()]
        pairs = zip(first.common, self.common, strict=True)
        return Ragged(
            ops.concatenate([first.joined, self.joined]),
            ops.concatenate([first.shapes, self.shapes]),
            tuple(a if a is not None and b is not None and a == b else None for a, b in pairs),
        )

    def concatenated(self, axis: int) -> Value | None:
        """None unless the other axes are known to agree, and to have elements."""
        if any(size is None or size == 0 for size in with_axis(self.common, axis)):
            return None
        shape = self._shape([0] * len(self.common))
        if self.is_uniform:
            joined = with_axis(shape, axis, self.length * shape[axis])
            return ops.moveaxis(self.stacked(), 0, axis).reshape(joined)
        outer, inner = count(shape[:axis]), count(shape[axis + 1 :])
        total = self.joined.size // (outer * inner)
        lines = self.joined.reshape(total * outer, inner)
        if not same(outer, 1):
            lengths, places = self.shapes[:, axis], ops.arange(total)
            ends, marks = ops.cumsum(lengths), ops.zeros((total + 1,), "int64")
            marks = ops.scatter(marks, indices=ends, updates=1, reduction="add")
            owners = movement.narrow(ops.cumsum(marks), 0, 0, total)
            start, length = (compute.Gather(0)(x, owners) for x in (ends - lengths, lengths))
            sources = start * outer + ops.arange(outer)[:, None] * length + (places - start)
            lines = compute.Gather(0)(lines, sources)
        return lines.reshape(with_axis(shape, axis, total))
