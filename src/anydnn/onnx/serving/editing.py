"""Changes to a model's own graph, which `Model.save` then writes."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from onnx import GraphProto, ModelProto, NodeProto, ValueInfoProto, helper, inliner

from anydnn.onnx.reading.tensors import code_of
from anydnn.tensor.dtype import Array, DType


def declaration(name: str, dtype: DType, shape: Iterable[int | str | None]) -> ValueInfoProto:
    return helper.make_tensor_value_info(name, code_of(dtype), list(shape))


def remove(entries: Any, is_dead: Callable[[Any], bool]) -> None:
    """From a repeated field of a proto."""
    for place in reversed([place for place, entry in enumerate(entries) if is_dead(entry)]):
        del entries[place]


def graphs_in(graph: GraphProto) -> list[GraphProto]:
    """Itself, and then its subgraphs at any depth."""
    return [graph, *graphs_within(*graph.node)]


def graphs_within(*nodes: NodeProto) -> list[GraphProto]:
    return [x for node in nodes for a in node.attribute if a.HasField("g") for x in graphs_in(a.g)]


@dataclass
class Draft:
    """A model that is being changed, with its initializers apart from it."""

    proto: ModelProto
    weights: dict[str, Array]
    fresh: set[str] = field(default_factory=set)
    """The weights that have learned nothing yet."""
    metadata: dict[str, str] = field(default_factory=dict)

    @property
    def graph(self) -> GraphProto:
        return self.proto.graph

    def unused_name(self, stem: str) -> str:
        taken = {*self.weights, *(port.name for port in self.graph.input)}
        taken.update(name for node in self.graph.node for name in node.output)
        return next(
            n for n in (stem, *(f"{stem}_{k}" for k in range(len(taken) + 1))) if n not in taken
        )

    def add_weight(self, stem: str, array: Array) -> str:
        self.weights[name := self.unused_name(stem)] = array
        return name

    def add_node(self, operator: str, inputs: list[str], stem: str, **attributes: Any) -> str:
        name = self.unused_name(stem)
        self.graph.node.append(helper.make_node(operator, inputs, [name], name, **attributes))
        return name

    def producer(self, name: str) -> NodeProto | None:
        return next((node for node in self.graph.node if name in node.output), None)

    def replace_weight(self, node: NodeProto, place: int, array: Array) -> str:
        """For this node alone. The weight keeps its name unless something else reads it."""
        old = name = node.input[place]
        nodes = (other for graph in graphs_in(self.graph) for other in graph.node)
        is_shared = sum(list(other.input).count(name) for other in nodes) > 1
        if is_shared or name not in self.weights:
            name = node.input[place] = self.add_weight(f"{name}_new", array)
        if not is_shared and (maker := self.producer(old)) and maker.op_type == "Constant":
            self.graph.node.remove(maker)
        self.weights[name] = array
        return name

    def copy_for(self, node: NodeProto, place: int) -> NodeProto:
        """The producer of one of the node's inputs, made again for this node alone."""
        maker = self.producer(node.input[place])
        assert maker is not None
        position = list(self.graph.node).index(node)
        self.graph.node.insert(position, maker)
        copy = self.graph.node[position]
        copy.name = copy.output[0] = node.input[place] = self.unused_name(f"{maker.output[0]}_new")
        return copy

    def expand_functions(self) -> None:
        self.proto = inliner.inline_local_functions(self.proto)

    def finished(self) -> ModelProto:
        """Still without the weights, which are never copied."""
        listed = {port.name for port in self.graph.input}
        inputs = [port for port in self.graph.input if port.name not in self.weights]
        # Before version 4 of the format, each initializer must also be listed as an input.
        for name, array in self.weights.items():
            if name in listed or self.proto.ir_version < 4:
                inputs.append(declaration(name, array.dtype, array.shape))
        self.graph.ClearField("input")
        self.graph.input.extend(inputs)
        return self.proto
