"""Writes one element of a value as a scalar expression, down to the stored values that it reads."""

from __future__ import annotations

from collections.abc import Callable, Container

from anydnn.compiler.homes import Buffers
from anydnn.compiler.markers import Blanked, Later, Recomputed, Redone
from anydnn.expr import scalar
from anydnn.expr.index import Coordinate, Index, Symbol
from anydnn.expr.scalar import Scalar
from anydnn.expr.size import index_of, indices_of
from anydnn.graph.compute import Bitcast, Cast, CheckIndex, Elementwise, Gather, Map, Select, Words
from anydnn.graph.control import Carried
from anydnn.graph.leaves import Constant, Iota, SizeValue
from anydnn.graph.movement import At, Concat, Conditions, View, broadcast_index
from anydnn.graph.node import Label, Value, with_axis
from anydnn.tensor import dtype as dtypes


def step_counter(loop: object, loops: dict[object, Symbol]) -> Symbol:
    return loops.setdefault(loop, Symbol(f"step {len(loops)}", lowest=0))


class Inliner:
    """`conditions` say where an element is really needed. Elsewhere its loads must not happen."""

    def __init__(
        self,
        stored: Container[Value],
        fetch: Callable[[Value, At, Conditions], Scalar],
        buffers: Buffers,
        loops: dict[object, Symbol],
    ) -> None:
        self.stored, self.fetch, self.buffers, self.loops = stored, fetch, buffers, loops
        self.visited: dict[Value, None] = {}
        self.checks_indices = False
        self._done: dict[tuple[int, At, Conditions], Scalar] = {}

    @property
    def labels(self) -> list[Label]:
        return [value.node.label for value in self.visited if value.node.label and value.operands]

    def element(self, value: Value, at: At, conditions: Conditions = ()) -> Scalar:
        key = id(value), at, conditions
        if key not in self._done:
            obtain = self.fetch if value in self.stored else self.compute
            self._done[key] = obtain(value, at, conditions)
        return self._done[key]

    def compute(self, value: Value, at: At, conditions: Conditions = ()) -> Scalar:
        """The element from its op's operands, even if the value is itself stored."""
        self.visited[value] = None
        op, operands = value.op, value.operands
        match op:
            case Later():
                return self.element(operands[0], at, conditions)
            case Elementwise():
                inputs = (
                    self.element(x, broadcast_index(at, x.shape, value.shape), conditions)
                    for x in operands
                )
                return self._elementwise(value, list(inputs), conditions)
            case Blanked():
                inside = scalar.holds(op.conditions(at, value.shape))
                zero = scalar.literal(0, value.dtype)
                return scalar.select(inside, self.element(operands[0], at, conditions), zero)
            case Redone():
                return self._redone(value, at, conditions)
            case View():
                filler = scalar.literal(op.fill, dtypes.computed_as(value.dtype))
                (x,) = operands
                return self._either(
                    x, op.source(at, x.shape), conditions, op.conditions(at, x.shape), filler
                )
            case Concat():
                return self._concatenated(value, op.axis, at, conditions)
            case Gather():
                x, indices = operands
                end = op.axis + indices.ndim
                position = self.element(indices, at[op.axis : end], conditions)
                if position.dtype not in (dtypes.int32, dtypes.int64):
                    position = scalar.convert(position, dtypes.int64)
                looked_up = scalar.lookup(position, index_of(x.shape[op.axis]))
                return self.element(x, (*at[: op.axis], looked_up, *at[end:]), conditions)
            case Words():
                return self._word(value, at, conditions)
            case Recomputed():
                return self.fetch(value, at, conditions)
            case Constant():
                return scalar.literal(op.array.item(), value.dtype)
            case Iota():
                return scalar.from_index(at[0], value.dtype)
            case SizeValue():
                return scalar.from_index(index_of(op.size), value.dtype)
            case Carried():
                return scalar.from_index(step_counter(op.loop, self.loops).index, value.dtype)
        raise AssertionError(f"{op} cannot be computed inside another kernel")

    def _elementwise(self, value: Value, inputs: list[Scalar], conditions: Conditions) -> Scalar:
        match op := value.op:
            case Map():
                return scalar.call(op.function, *inputs)
            case Select():
                return scalar.select(*inputs)
            case Cast():
                return scalar.convert(inputs[0], op.dtype)
            case Bitcast():
                return scalar.bitcast(inputs[0], op.source, op.dtype)
        assert isinstance(op, CheckIndex)
        self.checks_indices = True
        code = self.buffers.fault_code(
            value.node.label,
            op.message or f"an index is out of range for an axis of size {op.size}",
        )
        return scalar.check(inputs[0], index_of(op.size), conditions, self.buffers.fault_word, code)

    def _word(self, value: Value, at: At, conditions: Conditions) -> Scalar:
        word, eight = scalar.literal(0, value.dtype), scalar.literal(8, value.dtype)
        for place in reversed(range(4)):
            byte = self.element(value.operands[0], (*at, place), conditions)
            shifted = scalar.call("shift_left", word, eight)
            word = scalar.call("or", shifted, scalar.convert(byte, value.dtype))
        return word

    def _redone(self, value: Value, at: At, conditions: Conditions) -> Scalar:
        total, a, b = value.operands
        shape = (*total.shape, *a.shape[total.ndim :])
        summed = [Coordinate(f"term{n}", x) for n, x in enumerate(indices_of(shape[total.ndim :]))]
        where = (*at, *(axis.index for axis in summed))
        factors = (
            self.element(x, broadcast_index(where, x.shape, shape), conditions) for x in (a, b)
        )
        term = scalar.call("multiply", *factors)
        return scalar.redone(self.element(total, at, conditions), term, summed)

    def _either(
        self, value: Value, at: At, outer: Conditions, own: Conditions, otherwise: Scalar
    ) -> Scalar:
        undecided = scalar.undecided(own)
        if undecided is None:
            return otherwise
        return scalar.select(
            scalar.holds(undecided), self.element(value, at, outer + undecided), otherwise
        )

    def _concatenated(self, value: Value, axis: int, at: At, conditions: Conditions) -> Scalar:
        result, end = scalar.literal(0, value.dtype), index_of(value.shape[axis])
        for part in reversed(value.operands):
            start: Index = end - index_of(part.shape[axis])
            inside = (at[axis] - start, end - 1 - at[axis])
            result = self._either(
                part, with_axis(at, axis, at[axis] - start), conditions, inside, result
            )
            end = start
        return result
