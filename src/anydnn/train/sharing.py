"""Undoes what exporters do to weights: merging distinct ones, copying tied ones, inlining them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping

import numpy as np
from onnx import ModelProto, NodeProto, numpy_helper

from anydnn.onnx.editing import Draft
from anydnn.onnx.parsing import Body
from anydnn.tensor.dtype import Array, is_float
from anydnn.train.learnable import learnable_weights

_SMALLEST_TIED = 64


def _is_uniform(array: Array) -> bool:
    return bool(array.size and (array == array.flat[0]).all())


def inlined_weights(body: Body, weights: Mapping[str, Array]) -> set[str]:
    """Learnable weights and running averages that are Constant nodes, in a file with no others."""
    if learnable_weights(body, weights):
        return set()
    values = (
        (s.outputs[0], s.attributes.get("value")) for s in body.steps if s.operator == "Constant"
    )
    return {name for name, x in values if x is not None and x.ndim and is_float(x.dtype)}


def hoist(names: set[str], draft: Draft) -> None:
    for node in list(draft.graph.node):
        if node.op_type == "Constant" and node.output[0] in names:
            draft.weights[node.output[0]] = numpy_helper.to_array(node.attribute[0].t)
            draft.graph.node.remove(node)


def merged_weights(body: Body, weights: Mapping[str, Array]) -> set[str]:
    """Vectors of one value with several readers: an untrained network's ones and zeros."""
    readers: dict[str, int] = defaultdict(int)
    for step in body.steps:
        for name in step.inputs:
            readers[name] += 1
    shared = {n: x for n, x in weights.items() if readers[n] > 1 and _is_uniform(x)}
    averages = (n for s in body.steps if s.operator == "BatchNormalization" for n in s.inputs[1:])
    return shared.keys() & {*learnable_weights(body, weights), *averages}


def separate(names: set[str], draft: Draft) -> None:
    """Gives each reader of these weights a copy of its own."""
    claimed: set[str] = set()
    for node in list(draft.graph.node):
        for place, name in enumerate(node.input):
            if name not in names:
                continue
            if _is_alias(node, draft.proto):
                draft.weights[node.output[0]] = draft.weights[name]
                draft.graph.node.remove(node)
            elif name in claimed:
                node.input[place] = draft.add_weight(name, draft.weights[name])
            else:
                claimed.add(name)


def _is_alias(node: NodeProto, proto: ModelProto) -> bool:
    return node.op_type == "Identity" and all(p.name != node.output[0] for p in proto.graph.output)


def transposed_copies(weights: Mapping[str, Array]) -> dict[str, str]:
    """Each matrix that is exactly the transpose of an earlier one, and that one."""
    by_corner: dict[tuple[tuple[int, ...], bytes], str] = {}
    copies = {}
    for name, x in weights.items():
        if x.ndim != 2 or x.size < _SMALLEST_TIED or len(np.unique(x[:8, :8])) < 8:
            continue
        original = by_corner.get((x.T.shape, x.T[:8, :8].tobytes()))
        if original is not None and np.array_equal(weights[original], x.T):
            copies[name] = original
        else:
            by_corner[x.shape, x[:8, :8].tobytes()] = name
    return copies
