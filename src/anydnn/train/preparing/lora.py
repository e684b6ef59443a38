"""Low-rank adapters: a frozen weight's layer also computes x @ down @ up, and those two learn."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from anydnn import ops
from anydnn.errors import InputError
from anydnn.graph.compute import Map, Matmul, cast
from anydnn.graph.leaves import constant
from anydnn.graph.movement import Packed, Reshape
from anydnn.graph.node import Value
from anydnn.graph.recipes import recipe_of
from anydnn.network.store import WeightStore
from anydnn.onnx.reading.parsing import Body, Step
from anydnn.onnx.registry import Converter
from anydnn.onnx.serving.adapters import Factored
from anydnn.program import Recipe
from anydnn.tensor.dtype import Array, computed_as, float32, float64
from anydnn.train.forward import Lora
from anydnn.train.preparing.flattening import Flattened
from anydnn.train.preparing.learnable import after_the_last_layer
from anydnn.train.preparing.steps import computing, converted_by, with_computed_weights
from anydnn.train.state import State

BASE = "lora base"


class Adapter:
    """The model's weight is `base` + `scale` * `left` (rows, rank) @ `right` (rank, ...).

    Neither side is worked out from the other until it is wanted, so a step copies nothing.
    """

    def __init__(
        self, state: State, weight: str, scale: float, base: str, left: str, right: str
    ) -> None:
        self.scale, self.base, self.left, self.right = scale, base, left, right
        self._state, self._weight = state, weight
        self._rebased: _Rebased | None = None
        self._formula = _formula(scale, *map(state.store.variable, (base, left, right)))

    def publish(self) -> None:
        """The factors have changed, so the model's weight follows them."""
        store = self._state.store
        store.contents(self.base)  # It may still have to be worked out from the present weight.
        if self._rebased and self._rebased.wanted is None:  # A checkpoint has replaced the base.
            self._rebased = None
        store.derive(self._weight, self._merged, None if self._rebased else self._formula)

    def follow(self) -> None:
        """Someone else may have changed the model's weight, so the base makes up the difference."""
        store = self._state.store
        if self._rebased is None or self._rebased.wanted is not None:
            store.contents(self._weight)  # It may still have to be worked out from the base.
            self._rebased = _Rebased(store, self._weight, self.factored())
        store.derive(self.base, self._rebased)

    def factored(self) -> Factored:
        names = self.base, self.left, self.right
        return Factored(self.scale, *map(self._state.store.contents, names))

    def _merged(self) -> Array:
        parts, rebased = self.factored(), self._rebased
        # Taking the product off and adding it again would round what was written.
        if (
            rebased
            and rebased.wanted is not None
            and all(map(np.array_equal, parts[1:], rebased.parts[1:]))
        ):
            return rebased.wanted
        with np.errstate(over="ignore", invalid="ignore"):
            merged = parts.merged()
        if (np.isfinite(parts.base) & ~np.isfinite(merged)).any():
            raise InputError(
                f"the weight {self._weight!r} is not finite in {merged.dtype} once its adapter is "
                "merged; restore a checkpoint, and lower the learning rate"
            )
        return merged


def _formula(scale: float, base: Value, left: Value, right: Value) -> Recipe | None:
    """As `Factored.merged`. Sums in float64 need a narrower result, to hide their order."""
    if base.dtype == float64:
        return None
    rows, rank = left.shape
    a, b = Reshape((1, rows, rank))(left), Reshape((1, rank, right.size // rank))(right)
    product = Reshape(base.shape)(Matmul(float64)(cast(a, float64), cast(b, float64)))
    if scale != 1:
        product = Map("multiply", float64)(product, constant(scale, float64))
    total = Map("add", float64)(product, cast(Packed()(base), float64))
    return recipe_of(cast(cast(total, float32), base.dtype))[0]


class _Rebased:
    """Gives the base with which these factors make the weight. It does not keep a Trainer alive."""

    def __init__(self, store: WeightStore, weight: str, parts: Factored) -> None:
        self._store, self._weight, self.parts = store, weight, parts
        self.wanted: Array | None = None
        """The weight as it was found. None until then."""

    def __call__(self) -> Array:
        wanted, parts = self._store.contents(self._weight), self.parts
        if not np.array_equal(wanted, parts.merged()):
            base = parts._replace(scale=-parts.scale, base=wanted).merged()
            self.parts = parts._replace(base=base)
        self.wanted = wanted
        return self.parts.base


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


def _adapted(layer: _Layer, adapter: Adapter, lora: Lora) -> Step:
    step, plain = layer.step, layer.step.definition
    scale, rate = lora.scale * step.attributes.get("alpha", 1.0), lora.dropout
    assert isinstance(plain, Converter)

    def apply(*inputs: Value) -> Any:
        return plain(inputs, step.attributes, step.opset, 1)[0]

    def convert(left: Value, right: Value, x: Value, *rest: Value) -> Value:
        left, right = cast(left, x.dtype), cast(right, x.dtype)
        dropped = ops.dropout(x, rate) if rate else x
        if step.operator == "Conv":
            pointwise = left.reshape(*left.shape, *[1] * (x.ndim - 2))
            change = ops.convolution(apply(dropped, right) * scale, pointwise)
        else:
            down, up = (right.T, left.T) if layer.outputs_first else (left, right)
            change = (dropped @ down * scale) @ up
        return ops.add(apply(x, *rest), change)

    return converted_by(step, convert, inputs=[adapter.left, adapter.right, *step.inputs])


def first_factor(shape: tuple[int, ...], rank: int, random: np.random.Generator) -> Array:
    """The factor that meets the input starts as noise, the other as zeros: no change at first."""
    return random.uniform(-1, 1, shape) / math.sqrt(math.prod(shape) // rank)


def with_adapters(
    body: Body, names: Collection[str], lora: Lora, seed: int, state: State
) -> tuple[Body, dict[str, Adapter]]:
    """Adapts each of these weights that only linear layers or convolutions use."""
    uses = defaultdict(list)
    for step in body.steps:
        for name in set(step.needs):
            uses[name].append(step)
    random = np.random.default_rng(seed)
    head = () if lora.adapts_head else after_the_last_layer(Flattened(body))
    adapters: dict[str, Adapter] = {}
    adapted: dict[int, Step] = {}
    for name in names:
        weight, layers = state.store.contents(name), _layers_of(name, uses)
        if not layers or (weight.ndim != 2 and layers[0].step.operator != "Conv"):
            continue
        if any(layer.step.outputs[0] in head for layer in layers):
            continue
        dtype, rows, rank = computed_as(weight.dtype), len(weight), lora.rank
        left, right = np.zeros((rows, rank), dtype), np.zeros((rank, *weight.shape[1:]), dtype)
        down = right if layers[0].outputs_first else left
        down[...] = first_factor(down.shape, rank, random)
        parts = {BASE: weight, "lora left": left, "lora right": right}
        adapters[name] = Adapter(
            state, name, lora.scale, *(state.add(state.key(name, r), x) for r, x in parts.items())
        )
        adapted |= {id(layer.step): _adapted(layer, adapters[name], lora) for layer in layers}

    added = [name for a in adapters.values() for name in (a.base, a.left, a.right)]
    body = replace(
        body,
        steps=[adapted.get(id(step), step) for step in body.steps],
        initializers={**body.initializers, **{name: state.store.contents(name) for name in added}},
    )
    bases = [computing(name, lambda base: base, a.base) for name, a in adapters.items()]
    return with_computed_weights(body, bases), adapters
