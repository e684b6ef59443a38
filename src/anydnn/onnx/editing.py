"""Changes to a model's own graph, which `Model.save` then writes."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, ValueInfoProto, helper, numpy_helper

from anydnn.errors import InputError, ModelError
from anydnn.onnx.parsing import opsets_of
from anydnn.onnx.tensors import tensor_port
from anydnn.tensor.dtype import Array, is_float

_LAYERS = ("Gemm", "MatMul", "Conv")
_AFTER_A_HEAD = (
    *("Identity", "Cast", "Dropout", "Softmax", "LogSoftmax", "Sigmoid", "Relu"),
    *("Flatten", "Squeeze", "Reshape", "GlobalAveragePool"),
)


@dataclass
class Draft:
    """A model that is being changed, with its initializers apart from it."""

    proto: ModelProto
    weights: dict[str, Array]
    fresh: set[str] = field(default_factory=set)
    """The weights that have learned nothing yet."""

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
        name = node.input[place]
        readers = sum(list(other.input).count(name) for other in self.graph.node)
        if readers > 1 or name not in self.weights:
            name = node.input[place] = self.add_weight(f"{name}_new", array)
        self.weights[name] = array
        return name

    def finished(self) -> ModelProto:
        listed = {port.name for port in self.graph.input}
        inputs = [port for port in self.graph.input if port.name not in self.weights]
        # Before version 4 of the format, each initializer must also be listed as an input.
        for name, array in self.weights.items():
            tensor = numpy_helper.from_array(array, name)
            self.graph.initializer.append(tensor)
            if name in listed or self.proto.ir_version < 4:
                inputs.append(helper.make_tensor_value_info(name, tensor.data_type, array.shape))
        copies = [ValueInfoProto.FromString(port.SerializeToString()) for port in inputs]
        self.graph.ClearField("input")
        self.graph.input.extend(copies)
        return self.proto


def _initial(shape: list[int], inputs: int, dtype: Any, random: np.random.Generator) -> Array:
    return (random.uniform(-1, 1, shape) / math.sqrt(inputs)).astype(dtype)


def _check_classes(classes: int) -> None:
    if not isinstance(classes, int | np.integer) or classes < 1:
        raise InputError(f"the number of classes must be a whole number from 1, got {classes!r}")


def _weight_behind(draft: Draft, name: str) -> Array | None:
    if name in draft.weights or (node := draft.producer(name)) is None:
        return draft.weights.get(name)
    if node.op_type == "Constant" and node.attribute[0].HasField("t"):
        return numpy_helper.to_array(node.attribute[0].t)
    behind = (
        _weight_behind(draft, node.input[0]) if node.op_type in ("Identity", "Transpose") else None
    )
    return behind.T if behind is not None and node.op_type == "Transpose" else behind


def _last_layer(draft: Draft) -> tuple[NodeProto, Array, list[NodeProto]]:
    """The layer behind the first output, its weight, and the nodes after it."""
    name = draft.graph.output[0].name
    after: list[NodeProto] = []
    while node := draft.producer(name):
        if node.op_type in _LAYERS and (weight := _weight_behind(draft, node.input[1])) is not None:
            return node, weight, after
        computed = [n for n in node.input if _weight_behind(draft, n) is None]
        if node.op_type not in _AFTER_A_HEAD and (node.op_type, len(computed)) != ("Add", 1):
            break
        name = computed[0] if node.op_type == "Add" else node.input[0]
        after.append(node)
    end = f"a {node.op_type} node" if node else "no node"
    raise ModelError(
        f"the output {draft.graph.output[0].name!r} comes from {end}, not from a linear layer; "
        "add_head gives an encoder a classifier"
    )


def replace_head(classes: int, seed: int, draft: Draft) -> None:
    _check_classes(classes)
    layer, weight, after = _last_layer(draft)
    options = {a.name: helper.get_attribute_value(a) for a in layer.attribute}
    if options.get("group", 1) != 1:
        raise ModelError("the last layer is a grouped convolution, which cannot be replaced")
    axis = 0 if layer.op_type == "Conv" or options.get("transB") else -1
    shape, old = list(weight.shape), weight.shape[axis]
    shape[axis] = classes
    fresh = _initial(shape, weight.size // old, weight.dtype, np.random.default_rng(seed))
    draft.fresh.add(draft.replace_weight(layer, 1, fresh))
    biases = [(layer, 2)] if any(layer.input[2:]) else []
    for node in after:
        for place, name in enumerate(node.input):
            if (array := _weight_behind(draft, name)) is None:
                continue
            if node.op_type == "Add":
                biases.append((node, place))
            elif node.op_type == "Reshape":
                array = array.copy()
                array[1:][array[1:] == old] = classes
                draft.replace_weight(node, place, array)
    for node, place in biases:
        spatial = weight.ndim - 2 if layer.op_type == "Conv" and node is not layer else 0
        zeros = np.zeros((classes, *[1] * spatial), weight.dtype)
        draft.fresh.add(draft.replace_weight(node, place, zeros))
    sizes = draft.graph.output[0].type.tensor_type.shape.dim
    if sizes:
        sizes[min(1, len(sizes) - 1) if layer.op_type == "Conv" else -1].dim_value = classes
    draft.graph.ClearField("value_info")


def _pooled(draft: Draft, name: str, rank: int, pooling: str) -> str:
    """(batch, features) from tokens (batch, tokens, features) or maps (batch, features, ...)."""
    if rank == 2 or pooling == "none":
        return name
    if rank > 3:
        pooled = draft.add_node("GlobalAveragePool", [name], "head.pooled")
        return draft.add_node("Flatten", [pooled], "head.features")
    if pooling == "first":
        first = draft.add_weight("head.first", np.zeros((), np.int64))
        return draft.add_node("Gather", [name, first], "head.features", axis=1)

    def mean(x: str, stem: str) -> str:
        if opsets_of(draft.proto.opset_import)[""] < 18:
            return draft.add_node("ReduceMean", [x], stem, axes=[1], keepdims=0)
        axes = draft.add_weight(f"{stem}.axes", np.ones(1, np.int64))
        return draft.add_node("ReduceMean", [x, axes], stem, keepdims=0)

    if not any(port.name == "attention_mask" for port in draft.graph.input):
        return mean(name, "head.features")
    element = draft.graph.output[0].type.tensor_type.elem_type
    column = draft.add_weight("head.column", np.array([0, 0, 1], np.int64))
    mask = draft.add_node("Cast", ["attention_mask"], "head.mask", to=element)
    mask = draft.add_node("Reshape", [mask, column], "head.counted")
    total = mean(draft.add_node("Mul", [name, mask], "head.masked"), "head.total")
    return draft.add_node("Div", [total, mean(mask, "head.count")], "head.features")


def add_head(classes: int, pooling: str, seed: int, draft: Draft) -> None:
    _check_classes(classes)
    if pooling not in ("mean", "first", "none"):
        raise InputError(f"pooling must be 'mean', 'first' or 'none', not {pooling!r}")
    output = draft.graph.output[0]
    port = tensor_port(output.name, output.type)
    shape = list(port.shape or ())
    is_map = len(shape) > 3 and pooling != "none"
    features = shape[1 if is_map else -1] if len(shape) > 1 else None
    if not isinstance(features, int) or not is_float(port.dtype):
        raise ModelError(
            f"a head needs floats with a declared number of features, but the output "
            f"{port.name!r} is {port.dtype} {port.shape}"
        )
    initial = _initial([features, classes], features, port.dtype, np.random.default_rng(seed))
    weight = draft.add_weight("head.weight", initial)
    bias = draft.add_weight("head.bias", np.zeros(classes, port.dtype))
    draft.fresh |= {weight, bias}
    pooled = _pooled(draft, port.name, len(shape), pooling)
    product = draft.add_node("MatMul", [pooled, weight], "head.product")
    logits = draft.add_node("Add", [product, bias], "logits")
    sizes = [*(shape[:-1] if pooling == "none" else shape[:1]), classes]
    declared = helper.make_tensor_value_info(logits, output.type.tensor_type.elem_type, sizes)
    draft.graph.output.insert(0, declared)
