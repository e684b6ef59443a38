"""`export`: a topology's inputs, outputs, variables and named dimensions as an ONNX model."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import reduce
from pathlib import Path

from onnx import ModelProto, ValueInfoProto, helper

from anydnn.errors import InputError
from anydnn.expr import index
from anydnn.expr.size import RELATIONS, Guard, Scope, Size, index_of
from anydnn.graph import compute
from anydnn.graph.leaves import Input
from anydnn.graph.node import Label, Value, in_order, labelled
from anydnn.graph.topology import Topology
from anydnn.graph.trace import Graph, Trace
from anydnn.network.network import Compiled, Network
from anydnn.onnx.exporting import saving
from anydnn.onnx.exporting.operators import IR_VERSION, OPSET, operator, scalar
from anydnn.onnx.exporting.writer import File, Writer
from anydnn.onnx.serving.editing import declaration
from anydnn.tensor import dtype as dtypes
from anydnn.tensor.dtype import Array


class _Trace(Trace):
    """Builds the graph with every named dimension symbolic, and notes what each node assumes."""

    def __init__(self) -> None:
        super().__init__(Scope(provisional=True))
        self.assumed: dict[Label, list[Guard]] = {}

    @contextmanager
    def node(self, label: Label) -> Iterator[list[Value]]:
        with self.scope.forgetting_guards(), super().node(label) as results:
            self.scope.guards = {}
            yield results
            self.assumed[label] = list(self.scope.guards)


def _inputs(topology: Topology, scope: Scope) -> dict[str, Value]:
    def size(dimension: int | str | None) -> Size:
        if isinstance(dimension, str):
            return scope.symbol(dimension, topology.stand_ins[dimension], lowest=0)
        return dimension or 0

    return {
        name: Input(name, port.layout([size(n) for n in port.shape or ()]))()
        for name, port in topology.inputs.items()
    }


def _name_of(size: Size) -> str | None:
    symbol = index.as_atom(index_of(size))
    return symbol.name if isinstance(symbol, index.Symbol) else None


def _symbols(inputs: Iterable[Value], graph: Graph) -> dict[str, Value]:
    """Where a run finds each symbolic size: in an input's shape, or in a computed value."""
    found: dict[str, Value] = {}
    for x in inputs:
        shape = operator("Shape", [x], (x.ndim,), dtypes.int64)
        for axis, size in enumerate(x.shape):
            if name := _name_of(size):
                found.setdefault(name, operator("Gather", [shape, scalar(axis)], ()))
    for reading in graph.readings:
        for position, meaning in enumerate(reading.meanings):
            found[str(meaning)] = operator("Gather", [reading.value, scalar(position)], ())
    return found


def _guarded(y: Value, guards: Mapping[Guard, Label | None], scope: Scope) -> Value:
    """y, or an error that names the assumption, for sizes that the graph was not built for."""
    zeros = []
    for guard, label in guards.items():
        with labelled(Label(f"{label or 'the topology'} needs {guard}", "guard")):
            left, right = (scalar(scope.size(side)) for side in (guard.left, guard.right))
            holds = RELATIONS[guard.relation](left, right)  # type: ignore[arg-type]
            zeros.append(compute.require(holds, ""))  # type: ignore[arg-type]
    shape = operator("Shape", [y], (y.ndim,), dtypes.int64)
    return operator("Reshape", [y, reduce(Value.__add__, zeros, shape)], y.shape, allowzero=1)


def _chosen(graph: Graph, outputs: Sequence[str] | None) -> dict[str, Value]:
    if not graph.outputs:
        raise InputError("the topology has no output; call its `output` method")
    names = list(graph.outputs if outputs is None else outputs)
    if isinstance(outputs, str) or not names or not set(names) <= set(graph.outputs):
        raise InputError(
            f"outputs must be a list of some of {list(graph.outputs)}, got {outputs!r}"
        )
    return {name: graph.outputs[name] for name in names}


def _declarations(values: Mapping[str, Value], inputs: Iterable[Value]) -> list[ValueInfoProto]:
    named = {_name_of(size) for x in inputs for size in x.shape}

    def dimension(size: Size) -> int | str | None:
        if isinstance(size, int):
            return size
        return name if (name := _name_of(size)) in named else None

    return [declaration(name, x.dtype, map(dimension, x.shape)) for name, x in values.items()]


def _model(
    topology: Topology, contents: Callable[[str], Array], outputs: Sequence[str] | None
) -> tuple[ModelProto, dict[str, Array]]:
    """The model without its initializers, and those."""
    trace = _Trace()
    inputs = _inputs(topology, trace.scope)
    graph = topology.build(trace, inputs)
    results = _chosen(graph, outputs)
    if clashes := [name for name, y in results.items() if inputs.get(name, y) is not y]:
        raise InputError(f"in ONNX an input and an output cannot share the name {clashes[0]!r}")
    needed = set(in_order(results.values()))
    symbols = _symbols(sorted(inputs.values(), key=lambda x: x.node not in needed), graph)
    file = File([*inputs, *results], contents, symbols)
    writer = Writer(file)
    for y in results.values():
        writer.name(y)

    # An operator checks its own operands, and the shape of its result assumes nothing.
    guards: dict[Guard, Label | None] = dict.fromkeys(trace.scope.guards)
    for label, (first, *_) in trace.results.items():
        if first.node in needed and first.node not in file.native:
            guards |= dict.fromkeys(trace.assumed[label], label)
    for name, y in results.items():
        if name not in inputs:
            writer.give(name, writer.name(_guarded(y, guards, trace.scope) if guards else y))

    kept = {name: x for name, x in inputs.items() if outputs is None or name in file.inputs}
    entries, exits = (_declarations(values, inputs.values()) for values in (kept, results))
    model = helper.make_model(
        helper.make_graph(writer.nodes, "anydnn", entries, exits),
        opset_imports=[helper.make_opsetid("", OPSET)],
        ir_version=IR_VERSION,
        producer_name="anydnn",
    )
    return model, file.initializers


def export(
    source: Network | Topology | Compiled,
    path: str | os.PathLike[str],
    outputs: Sequence[str] | None = None,
) -> None:
    """Writes a network as ONNX, with its variables as they are now, or a topology as they start.

    `outputs` picks some of the declared outputs, and leaves out the inputs that they do not need.
    Updates are not exported. The file appears whole or not at all.
    """
    if not isinstance(source, Network | Topology | Compiled):
        raise TypeError(f"export takes a Network or a Topology, not a {type(source).__name__}")
    topology = source if isinstance(source, Topology) else source.topology

    def contents(name: str) -> Array:
        return source.read(name) if isinstance(source, Network) else topology.variables[name][1]

    # Under a label, the ops that translations are written with stay out of the user's topology.
    with labelled(Label("", "export")):
        proto, initializers = _model(topology, contents, outputs)
    saving.save(proto.SerializeToString(), initializers, {}, Path(path))
