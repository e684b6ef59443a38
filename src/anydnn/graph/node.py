"""The graph's vocabulary: an `Op` applied to `Value`s is a `Node`, whose results are `Value`s."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn, TypeAlias

from numpy.typing import DTypeLike

from anydnn.errors import ShapeError
from anydnn.expr.evaluation import symbols_in
from anydnn.expr.size import Shape, Size, SymbolicSize, count
from anydnn.graph.ambient import setting
from anydnn.tensor.dtype import Array, DType

if TYPE_CHECKING:
    from anydnn.graph.topology import Topology

TensorType: TypeAlias = "tuple[Shape, DType]"


@dataclass(eq=False)
class Label:
    """A node as the user wrote it. Whatever the compiler makes of it keeps pointing here."""

    id: str
    type: str
    dependencies: tuple[str, ...] = ()
    info: dict[str, Any] = field(default_factory=dict)
    serial: int = field(default_factory=itertools.count().__next__)
    """Grows from each label to the next. Kernels run in about this order."""
    within: Label | None = None
    """The user's node that it is a part of, as each layer's gradient is of one `grad`."""

    @property
    def written(self) -> Label:
        return self.within or self

    def __str__(self) -> str:
        return f"{self.type} {self.id!r}"


current_label: ContextVar[Label | None] = ContextVar("current_label", default=None)


def labelled(label: Label | None) -> AbstractContextManager[None]:
    """Nodes made inside belong to `label`."""
    return setting(current_label, label)


class Op:
    """An operation and its parameters. Equal ops on the same operands give the same results."""

    def result_types(self, *operands: Value) -> Sequence[TensorType]:
        """The shape rule. It raises ShapeError if the operands do not fit."""
        raise NotImplementedError

    def evaluate_all(self, node: Node, *arrays: Array) -> Sequence[Array]:
        raise NotImplementedError

    def enclosing_loops(self, inherited: frozenset[object]) -> frozenset[object]:
        return inherited

    def eager_operands(self, node: Node) -> Sequence[Value]:
        """What must be computed before the node starts. Loops and branches compute the rest."""
        return node.operands

    def apply(self, *operands: Value) -> tuple[Value, ...]:
        return Node(self, operands, self.result_types(*operands)).results


class CoreOp(Op):
    """An op with one result."""

    result_type: Callable[..., TensorType]
    evaluate: Callable[..., Array]
    """In NumPy. 16-bit floats arrive, and may leave, as float32."""

    def result_types(self, *operands: Value) -> Sequence[TensorType]:
        return [self.result_type(*operands)]

    def evaluate_all(self, node: Node, *arrays: Array) -> Sequence[Array]:
        return [self.evaluate(*arrays)]

    def __call__(self, *operands: Value) -> Value:
        return self.apply(*operands)[0]


def loops_of(parameters: Iterable[object]) -> frozenset[object]:
    """The loops with whose steps any of the sizes among these change."""
    loops: frozenset[object] = frozenset()
    for x in parameters:
        if type(x) is tuple or type(x) is list:
            loops |= loops_of(x)
        elif type(x) is SymbolicSize and x.scope.loops:
            loops |= x.scope.loops_of(symbols_in([x.expression]))
    return loops


class Node:
    __slots__ = ("expansion", "label", "loops", "op", "operands", "results", "topology")

    def __init__(self, op: Op, operands: Sequence[Value], types: Iterable[TensorType]) -> None:
        self.op, self.operands = op, tuple(operands)
        self.results = tuple([Value(self, shape, dtype) for shape, dtype in types])
        self.label = current_label.get()
        inherited = loops_of(vars(op).values())
        for operand in self.operands:
            if operand.node.loops:
                inherited |= operand.node.loops
        self.loops: frozenset[object] = op.enclosing_loops(inherited)
        """The loops from whose steps its results differ."""
        self.topology: Topology | None = None
        self.expansion: tuple[Value, ...] = ()
        """A primitive's results, written with simpler ops on the same operands."""

    def __repr__(self) -> str:
        return f"Node({self.op!r})"


@cache
def _operators() -> ModuleType:
    """The primitives behind the operators are written with values, so they load late."""
    return import_module("anydnn.graph.operators")


def _operator(name: str, swapped: bool = False) -> Callable[..., Value]:
    def method(*operands: Any) -> Value:
        primitive = getattr(_operators(), name)
        return primitive(*(operands[::-1] if swapped else operands))  # type: ignore[no-any-return]

    return method


class Value:
    """A tensor in a graph. Its operators and indexing follow NumPy."""

    __slots__ = ("dtype", "ndim", "node", "op", "operands", "shape", "size")
    __array_ufunc__: ClassVar[None] = None  # makes `array * value` come here

    def __init__(self, node: Node, shape: Shape, dtype: DType) -> None:
        self.node, self.shape, self.dtype = node, tuple(shape), dtype
        self.op: Op = node.op
        self.operands: tuple[Value, ...] = node.operands
        self.ndim: int = len(self.shape)
        self.size: Size = count(self.shape)

    def __repr__(self) -> str:
        name = f"{self.node.label.id!r}, " if self.node.label else ""
        return f"Value({name}{self.dtype}, shape={self.shape})"

    __hash__ = object.__hash__

    @property
    def position(self) -> int:
        """Which of its node's results it is."""
        return [id(result) for result in self.node.results].index(id(self))

    def __bool__(self) -> NoReturn:
        raise ShapeError(
            f"{self} has no truth value until the graph runs; use ops.where or ops.cond"
        )

    def __iter__(self) -> Iterator[Value]:
        return (self[row] for row in range(self.shape[0]))

    __add__, __radd__ = _operator("add"), _operator("add", swapped=True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", swapped=True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", swapped=True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", swapped=True)
    __floordiv__ = _operator("floor_divide")
    __rfloordiv__ = _operator("floor_divide", swapped=True)
    __mod__, __rmod__ = _operator("remainder"), _operator("remainder", swapped=True)
    __pow__, __rpow__ = _operator("power"), _operator("power", swapped=True)
    __matmul__, __rmatmul__ = _operator("matmul"), _operator("matmul", swapped=True)
    __and__ = __rand__ = _operator("bitwise_and")
    __or__ = __ror__ = _operator("bitwise_or")
    __xor__ = __rxor__ = _operator("bitwise_xor")
    __lshift__, __rlshift__ = _operator("left_shift"), _operator("left_shift", swapped=True)
    __rshift__, __rrshift__ = _operator("right_shift"), _operator("right_shift", swapped=True)
    __lt__, __le__ = _operator("less"), _operator("less_equal")
    __gt__, __ge__ = _operator("greater"), _operator("greater_equal")
    __eq__ = _operator("equal")  # type: ignore[assignment]
    __ne__ = _operator("not_equal")  # type: ignore[assignment]
    __neg__, __abs__, __invert__ = _operator("negative"), _operator("abs"), _operator("invert")

    def __getitem__(self, key: Any) -> Value:
        return _operator("getitem")(self, list(key) if isinstance(key, tuple) else [key])

    def astype(self, dtype: DTypeLike) -> Value:
        """As `ops.cast`."""
        return _operator("cast")(self, dtype)

    def reshape(self, *shape: Size | Sequence[Size]) -> Value:
        """As `ops.reshape`. The sizes come one by one, or as a sequence."""
        return _operator("reshape")(self, _spread(shape))

    def transpose(self, *axes: int | Sequence[int]) -> Value:
        """As `ops.transpose`. The axes come one by one, or as a sequence."""
        return _operator("transpose")(self, _spread(axes) if axes else None)

    @property
    def T(self) -> Value:
        """The value with its axes reversed."""
        return self.transpose()


def _spread(arguments: tuple[Any, ...]) -> Any:
    return arguments[0] if len(arguments) == 1 and isinstance(arguments[0], Sequence) else arguments


def in_order(
    values: Iterable[Value], needs: Callable[[Node], Sequence[Value]] = lambda node: node.operands
) -> list[Node]:
    """The nodes that `values` need, each after its own needs. No graph is too deep for it."""
    order: list[Node] = []
    seen: set[Node] = set()
    stack: list[tuple[Node | None, Iterator[Value]]] = [(None, iter(values))]
    while stack:
        node, waiting = stack[-1]
        for value in waiting:
            if value.node not in seen:
                seen.add(value.node)
                stack.append((value.node, iter(needs(value.node))))
                break
        else:
            stack.pop()
            if node is not None:
                order.append(node)
    return order


def in_written_order(
    values: Iterable[Value], needs: Callable[[Node], Sequence[Value]]
) -> list[Node]:
    """As `in_order`, but as close to the author's order as the needs allow."""
    nodes = in_order(values, needs)
    rank: dict[Node, int] = {}
    for node in nodes:
        # Single numbers, such as an optimiser's rate, come as early as they can: they take no room.
        own = node.label.serial if node.label and any(x.ndim for x in node.results) else 0
        rank[node] = max([own, *(rank[x.node] for x in needs(node))])
    return sorted(nodes, key=rank.__getitem__)


def normalize_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise ShapeError(f"axis {axis} does not exist in a tensor of rank {rank}")
    return int(axis) % rank


def with_axis(items: Sequence[Any], axis: int, *replacement: Any) -> tuple[Any, ...]:
    """A shape or index with one axis replaced by none, one or several."""
    return (*items[:axis], *replacement, *items[axis + 1 :])
