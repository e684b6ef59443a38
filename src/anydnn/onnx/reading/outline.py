"""A file's main graph, node by node, whether or not anydnn can run it."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import Any

from onnx import AttributeProto, ModelProto, NodeProto, helper, shape_inference

from anydnn.errors import UnsupportedError
from anydnn.onnx.importing.importer import shown, unused_name
from anydnn.onnx.reading.declarations import NodeArg
from anydnn.onnx.reading.parsing import Parser, name_of, opsets_of
from anydnn.onnx.reading.source import Source, read
from anydnn.onnx.reading.tensors import TensorReader
from anydnn.onnx.serving.boundary import Crossing
from anydnn.onnx.serving.editing import graphs_within

_LARGEST_PARAMETER = 64


@dataclass(frozen=True)
class Outline:
    nodes: list[dict[str, Any]]
    """As `describe()` gives them, and with the same ids. The outputs follow, as nodes."""
    files: list[Path]
    """Those that hold the model."""


def _reads(node: NodeProto) -> Iterator[str]:
    """Its inputs, and whatever its subgraphs name."""
    yield from node.input
    for graph in graphs_within(node):
        yield from (name for step in graph.node for name in step.input)
        yield from (port.name for port in graph.output)


def _in_order(nodes: Sequence[NodeProto]) -> Sequence[int]:
    """The file's own order, if that can run."""
    producers = {name: n for n, node in enumerate(nodes) for name in node.output if name}
    needs = {n: [producers[x] for x in _reads(y) if x in producers] for n, y in enumerate(nodes)}
    if any(max(needed, default=-1) >= n for n, needed in needs.items()):
        with suppress(CycleError):
            return list(TopologicalSorter(needs).static_order())
    return range(len(nodes))


def _layouts(proto: ModelProto) -> dict[str, dict[str, Any]]:
    """The types and shapes that the standard's inference finds. It takes the weights away."""
    graph = proto.graph
    tensors = [(x.name, x.data_type, x.dims) for x in graph.initializer]
    tensors += [(x.values.name, x.values.data_type, x.dims) for x in graph.sparse_initializer]
    weights = [helper.make_tensor_value_info(*tensor) for tensor in tensors]
    small = [x for x in graph.initializer if math.prod(x.dims) <= _LARGEST_PARAMETER]
    declared = {x.name for x in graph.input} | {x.name for x in small}
    graph.input.extend(x for x in weights if x.name not in declared)
    graph.ClearField("initializer")
    graph.initializer.extend(small)
    with suppress(shape_inference.InferenceError, ValueError):
        graph = shape_inference.infer_shapes(proto, data_prop=True).graph
    layouts = {}
    for port in (*graph.value_info, *graph.input, *graph.output, *weights):
        known = NodeArg.of(port)
        sizes = ["?" if n is None or str(n).startswith("unk__") else n for n in known.shape]
        has_shape = port.type.tensor_type.HasField("shape")
        layouts[port.name] = {"data type": known.type, "size": sizes if has_shape else None}
    return layouts


def _attribute(attribute: AttributeProto) -> Any:
    if attribute.HasField("g"):
        return f"a graph of {len(attribute.g.node)} nodes"
    if attribute.HasField("t"):
        return f"a tensor {tuple(attribute.t.dims)}"
    if attribute.type == AttributeProto.STRING:
        return attribute.s.decode(errors="replace")
    if attribute.type == AttributeProto.STRINGS:
        return shown([text.decode(errors="replace") for text in attribute.strings])
    if attribute.type in (AttributeProto.INT, AttributeProto.FLOAT):
        return shown(helper.get_attribute_value(attribute))
    numbers = [*attribute.ints, *attribute.floats]
    return shown(numbers) if numbers else AttributeProto.AttributeType.Name(attribute.type).lower()


def _refusals(attempt: Callable[[Any], object], part: object) -> list[str]:
    try:
        attempt(part)
    except UnsupportedError as error:
        return [str(error)]
    return []


def outline(source: Source, refusals: Sequence[str] = ()) -> Outline:
    """`refusals` are errors from compiling the model, which mark the nodes that they name."""
    proto, origin = read(source)
    graph, opsets, tensors = proto.graph, opsets_of(proto.opset_import), TensorReader(origin)
    lacks = {x.name: _refusals(Crossing.of, x) for x in graph.input}
    kinds = dict.fromkeys(lacks, "input_layout")
    lacks |= {x.name: _refusals(tensors.dense, x) for x in graph.initializer}
    weights = (*graph.initializer, *(x.values for x in graph.sparse_initializer))
    kinds |= {x.name: "data" for x in weights}
    layouts, parser = _layouts(proto), Parser(tensors, proto.functions)
    nodes: dict[str, dict[str, Any]] = {}
    ids, taken = {name: name for name in kinds}, set(kinds)

    def add(name: str, kind: str, reads: Sequence[str], result: str, reasons: list[str]) -> None:
        needs = list(dict.fromkeys(ids[x] for x in reads if x in ids))
        nodes[name] = {"id": name, "type": kind, "dependencies": needs, "users": []}
        nodes[name] |= {"output layout": layouts.get(result), "unsupported": reasons}
        for needed in needs:
            nodes[needed]["users"].append(name)

    for name, kind in kinds.items():
        add(name, kind, (), name, lacks.get(name, []))
    for position in _in_order(graph.node):
        node = graph.node[position]
        written = name_of(node, position)
        name, blame = unused_name(written, taken), f"{node.op_type} {written!r}: "
        reasons = [x.removeprefix(blame) for x in refusals if x.startswith(blame)]
        reasons = parser.lacks(node, opsets) or reasons
        add(name, node.op_type, list(_reads(node)), next(iter(node.output), ""), reasons)
        nodes[name][f"{node.op_type} info"] = {a.name: _attribute(a) for a in node.attribute}
        ids |= dict.fromkeys(filter(None, node.output), name)
    for port in graph.output:
        name = unused_name(port.name, taken)
        add(name, "output", [port.name], port.name, _refusals(Crossing.of, port))
        nodes[name]["name"] = port.name
    return Outline(list(nodes.values()), [*filter(None, [origin.path]), *origin.data_files])
