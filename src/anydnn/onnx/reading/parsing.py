"""Checks a model's structure, and turns its messages into the plain form that the importer runs."""

from __future__ import annotations

import heapq
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import field, replace
from typing import Any

import numpy as np
from onnx import AttributeProto, FunctionProto, GraphProto, NodeProto, defs, helper

from anydnn.errors import ModelError, UnsupportedError
from anydnn.onnx.importing import converters  # noqa: F401  (It fills the table.)
from anydnn.onnx.reading import limits
from anydnn.onnx.reading.angles import with_long_angles
from anydnn.onnx.reading.schemas import check_node, check_ranges, schema_of
from anydnn.onnx.reading.tensors import TensorReader
from anydnn.onnx.registry import CONVERTERS, ON_HOST, TRAINING, Converter
from anydnn.records import record
from anydnn.tensor.dtype import Array

OLDEST_OPSET = 7
_LARGEST_REPEATED_BYTES = 1024


@record
class StandardFunction:
    """An operator that the standard defines by other operators, once its input types are known."""

    schema: defs.OpSchema
    node: NodeProto


@record
class Step:
    name: str
    operator: str
    opset: int
    inputs: Sequence[str]
    outputs: Sequence[str]
    attributes: Mapping[str, Any]
    definition: Converter | Body | StandardFunction | None
    """None only in a model that is about to be refused."""

    def __str__(self) -> str:
        return f"{self.operator} {self.name!r}"

    @property
    def needs(self) -> list[str]:
        """Its inputs, and the names that its subgraphs take from outside."""
        if not self.attributes:
            return [*filter(None, self.inputs)]
        bodies = (item for item in self.attributes.values() if isinstance(item, Body))
        return [*filter(None, self.inputs), *(name for body in bodies for name in body.captures)]


@record
class Body:
    """A graph or a function, with its steps in an order that can run."""

    inputs: Sequence[str]
    outputs: Sequence[str]
    steps: Sequence[Step]
    initializers: Mapping[str, Array]
    captures: Mapping[str, str]
    """Each name that it uses without defining it, and the first node that does."""


@record
class Nesting:
    opsets: Mapping[str, int]
    arguments: Mapping[str, AttributeProto] = field(default_factory=dict)
    """Inside a function, the attributes of its call."""
    depth: int = 0


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _key_of(node: NodeProto) -> tuple[str, str, str]:
    return _domain(node.domain), node.op_type, node.overload


def name_of(node: NodeProto, position: int) -> str:
    return node.name or f"{node.op_type}:{position}"


def _check_nesting(depth: int) -> None:
    if depth > limits.NESTING:
        raise ModelError(
            f"subgraphs and functions nest more than {limits.NESTING} deep, or recurse"
        )


def opsets_of(imports: Iterable[Any]) -> dict[str, int]:
    return {_domain(entry.domain): entry.version for entry in imports}


def _has_changed(operator: str, opset: int) -> bool:
    supported = schema_of("", operator, OLDEST_OPSET)
    return supported is not None and supported.since_version > opset


class Parser:
    """Parses one model. What it lacks is collected, so that one error can list it all."""

    def __init__(
        self,
        tensors: TensorReader,
        functions: Iterable[FunctionProto] = (),
        checks_types: bool = True,
    ) -> None:
        self._checks_types = checks_types
        self._tensors = tensors
        self._functions = {(_domain(f.domain), f.name, f.overload): f for f in functions}
        self._missing: dict[str, None] = {}
        self._extents: dict[tuple[str, str, str], tuple[int, int]] = {}
        self._alike: dict[object, Step] = {}

    def model(
        self, graph: GraphProto, opsets: Mapping[str, int], apart: Mapping[str, Array] = {}
    ) -> Body:
        """`apart` are further initializers, which the message does not hold."""
        newest = defs.onnx_opset_version()
        if opsets.get("", newest) > newest:
            raise UnsupportedError(
                f"the model has opset {opsets['']}, but the installed onnx package ends at {newest}"
            )
        if not graph.output or not all(port.name for port in graph.output):
            raise ModelError("the model must have outputs, each with a name")
        nodes, nbytes = self._extent(graph.node, 0)
        limits.check(nodes, limits.NODES, "the number of nodes, counting each call's,")
        limits.check(nbytes, limits.GRAPH_BYTES, "the size in bytes of all function calls")
        try:
            return self.finished(self._graph(graph, Nesting(opsets), apart))
        except UnicodeDecodeError:
            raise ModelError("the model is corrupt: one of its names is not UTF-8") from None

    def _extent(self, nodes: Sequence[NodeProto], depth: int) -> tuple[int, int]:
        """How many nodes there are with every call written out, and how many bytes calls add."""
        _check_nesting(depth)
        parts = [(len(nodes), 0)]
        for node in nodes:
            graphs = (a.g for a in node.attribute if a.type == AttributeProto.GRAPH)
            parts += [self._extent(graph.node, depth + 1) for graph in graphs]
            if function := self._functions.get(key := _key_of(node)):
                if key not in self._extents:
                    count, nbytes = self._extent(function.node, depth + 1)
                    self._extents[key] = count, nbytes + function.ByteSize()
                parts.append(self._extents[key])
        return sum(count for count, _ in parts), sum(nbytes for _, nbytes in parts)

    def finished(self, body: Body) -> Body:
        _closed(body)
        if self._missing:
            raise UnsupportedError(f"unsupported operators: {', '.join(sorted(self._missing))}")
        return body

    @property
    def missing(self) -> list[str]:
        return sorted(self._missing)

    def lacks(self, node: NodeProto, opsets: Mapping[str, int]) -> list[str]:
        """What is missing for this one node of the main graph, its subgraphs and functions."""
        self._missing = {}
        try:
            self._meaning(node, node.name, Nesting(opsets))
        except UnsupportedError as error:
            return [str(error)]
        return self.missing

    def function(
        self, function: FunctionProto, call: Iterable[AttributeProto], outer: Nesting
    ) -> Body:
        arguments = {a.name: a for a in (*function.attribute_proto, *call)}
        opsets = {**outer.opsets, **opsets_of(function.opset_import)}
        nesting = Nesting(opsets, arguments, outer.depth + 1)
        return self._body(function.input, function.output, function.node, {}, nesting)

    def _graph(self, graph: GraphProto, nesting: Nesting, apart: Mapping[str, Array] = {}) -> Body:
        tensors = *graph.initializer, *(sparse.values for sparse in graph.sparse_initializer)
        _check_distinct([*(tensor.name for tensor in tensors), *apart])
        initializers = dict(apart)
        initializers |= {tensor.name: self._tensors.dense(tensor) for tensor in graph.initializer}
        initializers |= {t.values.name: self._tensors.sparse(t) for t in graph.sparse_initializer}
        inputs = [port.name for port in graph.input if port.name not in initializers]
        outputs = [port.name for port in graph.output]
        return self._body(inputs, outputs, graph.node, initializers, nesting)

    def _body(
        self,
        inputs: Sequence[str],
        outputs: Sequence[str],
        nodes: Sequence[NodeProto],
        initializers: Mapping[str, Array],
        nesting: Nesting,
    ) -> Body:
        _check_nesting(nesting.depth)
        steps = [self._step(node, position, nesting) for position, node in enumerate(nodes)]
        steps = [_with_target(step, steps) if _is_gradient(step) else step for step in steps]
        steps = list(with_long_angles(steps, initializers))
        computed = (name for step in steps for name in step.outputs if name)
        defined = _check_distinct([*inputs, *initializers, *computed])
        captures: dict[str, str] = {}
        for user, names in (*((step, step.needs) for step in steps), ("an output", outputs)):
            if not defined.issuperset(names):
                captures |= {name: str(user) for name in names if name and name not in defined}
        return Body(list(inputs), list(outputs), _in_running_order(steps), initializers, captures)

    def _step(self, node: NodeProto, position: int, nesting: Nesting) -> Step:
        name = name_of(node, position)
        inputs, outputs, kind = node.input[:], node.output[:], None
        # Exporters repeat a few kinds of node thousands of times. Each is checked and read once.
        if not nesting.depth and node.ByteSize() <= _LARGEST_REPEATED_BYTES:
            written = [attribute.SerializeToString() for attribute in node.attribute]
            kind = *_key_of(node), len(inputs), len(outputs), *written
        while len(outputs) > 1 and not outputs[-1]:
            outputs.pop()
        if x := self._alike.get(kind):
            return Step(name, x.operator, x.opset, inputs, outputs, x.attributes, x.definition)
        opset, attributes, definition = self._meaning(node, name, nesting)
        step = Step(name, node.op_type, opset, inputs, outputs, attributes, definition)
        if kind and isinstance(definition, Converter):
            self._alike[kind] = step
        return step

    def _meaning(
        self, node: NodeProto, name: str, nesting: Nesting
    ) -> tuple[int, dict[str, Any], Converter | Body | StandardFunction | None]:
        domain = _domain(node.domain)
        given = _resolved(node.attribute, nesting.arguments)
        try:
            if domain not in nesting.opsets and not domain:
                raise ModelError("the model does not declare the default operator set")
            opset = nesting.opsets.get(domain, 1)
            definition = self._definition(node, given, domain, opset, nesting)
            attributes = {a.name: self._attribute(a, nesting) for a in given}
        except (ModelError, UnsupportedError) as error:
            if nesting.depth:
                raise
            raise type(error)(f"{node.op_type} {name!r}: {error}") from None
        return opset, attributes, definition

    def _definition(
        self,
        node: NodeProto,
        given: list[AttributeProto],
        domain: str,
        opset: int,
        nesting: Nesting,
    ) -> Converter | Body | StandardFunction | None:
        if function := self._functions.get(_key_of(node)):
            return _closed(self.function(function, given, nesting))
        schema = schema_of(domain, node.op_type, opset)
        title = f"{domain}.{node.op_type}".lstrip(".")
        if opset < OLDEST_OPSET and not domain and _has_changed(node.op_type, opset):
            outdated = f"{title} before opset {OLDEST_OPSET} (onnx.version_converter updates it)"
            self._missing[outdated] = None
            return None
        if schema:
            check_node(schema, node, given)
        if schema or (domain, node.op_type) in CONVERTERS:
            check_ranges(node.op_type, given)
        if nesting.depth and node.op_type in ON_HOST:
            self._missing[f"{title} in a subgraph or function"] = None
        if converter := CONVERTERS.get((domain, node.op_type)):
            lacking = (a.name for a in given if not converter.takes(a.name))
            self._missing.update({f"{title} with the attribute {name}": None for name in lacking})
            return converter if self._checks_types else converter.unchecked
        if schema and (schema.has_function or schema.has_context_dependent_function):  # type: ignore[attr-defined]
            call = NodeProto(
                op_type=node.op_type, input=node.input, output=node.output, attribute=given
            )
            return StandardFunction(schema, call)
        self._missing[title] = None
        return None

    def _attribute(self, attribute: AttributeProto, nesting: Nesting) -> Any:
        match attribute.type:
            case AttributeProto.GRAPH:
                return self._graph(attribute.g, replace(nesting, depth=nesting.depth + 1))
            case AttributeProto.TENSOR:
                return np.asarray(self._tensors.dense(attribute.t))
            case AttributeProto.SPARSE_TENSOR:
                return self._tensors.sparse(attribute.sparse_tensor)
            case AttributeProto.STRING:
                return attribute.s.decode(errors="replace")
            case AttributeProto.STRINGS:
                return [text.decode(errors="replace") for text in attribute.strings]
            case AttributeProto.UNDEFINED:
                raise ModelError(f"the attribute {attribute.name} has no type")
        return helper.get_attribute_value(attribute)


def _check_distinct(names: Iterable[str]) -> set[str]:
    defined: set[str] = set()
    for name in names:
        if not isinstance(name, str):
            raise ModelError(f"the model is corrupt: the name {name!r} is not UTF-8")
        if name in defined:
            raise ModelError(f"the name {name!r} is defined twice")
        defined.add(name)
    return defined


def between(steps: Sequence[Step], inputs: Sequence[str], outputs: Sequence[str]) -> Body:
    """The steps that lead from some names to others. Whatever else they need is captured."""
    producers = {name: step for step in steps for name in step.outputs}
    seen, waiting, chosen = set(inputs), list(outputs), set()
    captures: dict[str, str] = {}
    while waiting:
        if (name := waiting.pop()) not in seen:
            seen.add(name)
            if step := producers.get(name):
                chosen.add(id(step))
                waiting += step.needs
            else:
                captures[name] = ""
    kept = [
        replace(step, outputs=["" if name in inputs else name for name in step.outputs])
        for step in steps
        if id(step) in chosen
    ]
    return Body(inputs, outputs, _in_running_order(kept), {}, captures)


def _is_gradient(step: Step) -> bool:
    return step.definition is CONVERTERS[TRAINING, "Gradient"]


def _with_target(step: Step, steps: Sequence[Step]) -> Step:
    """A Gradient names a part of its own graph, which it gets as a subgraph in place of `y`."""
    given = step.attributes
    if not {"xs", "y"} <= given.keys():
        raise ModelError(f"{step} needs the attributes xs and y")
    target = between(steps, [*given["xs"], *given.get("zs", [])], [given["y"]])
    if any(map(_is_gradient, target.steps)):
        raise UnsupportedError(f"{step}: a Gradient of a Gradient is not implemented")
    return replace(step, attributes={**given, "y": target})


def _closed(body: Body) -> Body:
    for name, user in body.captures.items():
        raise ModelError(f"{user} needs {name!r}, which no node, input or initializer gives")
    return body


def _resolved(
    attributes: Iterable[AttributeProto], arguments: Mapping[str, AttributeProto]
) -> list[AttributeProto]:
    """Each reference to an attribute of the enclosing function replaced, or dropped if unset."""
    resolved = []
    for attribute in attributes:
        if not attribute.ref_attr_name:
            resolved.append(attribute)
        elif attribute.ref_attr_name in arguments:
            resolved.append(AttributeProto())
            resolved[-1].CopyFrom(arguments[attribute.ref_attr_name])
            resolved[-1].name = attribute.name
    return resolved


def _in_running_order(steps: Sequence[Step]) -> list[Step]:
    """The file's own order wherever that can run."""
    producers = {name: position for position, step in enumerate(steps) for name in step.outputs}
    waiting = [{producers[name] for name in step.needs if name in producers} for step in steps]
    if all(max(needed) < position for position, needed in enumerate(waiting) if needed):
        return list(steps)
    from graphlib import CycleError, TopologicalSorter

    sorter = TopologicalSorter(dict(enumerate(waiting)))
    try:
        sorter.prepare()
    except CycleError as error:
        raise ModelError(f"the graph has a cycle through {steps[min(error.args[1])]}") from None
    ready: list[int] = []
    order = []
    while sorter.is_active():
        for position in sorter.get_ready():
            heapq.heappush(ready, position)
        sorter.done(first := heapq.heappop(ready))
        order.append(steps[first])
    return order
