"""Loops and branches.

Their bodies lie in the same flat graph as everything else, so every pass works on them unchanged. A
loop's body is whatever depends on its `Carried` leaves; a branch is whatever nobody needed earlier.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import field
from typing import Any, ClassVar

from anydnn.errors import ShapeError
from anydnn.expr.evaluation import symbols_in
from anydnn.expr.size import Guard, Shape, Size, SymbolicSize, maximum
from anydnn.graph import compute
from anydnn.graph.ambient import isolated
from anydnn.graph.leaves import as_value, constant, is_weak
from anydnn.graph.movement import narrow
from anydnn.graph.node import (
    CoreOp,
    Label,
    Node,
    Op,
    TensorType,
    Value,
    current_label,
    in_order,
    labelled,
)
from anydnn.graph.primitive import primitive
from anydnn.graph.trace import Trace
from anydnn.records import record
from anydnn.tensor import dtype as dtypes
from anydnn.tensor.dtype import DType


@record
class Carried(CoreOp):
    """What a loop hands to each step: at position 0 the step's number, then the carried values."""

    loop: object
    position: int
    shape: Shape
    dtype: DType

    def result_type(self) -> TensorType:
        return self.shape, self.dtype

    def enclosing_loops(self, inherited: frozenset[object]) -> frozenset[object]:
        return frozenset([self.loop])


@record
class Resizing:
    """The sizes that a loop carries. The first counts its steps. After the loop, they stay."""

    POSITION: ClassVar[int] = 2
    """That of the `Carried` vector which holds them too."""

    symbols: tuple[SymbolicSize, ...]
    first: Shape
    following: Shape
    shapes: tuple[Shape, ...]
    """Of the carried values, in terms of the symbols."""
    guards: tuple[Guard, ...] = field(compare=False)
    """The loop ends before a step for which one of these fails."""

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(name for x in self.symbols for name in symbols_in([x.expression]))


@record
class Loop(Op):
    """Operands: the initial carried values, their next values, then each step's outputs.

    Results: the final carried values, then the outputs stacked over `count` steps.
    """

    loop: object
    count: Size
    carried: int
    until: int | None
    resizing: Resizing | None = None
    """With it, the outputs have a row for each step taken and a spare one, whatever the count."""

    def split(
        self, operands: Sequence[Value]
    ) -> tuple[Sequence[Value], Sequence[Value], Sequence[Value]]:
        n = self.carried
        return operands[:n], operands[n : 2 * n], operands[2 * n :]

    def result_types(self, *operands: Value) -> Sequence[TensorType]:
        initial, following, outputs = self.split(operands)
        if self.resizing:
            rows = self.resizing.symbols[0] + 1
            types = [
                (shape, x.dtype) for shape, x in zip(self.resizing.shapes, initial, strict=True)
            ]
            return [*types, *(((rows, *x.shape), x.dtype) for x in outputs)]
        for position, (first, later) in enumerate(zip(initial, following, strict=True)):
            if first.shape != later.shape or first.dtype != later.dtype:
                raise ShapeError(
                    f"carried value {position} starts as {first.dtype} {first.shape}, "
                    f"but the body gives {later.dtype} {later.shape}"
                )
        return [
            *((x.shape, x.dtype) for x in initial),
            *(((self.count, *x.shape), x.dtype) for x in outputs),
        ]

    def enclosing_loops(self, inherited: frozenset[object]) -> frozenset[object]:
        return inherited - {self.loop}

    def body(self, node: Node) -> list[Node]:
        """The nodes that differ from step to step, those of inner loops included."""
        outside = node.loops
        inner = in_order(
            node.operands[self.carried :], lambda n: () if n.loops <= outside else n.operands
        )
        return [n for n in inner if not n.loops <= outside]

    def read_by_body(self, node: Node) -> list[Value]:
        """The outer values that the steps use."""
        used = [*node.operands[self.carried :], *(x for n in self.body(node) for x in n.operands)]
        return list(dict.fromkeys(x for x in used if x.node.loops <= node.loops))

    def eager_operands(self, node: Node) -> Sequence[Value]:
        return [*node.operands[: self.carried], *self.read_by_body(node)]


@record
class Cond(Op):
    """Operands: a bool, the results if it is true, then the results if it is false."""

    def branches(self, operands: Sequence[Value]) -> tuple[Sequence[Value], Sequence[Value]]:
        half = len(operands) // 2
        return operands[1 : 1 + half], operands[1 + half :]

    def result_types(self, *operands: Value) -> Sequence[TensorType]:
        for position, (a, b) in enumerate(zip(*self.branches(operands), strict=True)):
            if a.shape != b.shape or a.dtype != b.dtype:
                raise ShapeError(
                    f"result {position} is {a.dtype} {a.shape} in one branch "
                    f"and {b.dtype} {b.shape} in the other"
                )
        return [(x.shape, x.dtype) for x in self.branches(operands)[0]]

    def eager_operands(self, node: Node) -> Sequence[Value]:
        return node.operands[:1]


def _values(results: Any) -> list[Value]:
    return [as_value(x) for x in (results if isinstance(results, list | tuple) else [results])]


def _firm(x: Value) -> Value:
    """A bare number's type must not depend on what it meets inside the loop."""
    return compute.Cast(x.dtype)(x) if is_weak(x) else x


@contextmanager
def _written(kind: str, name: str | None) -> Iterator[Callable[[Sequence[Value]], None]]:
    """Around a control op that the user calls. Yields what lists it in its operands' topology."""
    if current_label.get() is not None:
        yield lambda results: None
        return

    def list_in_topology(results: Sequence[Value]) -> None:
        node = results[0].node
        owners = (
            n.topology for n in in_order(node.operands, lambda n: () if n.topology else n.operands)
        )
        if owner := next(filter(None, owners), None):
            owner.adopt(node)

    try:
        with labelled(Label(name or "", kind)):
            yield list_in_topology
    except ShapeError as error:
        raise ShapeError(f"{kind if name is None else f'{kind} {name!r}'}: {error}") from None


@isolated
def cond(
    predicate: Any,
    if_true: Callable[[], Any],
    if_false: Callable[[], Any],
    *,
    name: str | None = None,
) -> tuple[Value, ...]:
    """The results of one of two functions, chosen by a one-element value. The other does not run.

    Both take no arguments, may use any outer value, and return values of the same shapes and types.
    """
    chosen, other = _values(if_true()), _values(if_false())
    flag = as_value(predicate).astype(bool).reshape(())
    with _written("cond", name) as finish:
        if len(chosen) != len(other) or not chosen:
            raise ShapeError(f"the branches give {len(chosen)} and {len(other)} results")
        results = Cond().apply(flag, *chosen, *other)
        finish(results)
    return results


@primitive
def steps_taken(stacked: Sequence[Value], steps: Value) -> tuple[Value, ...]:
    """The outputs of the steps that a loop really took."""
    (taken,) = Trace.current().read_sizes(steps)
    return tuple(narrow(x, 0, 0, taken) for x in stacked)


@isolated
def loop(
    count: Size,
    body: Callable[..., tuple[Any, Any]],
    initial: Sequence[Any],
    until: int | None = None,
    *,
    name: str | None = None,
) -> tuple[tuple[Value, ...], tuple[Value, ...]]:
    """Runs `body(step, *carried) -> (next carried, outputs)` `count` times, on the device.

    Returns the final carried values, and each output stacked over the steps. The host waits only if
    `until` is given: the position of a carried bool that ends the loop once it is true.
    """
    token = object()
    with labelled(current_label.get() or Label("", "data")):
        start = [_firm(x) for x in _values(list(initial))]
        if until is not None:
            start.append(constant(0, dtypes.int64))
    with labelled(current_label.get() or Label("", "carried")):
        types = [((), dtypes.int64), *((x.shape, x.dtype) for x in start)]
        step, *carried = (Carried(token, position, *kind)() for position, kind in enumerate(types))
    following, outputs = map(_values, body(step, *carried[: len(initial)]))
    if until is not None:
        following.append(step + 1)
    with _written("loop", name) as finish:
        if len(following) != len(start) or not (start or outputs):
            raise ShapeError(
                f"the body must return the {len(initial)} carried values, and then its outputs"
            )
        if until is not None and (start[until].dtype != dtypes.bool_ or start[until].size != 1):
            raise ShapeError(
                f"until must point at a carried bool of one element, not {start[until]}"
            )
        op = Loop(
            token, maximum(count, 0), len(start), until if until is None else until % len(initial)
        )
        results = op.apply(*start, *following, *outputs)
        finish(results)
    finals, stacked = results[: len(initial)], results[len(start) :]
    if until is not None and stacked:
        stacked = steps_taken(stacked, results[len(initial)])
    return finals, stacked
