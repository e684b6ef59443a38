"""Tells an ONNX graph's learnable weights from its constants, by how each is used."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import numpy as np

from anydnn.onnx.parsing import Body, Step
from anydnn.tensor.dtype import Array

_ANY = range(16)
_LEARNED_INPUTS = {
    **dict.fromkeys(("MatMul", "FusedMatMul", "Gemm", "Einsum"), _ANY),
    **dict.fromkeys(("Conv", "ConvTranspose", "FusedConv", "BatchNormalization"), (1, 2)),
    **dict.fromkeys(("LayerNormalization", "InstanceNormalization", "GroupNormalization"), (1, 2)),
    **dict.fromkeys(("RMSNormalization", "SimplifiedLayerNormalization", "PRelu"), (1,)),
    **dict.fromkeys(("BiasGelu", "FastGelu"), (1,)),
    **dict.fromkeys(("RNN", "GRU"), (1, 2, 3)),
    "LSTM": (1, 2, 3, 7),
    "DeformConv": (1, 3),
    "SkipLayerNormalization": (2, 3, 4),
    "SkipSimplifiedLayerNormalization": (2, 3),
    "EmbedLayerNormalization": (2, 3, 4, 5, 6),
}
_SELECTING = ("Gather", "GatherND", "GatherElements")
_REARRANGING = (
    *("Identity", "Cast", "CastLike", "Transpose", "Reshape", "Flatten", "Squeeze", "Unsqueeze"),
    *("Expand", "Tile", "Slice", "Split", "Resize", *_SELECTING),
)
_ON_SHAPES = ("Shape", "Size")
_MASKING = -1e4
"""What is added to a score to leave it out is this, or lower."""


def _is_mask(array: Array) -> bool:
    values = np.unique(array.astype(np.float32))
    return bool(values[0] <= _MASKING or (array.size > 2 and len(values) == 2 and 0 in values))


def _flattened(
    body: Body, names: Mapping[str, str], scope: str
) -> Iterator[tuple[Step, list[str], list[str]]]:
    """Each step with its inputs and outputs, functions inlined and subgraphs before their nodes."""
    own = {*body.inputs, *body.initializers, *(name for s in body.steps for name in s.outputs)}
    known = {**names, **{name: scope + name for name in own if name and name not in names}}
    for number, step in enumerate(body.steps):
        inputs, outputs = ([known.get(n, n) for n in side] for side in (step.inputs, step.outputs))
        inner = f"{scope}{number}\0"
        if isinstance(function := step.definition, Body):
            bound = dict(zip(function.inputs, inputs, strict=False))
            bound |= dict(zip(function.outputs, outputs, strict=False))
            yield from _flattened(function, bound, inner)
            continue
        for graph in step.attributes.values():
            if isinstance(graph, Body):
                fed = [inner + name for name in graph.inputs]
                yield step, inputs, fed
                yield from _flattened(graph, {n: known.get(n, n) for n in graph.captures}, inner)
                inputs = [*inputs, *(inner + name for name in graph.outputs)]
        yield step, inputs, outputs


def learnable_weights(body: Body, candidates: Mapping[str, Array]) -> list[str]:
    """Those of `candidates` that a framework would have had as parameters."""
    origins = {name: {name} for name in candidates}
    """For a tensor that only rearranges candidates, which ones."""
    data = set(body.inputs)
    features: set[str] = set()
    """What has come through a layer. Arithmetic before the first layer is preprocessing."""
    single_features: set[str] = set()
    learnable: set[str] = set()
    statistics: set[str] = set()

    for step, inputs, outputs in _flattened(body, {}, ""):
        if step.operator in _ON_SHAPES:
            continue
        held = [origins.get(name, set()) for name in inputs]
        found: set[str] = set()
        if step.operator in _LEARNED_INPUTS:
            places = _LEARNED_INPUTS[step.operator]
            found.update(*(names for place, names in enumerate(held) if place in places))
            if step.operator == "BatchNormalization":
                statistics.update(*held[3:])
            if any(1 in candidates[name].shape for name in found):
                single_features.update(outputs)
        elif step.operator in _SELECTING and inputs[1] in data:
            found = {name for name in held[0] if not _is_mask(candidates[name])}
        elif step.operator in ("Add", "Sum", "Mul", "Concat") and not features.isdisjoint(inputs):
            # One number is an epsilon or a factor, unless it is the bias of a layer of one feature.
            is_bias = step.operator == "Add" and not single_features.isdisjoint(inputs)
            found = {
                name
                for name in set().union(*held)
                if (candidates[name].size > 1 or is_bias) and not _is_mask(candidates[name])
            }
        elif step.operator in _REARRANGING and held[0]:
            origins.update(dict.fromkeys(outputs, held[0]))
        elif step.operator in ("Concat", "Add", "Mul") and data.isdisjoint(inputs):
            origins.update(dict.fromkeys(outputs, set().union(*held)))
        learnable |= found
        if not data.isdisjoint(inputs):
            data.update(outputs)
        if found or not features.isdisjoint(inputs) or "Normalization" in step.operator:
            features.update(outputs)
    return [name for name in candidates if name in learnable and name not in statistics]
