"""Gives a model a new classifier: in place of its last layer, or after its first output."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Collection, Sequence
from enum import Enum, auto
from typing import Any

import numpy as np
from onnx import NodeProto, helper, numpy_helper

from anydnn.errors import InputError, ModelError
from anydnn.onnx.reading.parsing import Body, opsets_of
from anydnn.onnx.reading.tensors import tensor_port
from anydnn.onnx.serving.editing import Draft, declaration, graphs_within, remove
from anydnn.tensor.dtype import Array, DType, is_float

_LAYERS = ("Gemm", "MatMul", "Conv")
_RESHAPING = ("Flatten", "Squeeze", "Unsqueeze", "Reshape", "Transpose", "Expand")
_REARRANGING = ("Identity", "Cast", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Dropout")
_QUANTISING = ("QuantizeLinear", "DequantizeLinear")
_PASSING = (
    *("Identity", "Cast", "CastLike", "Dropout", "Relu", "Neg", "GlobalAveragePool", "ReduceMean"),
    *("Resize", "Upsample", *_RESHAPING, *_QUANTISING),
)
_EXPONENTIAL = ("Exp", "Softmax", "LogSoftmax", "Sigmoid", "Softplus", "Tanh")
_ON_EXPONENTIALS = ("Log", "Reciprocal", "ReduceSum", "ReduceLogSum", "Clip", "LpNormalization")
_OVER_CLASSES = ("ReduceMax", "ReduceLogSumExp")
_ARITHMETIC = ("Add", "Sub", "Mul", "Div", "Max")
_ABOUT_CLASSES = (
    *("labels", "names", "id2label", "label2id", "label_names", "class_names", "classes"),
    *("categories", "idx_to_class", "class_to_idx", "num_labels", "num_classes", "nc"),
    "problem_type",
    "character",  # the alphabet of a text recogniser of PaddleOCR
)
"""Keys of the metadata that describe the old head."""


class _Kind(Enum):
    """What a value after the last layer is."""

    SCORES = auto()
    PEAK = auto()
    """One number for all of a sample's classes."""
    EXPONENTIAL = auto()
    """Some part of a softmax or a sigmoid."""


def _initial(shape: list[int], inputs: int, dtype: DType, seed: int) -> Array:
    return (np.random.default_rng(seed).uniform(-1, 1, shape) / math.sqrt(inputs)).astype(dtype)


def naming(
    classes: int | Sequence[str], change: Callable[[Draft, int], None]
) -> Callable[[Draft], None]:
    """The change for so many classes. Their names, if they have any, become the model's labels."""
    names = list(classes) if isinstance(classes, list | tuple | np.ndarray) else []
    if not all(isinstance(name, str) for name in names) or len(set(names)) < len(names):
        raise InputError(f"the classes' names must be texts that differ, got {names!r}")
    count = len(names) or classes
    if not isinstance(count, int | np.integer) or count < 1:
        raise InputError(f"the number of classes must be a whole number from 1, got {classes!r}")

    def edit(draft: Draft) -> None:
        change(draft, int(count))
        kept = {k: v for k, v in draft.metadata.items() if k.lower() not in _ABOUT_CLASSES}
        draft.metadata = kept | ({"labels": json.dumps(names)} if names else {})

    return edit


def _weight_behind(draft: Draft, name: str, through: Collection[str] = ()) -> Array | None:
    if name in draft.weights or (node := draft.producer(name)) is None:
        return draft.weights.get(name)
    if node.op_type == "Constant":
        value = helper.get_attribute_value(node.attribute[0])
        return numpy_helper.to_array(value) if node.attribute[0].HasField("t") else np.array(value)
    if node.op_type not in ("Identity", "Transpose", *_QUANTISING, *through):
        return None
    if (behind := _weight_behind(draft, node.input[0], through)) is None:
        return None
    if node.op_type == "DequantizeLinear":
        scale = _weight_behind(draft, node.input[1])
        return None if scale is None else np.zeros(behind.shape, scale.dtype)
    return behind.T if node.op_type == "Transpose" else behind


def _computed_from(draft: Draft, names: Collection[str]) -> set[str]:
    """From their contents, and not from their shapes alone."""
    found, known = set(names), 0
    while known < len(found):  # The file may list its nodes in any order.
        known = len(found)
        for node in draft.graph.node:
            has_subgraph = any(attribute.HasField("g") for attribute in node.attribute)
            read = (
                node.input[:1] if node.op_type in ("Reshape", "Expand", "CastLike") else node.input
            )
            if node.op_type not in ("Shape", "Size") and (has_subgraph or found.intersection(read)):
                found.update(filter(None, node.output))
    return found


def _kind_of(node: NodeProto, operands: Sequence[_Kind]) -> _Kind | None:
    """None for what is no part of a classifier's end, as a normalisation or a SiLU is not."""
    operator = node.op_type
    if operator in _PASSING:
        return operands[0]
    if operator in _EXPONENTIAL:
        return _Kind.EXPONENTIAL
    if operator in _OVER_CLASSES:
        return _Kind.PEAK
    if operator in (*_ARITHMETIC, *_ON_EXPONENTIALS) and _Kind.SCORES not in operands:
        return _Kind.EXPONENTIAL if _Kind.EXPONENTIAL in operands else _Kind.PEAK
    is_shift = operator in ("Add", "Sub") and operands.count(_Kind.SCORES) == 1
    return _Kind.SCORES if is_shift or (operator in _ARITHMETIC and len(operands) == 1) else None


class _Head:
    """The linear layer behind the first output, and the nodes from there to that output."""

    def __init__(self, draft: Draft) -> None:
        self._draft, self._output = draft, draft.graph.output[0].name
        inputs = {port.name for port in draft.graph.input} - draft.weights.keys()
        self._data = _computed_from(draft, inputs)
        self._kinds: dict[str, _Kind] = {}
        self.after: list[NodeProto] = []
        self.biases: list[tuple[NodeProto, int]] = []
        self._walk()
        ends = [node for node in self.after if node.op_type not in _PASSING][-1:]
        if self._kinds[self._output] is _Kind.PEAK or (ends and ends[0].op_type == "Tanh"):
            raise self._refusal(ends[0])

    def _walk(self) -> None:
        waiting = [self._output]
        while waiting:
            if (name := waiting[-1]) in self._kinds:
                waiting.pop()
                continue
            node = self._draft.producer(name)
            if node is None or name not in self._data:
                raise self._refusal(node)
            weight = _weight_behind(self._draft, node.input[1]) if node.op_type in _LAYERS else None
            if weight is not None and not self._kinds:
                self.layer, self.weight, self._kinds[name] = node, weight, _Kind.SCORES
                is_first = node.op_type == "Conv" or _options(node).get("transB")
                self.axis = 0 if is_first else -1
                self.classes = weight.shape[self.axis]
                continue
            known = (*_PASSING, *_EXPONENTIAL, *_ON_EXPONENTIALS, *_OVER_CLASSES, *_ARITHMETIC)
            if node.op_type not in known:
                raise self._refusal(node)
            read = node.input[:1] if node.op_type in _PASSING else node.input
            operands = [operand for operand in read if operand in self._data]
            if unknown := [operand for operand in operands if operand not in self._kinds]:
                waiting += unknown
            else:
                self._add(node, [self._kinds[operand] for operand in operands])

    def _add(self, node: NodeProto, operands: Sequence[_Kind]) -> None:
        if not operands or (kind := _kind_of(node, operands)) is None:
            raise self._refusal(node)
        for place, name in enumerate(node.input if node.op_type in _ARITHMETIC else ()):
            if (array := _weight_behind(self._draft, name, ("Cast", *_RESHAPING))) is None:
                continue
            if (node.op_type, kind, array.size) == ("Add", _Kind.SCORES, self.classes):
                self.biases.append((node, place))
            elif array.size > 1:
                raise self._refusal(node)
        self._kinds[node.output[0]] = kind
        self.after.append(node)

    def _refusal(self, node: NodeProto | None) -> ModelError:
        end = f"a {node.op_type} node" if node else "no node"
        return ModelError(
            f"the output {self._output!r} comes from {end}, not from a linear layer; "
            "add_head gives an encoder a classifier"
        )

    def trailing_axes(self, node: NodeProto) -> int:
        """How many axes follow the classes' where this node adds a bias."""
        if node is self.layer or self.layer.op_type != "Conv":
            return 0
        before = self.after[: self.after.index(node)]
        return 0 if any(other.op_type in _RESHAPING for other in before) else self.weight.ndim - 2


def _options(node: NodeProto) -> dict[str, Any]:
    return {a.name: helper.get_attribute_value(a) for a in node.attribute}


def _resize(draft: Draft, node: NodeProto, place: int, old: int, new: int, first: int = 1) -> None:
    """Changes the number of classes in a shape that the node reads, after the batch's size."""
    name = node.input[place]
    if (sizes := _weight_behind(draft, name)) is not None:
        if (found := np.flatnonzero(sizes.ravel()[first:] == old)).size:
            sizes = sizes.copy()
            sizes.flat[first + found[0]] = new
            draft.replace_weight(node, place, sizes)
    elif (maker := draft.producer(name)) and maker.op_type in ("Concat", "Cast", "Unsqueeze"):
        own = draft.copy_for(node, place)
        for part in range(len(own.input) if own.op_type == "Concat" else 1):
            _resize(draft, own, part, old, new, first if part == 0 else 0)


def _declare_classes(draft: Draft, head: _Head, classes: int) -> None:
    following = _computed_from(draft, head.layer.output)
    for port in draft.graph.output:
        sizes = list(port.type.tensor_type.shape.dim)
        usual = sizes[1:] if head.layer.op_type == "Conv" else sizes[::-1]
        found = [size for size in (*usual, *sizes) if size.dim_value == head.classes]
        if port.name == draft.graph.output[0].name and not found:
            found = usual or sizes
        if found and port.name in following:
            found[0].dim_value = classes
    # An exporter's notes on the weights stay, because they tell parameters from buffers.
    trained = draft.weights.keys() - draft.fresh
    remove(draft.graph.value_info, lambda info: info.name not in trained)


def _head_of(draft: Draft) -> _Head:
    try:
        return _Head(draft)
    except ModelError:
        if not draft.proto.functions:
            raise
        draft.expand_functions()
        return _Head(draft)


def replace_head(draft: Draft, classes: int, seed: int) -> None:
    head = _head_of(draft)
    layer, weight, old = head.layer, head.weight, head.classes
    if _options(layer).get("group", 1) != 1:
        raise ModelError("the last layer is a grouped convolution, which cannot be replaced")
    shape = list(weight.shape)
    shape[head.axis] = classes
    fresh = _initial(shape, weight.size // old, weight.dtype, seed)
    draft.fresh.add(draft.replace_weight(layer, 1, fresh))
    for node, place in [(layer, 2)] * any(layer.input[2:]) + head.biases:
        zeros = np.zeros((classes, *[1] * head.trailing_axes(node)), weight.dtype)
        draft.fresh.add(draft.replace_weight(node, place, zeros))
    for node in head.after:
        if node.op_type in ("Reshape", "Expand"):
            _resize(draft, node, 1, old, classes)
        elif node.op_type == "Resize" and any(node.input[3:]) and "axes" not in _options(node):
            _resize(draft, node, 3, old, classes)
        elif node.op_type in _QUANTISING:  # Its range was the old head's, and it has no gradient.
            node.CopyFrom(helper.make_node("Identity", node.input[:1], node.output, node.name))
    _declare_classes(draft, head, classes)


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


def _add_linear(
    draft: Draft, x: str, initial: Array, stem: str, leading: Sequence[int | str | None]
) -> None:
    """Its result becomes the first output, with the `leading` sizes before the classes'."""
    dtype, classes = initial.dtype, initial.shape[1]
    weight = draft.add_weight("head.weight", initial)
    bias = draft.add_weight("head.bias", np.zeros(classes, dtype))
    draft.fresh |= {weight, bias}
    product = draft.add_node("MatMul", [x, weight], "head.product")
    name = draft.add_node("Add", [product, bias], stem)
    draft.graph.output.insert(0, declaration(name, dtype, [*leading, classes]))


def add_head(draft: Draft, classes: int, pooling: str, seed: int) -> None:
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
    x = _pooled(draft, port.name, len(shape), pooling)
    initial = _initial([features, classes], features, port.dtype, seed)
    _add_linear(draft, x, initial, "logits", shape[:-1] if pooling == "none" else shape[:1])


def linear_head(draft: Draft, outputs: int, seed: int) -> None:
    """A plain linear layer takes the place of the last one and of all that follows it."""
    head, first = _head_of(draft), draft.graph.output[0]
    is_map, x = head.layer.op_type == "Conv", head.layer.input[0]
    if not is_map and any(node.op_type == "ReduceMean" for node in head.after):
        raise ModelError("the last layer's results are averaged, so it cannot be replaced alone")
    features = head.weight.shape[1 if head.axis == 0 else 0]
    name, batch = first.name, (tensor_port(first.name, first.type).shape or (None,))[0]
    _cut(draft, _computed_from(draft, head.layer.output), x)
    x = draft.add_node("GlobalAveragePool", [x], "head.pooled") if is_map else x
    x = draft.add_node("Flatten", [x], "head.features")
    initial = _initial([features, outputs], features, head.weight.dtype, seed)
    _add_linear(draft, x, initial, name, [batch])


def _cut(draft: Draft, gone: Collection[str], kept: str) -> None:
    """Removes these outputs, and whatever neither another output nor `kept` needs."""
    graph = draft.graph
    remove(graph.output, lambda port: port.name in gone)
    needed, known = {kept, *(port.name for port in graph.output)}, 0
    while known < len(needed):
        known = len(needed)
        for node in reversed(graph.node):
            if needed.intersection(node.output):
                inner = [other for g in graphs_within(node) for other in g.node]
                needed.update(filter(None, (*node.input, *node.output)))
                needed.update(x for other in inner for x in other.input if x)
    unused = draft.weights.keys() - needed
    remove(graph.node, lambda node: needed.isdisjoint(node.output))
    remove(graph.value_info, lambda info: info.name not in needed)
    remove(graph.input, lambda port: port.name in unused)
    draft.weights = {name: x for name, x in draft.weights.items() if name in needed}
    draft.fresh -= unused


def last_operator(body: Body, past: Collection[str] = ()) -> str:
    """What computes the first output, short of a bias: logits can look like probabilities."""
    producers = {name: step for step in body.steps for name in step.outputs}
    step = producers.get(body.outputs[0])
    while step:
        computed = [name for name in step.inputs if name not in body.initializers]
        if step.operator in _REARRANGING or step.operator in past:
            step = producers.get(step.inputs[0])
        elif step.operator == "Add" and len(computed) == 1:
            step = producers.get(computed[0])
        else:
            return step.operator
    return ""
