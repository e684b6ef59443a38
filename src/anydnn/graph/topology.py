"""Topology: a network as its author writes it."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from anydnn.errors import InputError, ShapeError
from anydnn.expr import index, size as sizes
from anydnn.expr.size import Scope, Size, SymbolicSize
from anydnn.graph import compute
from anydnn.graph.ambient import isolated
from anydnn.graph.fillers import Filler, filled
from anydnn.graph.leaves import Constant, Input, Variable, as_array, as_value
from anydnn.graph.node import Label, Node, Value, in_order, labelled
from anydnn.graph.operators import reorder
from anydnn.graph.primitive import Call
from anydnn.graph.trace import Graph, Trace
from anydnn.records import record
from anydnn.tensor.dtype import Array, DType, as_dtype, is_float
from anydnn.tensor.layout import Format, Layout, Padding, PaddingLike, parse_padding

# Until a run gives it a value, a named dimension stands for a size that equals no other by chance.
_FIRST_STAND_IN, _STAND_IN_STEP = 1_000_003, 30_030


@record
class Port:
    """An input or output as declared. A string in the shape names a dimension; None is unnamed."""

    name: str
    dtype: DType
    shape: tuple[int | str | None, ...] | None
    """None if not even the rank is declared."""
    format: Format | None = None
    padding: Padding = ()

    def __repr__(self) -> str:
        return f"Port({self.name!r}, {self.dtype}, shape={self.shape})"

    def layout(self, shape: Sequence[Size]) -> Layout:
        return Layout(self.dtype, tuple(shape), Format.parse(self.format, len(shape)), self.padding)


class Topology:
    """A pure graph of primitives, with its inputs, variables and outputs."""

    def __init__(self) -> None:
        self.inputs: dict[str, Port] = {}
        self.variables: dict[str, tuple[Layout, Array]] = {}
        self.outputs: dict[str, Value] = {}
        self.updates: dict[str, Value] = {}
        self._nodes: dict[str, Node] = {}
        self._labels: dict[Node, Label] = {}
        self._trace = Trace(Scope(provisional=True))

    def __repr__(self) -> str:
        return f"Topology({len(self._nodes)} nodes, {list(self.inputs)} -> {list(self.outputs)})"

    @property
    def depends_on_sizes(self) -> bool:
        """Whether it has a named dimension, or a size that comes from data."""
        return bool(self._trace.scope.values)

    @property
    def stand_ins(self) -> Mapping[str, int]:
        """The size that each named dimension stood for while the topology was written."""
        return self._trace.scope.values

    @isolated
    def input(
        self,
        name: str,
        shape: Sequence[int | str],
        dtype: DTypeLike = "float32",
        format: str | Format | None = None,
        padding: PaddingLike = None,
    ) -> Value:
        """A tensor given for each run. A string in `shape` names a dimension that may change."""
        with self._declaring("input_layout", name):
            declared = tuple(map(_dimension, shape))
            arrangement = Format.parse(format, len(declared)), parse_padding(padding, len(declared))
            port = Port(name, as_dtype(dtype), declared, *arrangement)
            value = Input(name, port.layout([self._size(size) for size in declared]))()
        self.adopt(value.node)
        self.inputs[name] = port
        return value

    @isolated
    def variable(
        self,
        name: str,
        array: Any = None,
        format: str | Format | None = None,
        padding: PaddingLike = None,
        *,
        shape: Sequence[int] | None = None,
        dtype: DTypeLike | None = None,
        filler: Filler | None = None,
        seed: int = 0,
    ) -> Value:
        """State that lives on the device from run to run, starting as a copy of `array`.

        Or give a `shape`, and a `filler`: "zero" (the default), "one" or "xavier". Xavier's numbers
        depend on `seed` and on the name, so no two variables start alike.
        """
        with self._declaring("mutable_data", name):
            if array is None and shape is not None:
                array = filled(filler or "zero", shape, as_dtype(dtype or "float32"), seed, name)
            elif array is None or shape is not None or filler is not None:
                raise ShapeError("give either an array, or a shape and a filler")
            array = as_array(array, dtype).copy()
            layout = Layout.parse(array.dtype, array.shape, format, padding)
            value = Variable(name, layout)()
        self.adopt(value.node)
        self.variables[name] = layout, array
        return value

    @isolated
    def constant(
        self, array: Any, dtype: DTypeLike | None = None, name: str | None = None
    ) -> Value:
        """A copy of `array` that the compiler may fold and repack."""
        with self._declaring("data", name or ""):
            value = Constant(as_array(array, dtype).copy())()
        self.adopt(value.node)
        return value

    def update(self, variable: Value, value: Any) -> None:
        """Makes `value` the variable's contents at the end of each run."""
        if not isinstance(variable, Value) or not isinstance(variable.op, Variable):
            raise ShapeError(f"update: only a variable can be updated, not {variable!r}")
        name, value = variable.op.name, as_value(value, variable.dtype)
        if name in self.updates:
            raise ShapeError(f"update: the variable {name!r} already has an update")
        if value.shape != variable.shape or (
            is_float(value.dtype) and not is_float(variable.dtype)
        ):
            raise ShapeError(
                f"update: the variable {name!r} is {variable.dtype} {variable.shape}, "
                f"so it cannot take {value.dtype} {value.shape}"
            )
        self.adopt(variable.node)
        self.adopt(value.node)
        self.updates[name] = value

    def output(
        self, name: str, value: Any, format: str | Format | None = None, padding: PaddingLike = None
    ) -> None:
        """Makes each run return `value` under this name."""
        if name in self.outputs:
            raise ShapeError(f"output: the name {name!r} is already an output")
        value = as_value(value)
        if format is not None or padding is not None:
            value = reorder(value, format, padding)
        self.adopt(value.node)
        self.outputs[name] = value

    @contextmanager
    def _declaring(self, kind: str, name: str) -> Iterator[None]:
        try:
            with labelled(Label(name, kind)):
                yield
        except (ShapeError, InputError) as error:
            raise type(error)(f"{kind} {name!r}: {error}") from None

    def _size(self, dimension: int | str) -> Size:
        if isinstance(dimension, int):
            return dimension
        scope = self._trace.scope
        stand_in = _FIRST_STAND_IN + _STAND_IN_STEP * len(scope.values)
        return scope.symbol(dimension, scope.values.get(dimension, stand_in), lowest=0)

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Around a primitive's body. It runs again on real sizes, so its guards can go."""
        with self._trace.active(), self._trace.scope.forgetting_guards():
            yield

    def adopt(self, node: Node) -> None:
        """Lists a node, and the constants that it brought along."""
        for new in in_order(node.results, lambda n: () if n in self._labels else n.operands):
            if new.topology not in (None, self):
                raise ShapeError(f"{new.label} belongs to another topology")
            if new not in self._labels:
                self._list(new)

    def _list(self, node: Node) -> None:
        kind, name = (node.label.type, node.label.id) if node.label else ("data", "")
        if name in self._nodes:
            raise ShapeError(f"the name {name!r} is already taken by {self._nodes[name].label}")
        number = len(self._nodes)
        while not name or name in self._nodes:
            name, number = f"{kind}:{number}", number + 1
        ids = [self._labels[operand.node].id for operand in node.operands]
        label = Label(name, kind, tuple(ids), _info(node, ids))
        self._nodes[name], self._labels[node] = node, label
        node.topology, node.label = self, label

    def build(self, trace: Trace, inputs: Mapping[str, Value]) -> Graph:
        """Runs every node again on the sizes of these inputs."""
        known: dict[str, Size] = {}
        values: dict[Value, Value] = {}
        for name, value in inputs.items():
            _learn_sizes(self._nodes[name].results[0], value, known)
        self._check_assumptions(known)
        for node, label in self._labels.items():
            with trace.node(label) as results:
                if isinstance(node.op, Input):
                    results.append(inputs[node.op.name])
                else:
                    results += _apply_again(node, [values[v] for v in node.operands], known, label)
            for written, actual in zip(node.results, results, strict=True):
                values[written] = actual
                _learn_sizes(written, actual, known)
        self._check_assumptions(known)
        with labelled(Label("", "update")):
            updates = {
                name: compute.cast(values[value], self.variables[name][0].dtype)
                for name, value in self.updates.items()
            }
        return trace.finish({name: values[value] for name, value in self.outputs.items()}, updates)

    def _check_assumptions(self, known: Mapping[str, Size]) -> None:
        """The author's own Python code may have branched on a named dimension."""
        for guard in (g for g in self._trace.scope.guards if g.symbols <= known.keys()):
            left, right = (sizes.evaluate(side, known) for side in (guard.left, guard.right))
            if not sizes.RELATIONS[guard.relation](left, right):  # type: ignore[arg-type]
                now = ", ".join(f"{name} is {sizes.present(size)}" for name, size in known.items())
                raise InputError(f"the topology was written assuming that {guard}, but {now}")

    def snapshot(self) -> Topology:
        """A copy that later additions to this topology do not change."""
        copy = Topology()
        copy.__dict__ |= {k: dict(v) if isinstance(v, dict) else v for k, v in vars(self).items()}
        return copy


def _dimension(size: Any) -> int | str:
    if isinstance(size, str):
        return size
    if isinstance(size, int | np.integer) and size >= 0:
        return operator.index(size)
    raise ShapeError(f"a size must be a whole number from 0, or a name; got {size!r}")


def _apply_again(
    node: Node, operands: Sequence[Value], known: Mapping[str, Size], label: Label
) -> Sequence[Value]:
    def actual(size: SymbolicSize) -> Size:
        return sizes.evaluate(size.expression, known)

    op = node.op if isinstance(node.op, Constant) else sizes.map_sizes(node.op, actual)
    try:
        return op.apply(*operands)
    except ShapeError as error:
        raise ShapeError(f"{label}: {error}") from None


def _learn_sizes(written: Value, actual: Value, known: dict[str, Size]) -> None:
    for size, actual_size in zip(written.shape, actual.shape, strict=True):
        symbol = index.as_atom(sizes.index_of(size))
        if isinstance(symbol, index.Symbol):
            known.setdefault(symbol.name, actual_size)


def as_json(item: Any) -> Any:
    if isinstance(item, list | tuple):
        return [as_json(inner) for inner in item]
    is_plain = isinstance(item, bool | int | str | None) or (
        type(item) is float and np.isfinite(item)
    )
    return item if is_plain else str(item)


def _info(node: Node, ids: Sequence[Any]) -> dict[str, Any]:
    if not isinstance(node.op, Call):
        return {}
    primitive, arguments = node.op.primitive, node.op.arguments(ids)
    blocks = (
        primitive.info(**arguments) if primitive.info else {f"{primitive.name} info": arguments}
    )
    return {title: {k: as_json(v) for k, v in block.items()} for title, block in blocks.items()}
