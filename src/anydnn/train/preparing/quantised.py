"""Adapters for quantised layers. Merging would round them away, so they are nodes of the model."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import numpy as np
from onnx import NodeProto, helper

from anydnn import ops
from anydnn.errors import InputError
from anydnn.graph.node import Value
from anydnn.onnx.reading.parsing import Body, Step
from anydnn.onnx.serving.editing import Draft
from anydnn.onnx.serving.model import Model
from anydnn.tensor.dtype import Array, DType, is_float
from anydnn.train.forward import Choices, Lora
from anydnn.train.preparing.flattening import Flattened
from anydnn.train.preparing.learnable import after_the_last_layer, with_gradients
from anydnn.train.preparing.lora import first_factor
from anydnn.train.preparing.rounding import ROUNDING, with_gradients_through_rounding
from anydnn.train.preparing.steps import converted_by, stored_tensors

_DOWN, _UP, _SCALE = ".lora_A", ".lora_B", ".lora_scale"
_REPEAT = re.compile(r"#\d+$")


@dataclass(frozen=True)
class Layer:
    """A product or a convolution with quantised weights. It names values of the file's graph."""

    weight: str
    input: str
    output: str
    shape: tuple[int, ...]
    """Its outputs, its inputs, and any taps."""
    dtype: DType
    geometry: Mapping[str, Any] = field(default_factory=dict)
    """A convolution's attributes."""


@dataclass(frozen=True)
class Attached:
    """The initializers of one layer's adapter."""

    weight: str
    down: str
    up: str
    rank: int
    scale: float


class _Finder:
    def __init__(self, body: Body) -> None:
        self._tensors = stored_tensors(body)
        self._own = {*body.inputs, *(name for step in body.steps for name in step.outputs)}
        self.body = with_gradients_through_rounding(body)
        self._makers = {name: step for step in self.body.steps for name in step.outputs}
        self._biased = {s.inputs[0]: s.outputs[0] for s in self.body.steps if s.operator == "Add"}

    def _behind(self, name: str, operator: str) -> str:
        step = self._makers.get(name)
        return step.inputs[0] if step and step.operator == operator else name

    def _weights(self, step: Step) -> tuple[str, tuple[int, ...], str] | None:
        """Their name, their shape with the outputs first, and the name of their scales."""
        options = step.attributes
        if step.operator in ("MatMulNBits", "MatMulBnb4"):
            return step.inputs[1], (options["N"], options["K"]), step.inputs[2]
        is_plain = not options.get("transA") and options.get("group", 1) == 1
        if step.operator not in ("MatMul", "Gemm", "Conv") or not is_plain:
            return None
        maker, outputs_first = self._makers.get(step.inputs[1]), bool(options.get("transB"))
        if maker and maker.operator == "Transpose":
            outputs_first ^= list(maker.attributes.get("perm", [1, 0])) == [1, 0]
            maker = self._makers.get(maker.inputs[0]) if step.operator != "Conv" else None
        if not maker or maker.operator != "DequantizeLinear":
            return None
        name = self._behind(maker.inputs[0], "QuantizeLinear")
        if name not in self._tensors:
            return None
        shape = self._tensors[name].shape
        if step.operator == "Conv":
            return name, shape, maker.inputs[1]
        shape = shape if outputs_first else shape[::-1]
        return (name, shape, maker.inputs[1]) if len(shape) == 2 else None

    def layer(self, step: Step) -> Layer | None:
        if not (found := self._weights(step)):
            return None
        weight, shape, scales = found
        x, y = self._behind(step.inputs[0], ROUNDING), step.outputs[0]
        y = y if y in self._own else self._biased.get(y, y)
        if not {x, y} <= self._own or scales not in self._tensors:
            return None
        dtype, geometry = self._tensors[scales].dtype, step.attributes if len(shape) > 2 else {}
        return Layer(weight, x, y, shape, dtype, geometry) if is_float(dtype) else None


def layers_of(body: Body, *, with_head: bool = True) -> list[Layer]:
    """The quantised layers that can take an adapter, and that a gradient would reach."""
    finder = _Finder(body)
    layers = [*filter(None, map(finder.layer, finder.body.steps))]
    graph = Flattened(finder.body)
    reached = with_gradients(graph) - (set() if with_head else after_the_last_layer(graph))
    return [layer for layer in layers if layer.output in reached]


def attached_to(body: Body) -> list[Attached]:
    """A saved model keeps its adapters' names, so it can go on learning."""
    found, tensors = [], body.initializers
    for stem in (name.removesuffix(_DOWN) for name in tensors if name.endswith(_DOWN)):
        if (up := tensors.get(stem + _UP)) is not None and up.ndim > 1:
            scale = tensors[stem + _SCALE].item() if stem + _SCALE in tensors else 1.0
            rank = up.shape[up.ndim > 2]
            found.append(Attached(_REPEAT.sub("", stem), stem + _DOWN, stem + _UP, rank, scale))
    return found


def _nodes(layer: Layer, stem: str, has_scale: bool) -> Iterator[NodeProto]:
    def node(operator: str, inputs: list[str], role: str, **attributes: Any) -> NodeProto:
        name = f"{stem}.lora_{role}"
        return helper.make_node(operator, inputs, [name], name, **attributes)

    product = "Conv" if len(layer.shape) > 2 else "MatMul"
    yield (low := node(product, [layer.input, stem + _DOWN], "down", **layer.geometry))
    if has_scale:
        yield (low := node("Mul", [low.output[0], stem + _SCALE], "scaled"))
    yield node(product, [low.output[0], stem + _UP], "up")


def _factors(layer: Layer, rank: int, random: np.random.Generator) -> tuple[Array, Array]:
    outputs, inputs, *taps = layer.shape
    if not taps:
        return first_factor((inputs, rank), rank, random), np.zeros((rank, outputs))
    up = np.zeros((outputs, rank, *[1] * len(taps)))
    return first_factor((rank, inputs, *taps), rank, random), up


def _attach(layers: Sequence[Layer], lora: Lora, seed: int, draft: Draft) -> None:
    """The adapter runs before its layer, whose kernel then adds it."""
    random, stems = np.random.default_rng([seed, 1]), {}
    for number, layer in enumerate(layers):
        is_shared = layer.weight + _DOWN in draft.weights
        stem = f"{layer.weight}#{number}" if is_shared else layer.weight
        stems[layer.output] = layer, stem
        for suffix, x in zip((_DOWN, _UP), _factors(layer, lora.rank, random), strict=True):
            draft.weights[stem + suffix] = x.astype(layer.dtype)
        if lora.scale != 1:
            draft.weights[stem + _SCALE] = np.array(lora.scale, layer.dtype)
    nodes: list[NodeProto] = []
    for node in draft.graph.node:
        if not node.output or node.output[0] not in stems:
            nodes.append(node)
            continue
        layer, stem = stems[node.output[0]]
        node.output[0] = f"{stem}.lora_base"
        nodes += _nodes(layer, stem, lora.scale != 1)
        terms = [nodes[-1].output[0], node.output[0]]
        nodes += [node, helper.make_node("Add", terms, [layer.output], f"{stem}.lora_sum")]
    copies = [NodeProto.FromString(node.SerializeToString()) for node in nodes]
    draft.graph.ClearField("node")
    draft.graph.node.extend(copies)


def adapt(model: Model, choices: Choices) -> None:
    """Gives adapters to the chosen layers that have none yet."""
    if not (lora := choices.lora):
        return
    present, patterns = attached_to(model.body), choices.trainable
    for x in present:
        if x.rank != lora.rank or not math.isclose(x.scale, lora.scale, rel_tol=1e-2):
            raise InputError(
                f"the model already has adapters with lora={x.rank} and "
                f"lora_alpha={x.scale * x.rank:g}. Give those to train them further, "
                "or start from the model that had none"
            )
    adapted = {x.weight for x in present}
    layers = [
        layer
        for layer in layers_of(model.body, with_head=lora.adapts_head)
        if layer.weight not in adapted
        and any(layer.weight == p or fnmatchcase(layer.weight, p) for p in patterns or "*")
    ]
    if layers:
        model.edit(partial(_attach, layers, lora, choices.seed))


def with_dropout_before(body: Body, adapters: Sequence[Attached], rate: float) -> Body:
    def dropped(x: Value) -> Value:
        return ops.dropout(x, rate)

    steps, downs = [], {x.down for x in adapters}
    for step in body.steps:
        if rate and any(name in downs for name in step.inputs[1:2]):
            own = {"inputs": step.inputs[:1], "outputs": [f"{step.outputs[0]} dropout"]}
            steps.append(converted_by(step, dropped, operator="LoraDropout", attributes={}, **own))
            step = replace(step, inputs=[*own["outputs"], *step.inputs[1:]])
        steps.append(step)
    return replace(body, steps=steps)
