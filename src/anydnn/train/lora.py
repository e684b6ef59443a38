"""Low-rank adapters: a frozen weight's layer also computes x @ down @ up, and those two learn."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from anydnn import ops
from anydnn.graph.compute import cast
from anydnn.graph.node import Value
from anydnn.onnx.parsing import Body, Step
from anydnn.onnx.registry import Converter
from anydnn.tensor.dtype import Array, computed_as
from anydnn.train.state import State
from anydnn.train.steps import computing, converted_by, with_computed_weights


@dataclass(frozen=True)
class Adapter:
    """The weight is `base` plus the product of `left` (rows, rank) and `right` (rank, ...)."""

    state: State
    base: str
    left: str
    right: str

    def merged(self) -> Array:
        base, left, right = map(self.state.store.contents, (self.base, self.left, self.right))
        return np.asarray(base + np.tensordot(left, right, 1), base.dtype)


@dataclass(frozen=True)
class _Layer:
    step: Step
    outputs_first: bool
    """Whether the weight's first axis is that of the layer's outputs."""


def _layers_of(
    name: str, uses: dict[str, list[Step]], flipped: bool = False
) -> list[_Layer] | None:
    """None if anything but a layer reads the weight: merging would change that too."""
    layers: list[_Layer] = []
    for step in uses[name]:
        options = step.attributes
        if step.operator == "Transpose" and list(options.get("perm", [1, 0])) == [1, 0]:
            if (further := _layers_of(step.outputs[0], uses, not flipped)) is None:
                return None
            layers += further
        elif list(step.inputs).count(name) != 1 or name not in step.inputs[1:2]:
            return None
        elif step.operator in ("MatMul", "Gemm") and not options.get("transA"):
            layers.append(_Layer(step, flipped != bool(options.get("transB"))))
        elif step.operator == "Conv" and options.get("group", 1) == 1:
            layers.append(_Layer(step, True))
        else:
            return None
    return layers


def _adapted(layer: _Layer, adapter: Adapter) -> Step:
    step, plain = layer.step, layer.step.definition
    assert isinstance(plain, Converter)

    def apply(*inputs: Value) -> Any:
        return plain(inputs, step.attributes, step.opset, 1)[0]

    def convert(left: Value, right: Value, x: Value, *rest: Value) -> Value:
        left, right = cast(left, x.dtype), cast(right, x.dtype)
        if step.operator == "Conv":
            pointwise = left.reshape(*left.shape, *[1] * (x.ndim - 2))
            change = ops.convolution(apply(x, right), pointwise)
        else:
            change = x @ right.T @ left.T if layer.outputs_first else x @ left @ right
            change = change * step.attributes.get("alpha", 1.0)
        return ops.add(apply(x, *rest), change)

    return converted_by(step, convert, inputs=[adapter.left, adapter.right, *step.inputs])


def with_adapters(
    body: Body, names: Collection[str], rank: int, seed: int, state: State
) -> tuple[Body, dict[str, Adapter]]:
    """Adapts each of these weights that only linear layers or convolutions use."""
    uses = defaultdict(list)
    for step in body.steps:
        for name in set(step.needs):
            uses[name].append(step)
    random = np.random.default_rng(seed)
    adapters: dict[str, Adapter] = {}
    adapted: dict[int, Step] = {}
    for name in names:
        weight, layers = state.store.contents(name), _layers_of(name, uses)
        if not layers or (weight.ndim != 2 and layers[0].step.operator != "Conv"):
            continue
        dtype, rows, columns = computed_as(weight.dtype), len(weight), weight[0].size
        left, right = np.zeros((rows, rank), dtype), np.zeros((rank, *weight.shape[1:]), dtype)
        # The factor that meets the input starts as noise, the other as zeros: no change at first.
        down, inputs = (right, columns) if layers[0].outputs_first else (left, rows)
        down[...] = random.uniform(-1, 1, down.shape) / math.sqrt(inputs)
        parts = {"lora base": weight, "lora left": left, "lora right": right}
        adapters[name] = Adapter(
            state, *(state.add(state.key(name, r), x) for r, x in parts.items())
        )
        adapted |= {id(layer.step): _adapted(layer, adapters[name]) for layer in layers}

    added = [name for a in adapters.values() for name in (a.base, a.left, a.right)]
    body = replace(
        body,
        steps=[adapted.get(id(step), step) for step in body.steps],
        initializers={**body.initializers, **{name: state.store.contents(name) for name in added}},
    )
    bases = [computing(name, lambda base: base, a.base) for name, a in adapters.items()]
    return with_computed_weights(body, bases), adapters
