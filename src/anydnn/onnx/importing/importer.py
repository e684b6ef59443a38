"""Runs a parsed model's converters on the inputs of one compilation."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from onnx import FunctionProto, TypeProto, defs, helper
from onnx.shape_inference import InferenceError

from anydnn.errors import Error, ModelError, ShapeError, UnsupportedError
from anydnn.graph.node import Label, Value, labelled
from anydnn.graph.topology import as_json
from anydnn.graph.trace import Trace
from anydnn.network.store import WeightStore
from anydnn.onnx.importing import folding, randomness
from anydnn.onnx.importing.constants import named_leaf
from anydnn.onnx.importing.items import Item, Subgraph, tensor_of, values_of
from anydnn.onnx.importing.ragged import Ragged
from anydnn.onnx.reading import limits
from anydnn.onnx.reading.parsing import Body, Nesting, Parser, StandardFunction, Step
from anydnn.onnx.reading.schemas import check_types, typed_by
from anydnn.onnx.reading.source import Provenance
from anydnn.onnx.reading.tensors import TensorReader, code_of
from anydnn.onnx.registry import CONVERTERS, Converter
from anydnn.tensor.dtype import Array

Names = MutableMapping[str, Item]

_COMPARING = "Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"
_ROUNDING = frozenset(["Cast", "CastLike", "Ceil", "Floor", "Round", *_COMPARING])
_LONGEST_SHOWN = 64


class MisfitError(ModelError, ShapeError):
    """A node's operands and attributes do not fit together, by the model's fault or an input's."""


def import_graph(
    body: Body, store: WeightStore, trace: Trace, inputs: Mapping[str, Item]
) -> tuple[dict[str, Item], dict[str, Value]]:
    """The outputs and the updates. Each input, initializer and node is one node of the trace."""

    def assume(name: str) -> Array:
        return trace.weights_read.setdefault(name, store.contents(name))

    def fixed(name: str, array: Array) -> Item:
        if name not in store.constants:
            return tensor_of(array)
        return tensor_of(array, named_leaf(name, store.constants[name], trace.weights_read))

    names: dict[str, Item] = {}
    ids: dict[str, str] = {}
    weights: Mapping[str, Callable[[], Any]] = {
        name: partial(assume, name) for name in store.names if name in body.initializers
    }
    for name in (*body.inputs, *body.initializers):
        kind = "input_layout" if name in inputs else "mutable_data" if name in weights else "data"
        with trace.node(Label(name, kind)) as results:
            if name in inputs:
                names[name] = inputs[name]
            elif name in weights:
                names[name] = store.variable(name)
            else:
                names[name] = fixed(name, body.initializers[name])
            results += values_of(names[name])
        ids[name] = name
    taken, importer, trace.weight_readers = set(ids), _Importer(store), weights
    for step in body.steps:
        label = _label(step, ids, taken)
        with trace.node(label) as results:
            importer.run_once(step, names)
            if step.operator == "Constant" and (name := step.outputs[0]) in store.constants:
                names[name] = fixed(name, step.attributes["value"])
            results += [v for name in step.outputs if name for v in values_of(names[name])]
        ids.update(dict.fromkeys(step.outputs, label.id))
    with labelled(Label("", "update")):
        return {name: names[name] for name in body.outputs}, importer.stream.updates()


def unused_name(wanted: str, taken: set[str]) -> str:
    """Takes it."""
    name, number = wanted, len(taken)
    while name in taken:
        name, number = f"{wanted}:{number}", number + 1
    taken.add(name)
    return name


def _label(step: Step, ids: Mapping[str, str], taken: set[str]) -> Label:
    name = unused_name(step.name, taken)
    info = {key: shown(attribute) for key, attribute in step.attributes.items()}
    dependencies = tuple(ids[needed] for needed in step.needs)
    return Label(name, step.operator, dependencies, {f"{step.operator} info": info})


def shown(attribute: Any) -> Any:
    if isinstance(attribute, np.ndarray):
        return f"{attribute.dtype} {attribute.shape}"
    if isinstance(attribute, list) and len(attribute) > _LONGEST_SHOWN:
        return f"a list of {len(attribute)}"
    is_graph = isinstance(attribute, Body)
    return f"a graph of {len(attribute.steps)} nodes" if is_graph else as_json(attribute)


def _ends_of(items: Sequence[Item]) -> list[Value]:
    """Of a sequence only the last few, or one that grows in a loop would take quadratic time."""
    return [value for item in items for value in values_of(item)[-8:]]


def _appends_to(body: Body, source: int, result: int) -> bool:
    if source >= len(body.inputs):
        return False
    name, appends = body.inputs[source], 0
    for step in body.steps:
        if name in step.needs:
            is_append = step.definition is CONVERTERS["", "SequenceInsert"] and len(step.needs) == 2
            if not (is_append or step.definition is CONVERTERS["", "Identity"]):
                return False
            if name in body.outputs or sum(x.needs.count(name) for x in body.steps) > 1:
                return False
            name, appends = step.outputs[0], appends + is_append
    return appends == 1 and [n for n, x in enumerate(body.outputs) if x == name] == [result]


class _Importer:
    def __init__(self, store: WeightStore) -> None:
        self.budget, self.stream = limits.Budget(), randomness.RandomStream(store)
        self._searched: dict[Value, Item] = {}

    def run_once(self, step: Step, names: Names) -> None:
        """Exporters repeat NonZero for each use of one mask, and each would cost a run a wait."""
        mask = names.get(step.inputs[0]) if step.definition is CONVERTERS["", "NonZero"] else None
        if not isinstance(mask, Value):
            self._run(step, names)
        elif mask in self._searched:
            names[step.outputs[0]] = self._searched[mask]
        else:
            self._run(step, names)
            self._searched[mask] = names[step.outputs[0]]

    def _call(self, body: Body, outer: Names, *inputs: Item) -> list[Item]:
        """A subgraph's or function's outputs. Its nodes count as part of the node that holds it."""
        if len(inputs) != len(body.inputs):
            raise ModelError(f"its body has {len(body.inputs)} inputs, but is given {len(inputs)}")
        own: dict[str, Item] = {name: tensor_of(array) for name, array in body.initializers.items()}
        names = ChainMap(own | dict(zip(body.inputs, inputs, strict=True)), outer)
        for step in body.steps:
            self._run(step, names)
        return [names[name] if name else None for name in body.outputs]

    def _subgraph(self, body: Body, outer: Names) -> Subgraph:
        run = partial(self._call, body, outer)
        return Subgraph(run, self.budget, self.stream, partial(_appends_to, body))

    def _may_fold(self, step: Step, inputs: Sequence[Value]) -> bool:
        """Fractions of sizes stay as written, until something makes whole numbers of them."""
        if step.operator in _ROUNDING:
            return self.budget.are_constants(inputs)
        return all(map(folding.is_known, inputs))

    def _run(self, step: Step, names: Names) -> None:
        inputs = [names[name] if name else None for name in step.inputs]
        try:
            outputs = self._convert(step, inputs, names)
            if any(step.outputs[len(outputs) :]):
                raise UnsupportedError(f"it gives {len(outputs)} outputs, not {len(step.outputs)}")
            if self._may_fold(step, _ends_of(inputs)):
                outputs = [folding.folded(x) if isinstance(x, Value) else x for x in outputs]
            needed = _ends_of([names[name] for name in step.needs])
            self.budget.add_node(needed, _ends_of(outputs))
        except Error as error:
            kind = MisfitError if isinstance(error, ShapeError) else type(error)
            raise kind(f"{step}: {str(error).removeprefix(f'{step}: ')}") from error.__cause__
        except (
            ArithmeticError,
            AttributeError,
            LookupError,
            MemoryError,
            TypeError,
            ValueError,
        ) as error:
            raise ModelError(
                f"{step}: its inputs and attributes do not fit together ({error})"
            ) from error
        names.update((name, x) for name, x in zip(step.outputs, outputs, strict=False) if name)

    def _convert(self, step: Step, inputs: Sequence[Item], names: Names) -> list[Item]:
        definition = step.definition
        if isinstance(definition, Converter):
            attributes: dict[str, Any] = {
                key: self._subgraph(attribute, names) if isinstance(attribute, Body) else attribute
                for key, attribute in step.attributes.items()
            }
            attributes["stream"] = self.stream
            return definition(inputs, attributes, step.opset, len(step.outputs))
        if isinstance(definition, StandardFunction):
            check_types(definition.schema.domain, definition.schema.name, inputs)
            body = _expanded(definition, step.opset, inputs)
            return typed_by(definition.schema, inputs, self._call_function(body, names, inputs))
        assert definition is not None
        return self._call_function(definition, names, inputs)

    def _call_function(self, body: Body, names: Names, inputs: Sequence[Item]) -> list[Item]:
        return self._call(body, names, *inputs, *[None] * (len(body.inputs) - len(inputs)))


def _type_of(item: Item, specialised: bool) -> TypeProto:
    if item is None:
        return TypeProto()
    values = values_of(item)
    if isinstance(item, list | Ragged):
        return helper.make_sequence_type_proto(_type_of(values[0] if values else None, specialised))
    shape = [int(n) if specialised or isinstance(n, int) else None for n in values[0].shape]
    return helper.make_tensor_type_proto(code_of(item.dtype), shape)


def _standard_body(
    standard: StandardFunction, opset: int, inputs: Sequence[Item]
) -> tuple[FunctionProto, int]:
    """The standard's own definition for these input types, and the opset that it is written in."""
    schema: Any = standard.schema
    versions = schema.context_dependent_function_opset_versions or schema.function_opset_versions
    version = max((v for v in versions if v <= opset), default=min(versions))
    if not schema.has_context_dependent_function:
        return FunctionProto.FromString(schema.get_function_with_opset_version(version)), version
    call = standard.node.SerializeToString()
    for specialised in (False, True):  # a few bodies exist only for known sizes
        types = [_type_of(item, specialised).SerializeToString() for item in inputs]
        try:
            found = schema.get_context_dependent_function_with_opset_version(version, call, types)
        except InferenceError as error:
            raise ModelError(str(error)) from None
        if found:
            return FunctionProto.FromString(found), version
    raise ModelError("the standard gives no definition for these inputs and attributes")


def _expanded(standard: StandardFunction, opset: int, inputs: Sequence[Item]) -> Body:
    function, version = _standard_body(standard, opset, inputs)
    computed = {name for node in function.node for name in node.output}
    # The body leaves out optional outputs that the node does not ask for.
    function.output[:] = [name if name in computed else "" for name in function.output]
    declared = standard.schema.attributes.values()
    defaults = [attribute.default_value for attribute in declared if attribute.default_value.name]
    parser = Parser(TensorReader(Provenance()), checks_types=False)  # FlexAttention mixes types
    nesting = Nesting({"": defs.onnx_opset_version(), standard.schema.domain: version})
    body = parser.function(function, [*defaults, *standard.node.attribute], nesting)
    if body.captures:
        raise UnsupportedError("its subgraphs cannot use names from outside them")
    return parser.finished(body)
