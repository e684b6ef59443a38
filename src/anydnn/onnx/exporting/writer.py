"""Writes a graph's values as ONNX nodes, with a subgraph for each loop's body and each branch."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import reduce
from typing import Any, NamedTuple

from onnx import GraphProto, NodeProto, ValueInfoProto, helper

from anydnn.errors import UnsupportedError
from anydnn.expr import index
from anydnn.expr.index import Index
from anydnn.expr.size import Shape, index_of
from anydnn.graph.control import Carried, Cond, Loop
from anydnn.graph.leaves import Constant, Input, SizeValue, Variable, constant
from anydnn.graph.node import Label, Node, Value, in_order, labelled
from anydnn.graph.primitive import Call
from anydnn.onnx.exporting.core import translate_core
from anydnn.onnx.exporting.operators import Operator, Retyped, retyped, scalar, vector
from anydnn.onnx.exporting.primitives import translate_primitive
from anydnn.onnx.reading.tensors import code_of
from anydnn.onnx.serving.editing import declaration
from anydnn.tensor import dtype as dtypes
from anydnn.tensor.dtype import Array, DType

_WRITTEN_AS_THEY_ARE = (
    Operator,
    Retyped,
    Input,
    Variable,
    Constant,
    SizeValue,
    Carried,
    Loop,
    Cond,
)


class _Held(NamedTuple):
    """A tensor of the file. Its type may be another float than that of the value that it serves."""

    name: str
    dtype: DType


def _fixed(shape: Shape) -> list[int | None]:
    return [size if isinstance(size, int) else None for size in shape]


class File:
    """What all the graphs of one model share."""

    def __init__(
        self,
        reserved: Iterable[str],
        variables: Callable[[str], Array],
        symbols: Mapping[str, Value],
    ) -> None:
        self.initializers: dict[str, Array] = {}
        self.symbols = symbols
        """For each named size, the scalar that holds it."""
        self.native: set[Node] = set()
        """The primitives that became an operator of their own."""
        self.inputs: set[str] = set()
        """Those that some node reads."""
        self._variables, self._taken = variables, dict.fromkeys(reserved, 0)
        self._stored: dict[Constant | str, str] = {}
        self._translations: dict[Node, Sequence[Value]] = {}

    def fresh(self, wanted: str) -> str:
        name = wanted
        while name in self._taken:
            self._taken[wanted] += 1
            name = f"{wanted}_{self._taken[wanted]}"
        self._taken[name] = 0
        return name

    def variable(self, name: str) -> str:
        if name not in self._stored:
            self._store(name, name, self._variables(name))
        return self._stored[name]

    def constant(self, op: Constant) -> str:
        if op not in self._stored:
            self._store(op, "constant", op.array)
        return self._stored[op]

    def _store(self, key: Constant | str, name: str, array: Array) -> None:
        self._stored[key] = self.fresh(name)
        self.initializers[self._stored[key]] = array

    def needs(self, node: Node) -> Sequence[Value]:
        if isinstance(node.op, _WRITTEN_AS_THEY_ARE):
            return node.op.eager_operands(node)
        if node not in self._translations:
            with labelled(node.label or Label("constant", "data")):
                found = self._translated(node)
                pairs = zip(found, node.results, strict=True)
                self._translations[node] = [retyped(x, result.dtype) for x, result in pairs]
        return self._translations[node]

    def _translated(self, node: Node) -> Sequence[Value]:
        try:
            if not isinstance(node.op, Call):
                return [translate_core(node)]
            found = translate_primitive(node, node.op)
        except UnsupportedError as error:
            raise UnsupportedError(f"{node.label} cannot be exported: {error}") from None
        if found:
            self.native.add(node)
        return found or node.expansion


class Writer:
    """One graph. It sees what the graphs around it have written."""

    def __init__(self, file: File, outer: Writer | None = None) -> None:
        self.file, self.nodes = file, list[NodeProto]()
        self._known: ChainMap[object, Any] = outer._known.new_child() if outer else ChainMap()
        """The tensor for each value and each carried position, and the outputs of each node."""

    def emit(
        self, type: str, inputs: Sequence[str], outputs: int = 1, stem: str = "", **attributes: Any
    ) -> list[str]:
        """Adds a node, unless an equal one is there already. An attribute of None is left out."""
        node = helper.make_node(type, inputs, [], **attributes)
        key = node.SerializeToString(), outputs
        if key not in self._known:
            node.output.extend(
                self.file.fresh(f"{stem}/{type}".lstrip("/")) for _ in range(outputs)
            )
            node.name = node.output[0]
            self.nodes.append(node)
            self._known[key] = list(node.output)
        return self._known[key]  # type: ignore[no-any-return]

    def name(self, value: Value) -> str:
        """The tensor that holds a value in the value's own type, written now if it is new."""
        if value not in self._known:
            for node in in_order([value], self._unwritten):
                if node.results[0] not in self._known:
                    self._known.update(zip(node.results, self._write(node), strict=True))
        name, dtype = self._known[value]
        if dtype != value.dtype:
            (name,) = self.emit("Cast", [name], to=code_of(value.dtype))
        return str(name)

    def give(self, name: str, source: str) -> None:
        """A graph's output needs a node of that graph behind it."""
        self.nodes.append(helper.make_node("Identity", [source], [name], self.file.fresh("output")))

    def _unwritten(self, node: Node) -> Sequence[Value]:
        return () if node.results[0] in self._known else self.file.needs(node)

    def _write(self, node: Node) -> list[_Held]:
        op, stem = node.op, node.label.id if node.label else ""
        match op:
            case Input():
                names = [op.name]
                self.file.inputs.add(op.name)
            case Variable():
                names = [self.file.variable(op.name)]
            case Constant():
                names = [self.file.constant(op)]
            case SizeValue():
                names = [self.size(index_of(op.size))]
            case Carried():
                names = [self._known[op.loop, op.position]]
            case Operator():
                supply = map(self.name, node.operands)
                inputs = [next(supply) if is_given else "" for is_given in op.present]
                while not inputs[-1]:
                    inputs.pop()
                names = self.emit(op.type, inputs, len(node.results), stem, **op.attributes)
            case Cond():
                names = self._branch(node, op, stem)
            case Loop():
                names = self._loop(node, op, stem)
            case _:
                return [self._known[x] for x in self.file.needs(node)]
        return [_Held(name, x.dtype) for name, x in zip(names, node.results, strict=True)]

    def size(self, expression: Index) -> str:
        """An int64 scalar."""
        if isinstance(expression, int):
            return self.name(scalar(expression))
        terms = []
        for atoms, coefficient in index.terms_of(expression):
            factors = [*map(self._atom, atoms)]
            factors += [] if factors and coefficient == 1 else [self.size(coefficient)]
            terms.append(reduce(lambda *pair: self.emit("Mul", pair)[0], factors))
        return reduce(lambda *pair: self.emit("Add", pair)[0], terms)

    def _atom(self, atom: index.Atom) -> str:
        if isinstance(atom, index.Symbol):
            return self.name(self.file.symbols[atom.name])
        assert isinstance(atom, index.Binary)
        left, right = self.size(atom.left), self.size(atom.right)
        if isinstance(atom, index.Minimum | index.Maximum):
            return self.emit("Min" if isinstance(atom, index.Minimum) else "Max", [left, right])[0]
        if not isinstance(atom.right, int):  # a divisor is an extent, which may be 0
            (right,) = self.emit("Max", [right, self.size(1)])
        rest = self.emit("Mod", [left, right])
        if isinstance(atom, index.Remainder):
            return rest[0]
        return self.emit("Div", [*self.emit("Sub", [left, *rest]), right])[0]

    def _subgraph(self, inputs: Sequence[ValueInfoProto], results: Sequence[Value]) -> GraphProto:
        outputs = [
            declaration(self.file.fresh("result"), x.dtype, _fixed(x.shape)) for x in results
        ]
        for output, x in zip(outputs, results, strict=True):
            self.give(output.name, self.name(x))
        return helper.make_graph(self.nodes, self.file.fresh("body"), inputs, outputs)

    def _branch(self, node: Node, op: Cond, stem: str) -> list[str]:
        chosen, other = (
            Writer(self.file, self)._subgraph([], x) for x in op.branches(node.operands)
        )
        condition, results = self.name(node.operands[0]), len(node.results)
        return self.emit("If", [condition], results, stem, then_branch=chosen, else_branch=other)

    def _loop(self, node: Node, op: Loop, stem: str) -> list[str]:
        initial, following, outputs = op.split(node.operands)

        def goes_on(carried: Sequence[Value]) -> Value:
            return constant(True) if op.until is None else ~carried[op.until].reshape(())

        body = Writer(self.file, self)
        types = [((), dtypes.int64), *((x.shape, x.dtype) for x in initial)]
        handed = [
            declaration(self.file.fresh("carried"), dtype, _fixed(shape)) for shape, dtype in types
        ]
        body._known.update({(op.loop, position): x.name for position, x in enumerate(handed)})
        handed.insert(1, declaration(self.file.fresh("condition"), dtypes.bool_, ()))
        graph = body._subgraph(handed, [goes_on(following), *following, *outputs])
        inputs = list(map(self.name, [scalar(op.count), goes_on(initial), *initial]))
        names = self.emit("Loop", inputs, len(node.results), stem, body=graph)
        stacks = zip(names[op.carried :], node.results[op.carried :], strict=True)
        return [*names[: op.carried], *(self._filled_up(*stack, op) for stack in stacks)]

    def _filled_up(self, name: str, stacked: Value, op: Loop) -> str:
        """ONNX stacks only the steps that were taken, and after none it cannot know the shape."""
        shape = self.name(vector(stacked.shape))
        if op.until is not None:
            (flat,) = self.emit("Reshape", [name, self.name(vector([-1]))])
            missing = self.emit(
                "Sub", [self.name(vector([stacked.size])), *self.emit("Shape", [flat])]
            )
            pads = self.emit("Concat", [self.name(vector([0])), *missing], axis=0)
            (name,) = self.emit("Pad", [flat, *pads])
        return self.emit("Reshape", [name, shape], allowzero=1)[0]
