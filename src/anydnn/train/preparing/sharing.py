"""Undoes what exporters do to weights: merging distinct ones, copying tied ones, inlining them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from itertools import count

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, helper, numpy_helper

from anydnn.onnx.reading.parsing import Body
from anydnn.onnx.serving.editing import Draft, graphs_in, remove
from anydnn.onnx.serving.model import Model
from anydnn.tensor.dtype import Array, is_float
from anydnn.train.preparing.flattening import own_name
from anydnn.train.preparing.formulas import is_uniform
from anydnn.train.preparing.learnable import Findings

_SMALLEST_TIED = 64


def inlined_weights(model: Model, findings: Findings) -> set[str]:
    """Learnable weights and running averages that are Constant nodes, or lie in a subgraph."""
    floats = {n for n, x in findings.tensors.items() if x.ndim and is_float(x.dtype)}
    held = set(model.edition.weight_names)
    inlined = (floats & {*findings.learnable, *findings.statistics}) - held
    if inlined and held.intersection(findings.learnable) <= model.edition.fresh_weights:
        # The file keeps everything in nodes, so `trainable` must be able to name any of them.
        inlined |= {name for name in floats - held if name == own_name(name)}
    return set(map(own_name, inlined))


def has_functions(model: Model, findings: Findings) -> bool:
    """Whether it has any, and a weight that may lie in one."""
    is_nested = any(name != own_name(name) for name in findings.learnable)
    return is_nested and bool(ModelProto.FromString(model.skeleton).functions)


def hoist(names: set[str], draft: Draft) -> None:
    """Makes initializers of the main graph, which every subgraph can read, of these tensors."""
    graphs = graphs_in(draft.graph)
    defined = Counter([*draft.weights, *(name for graph in graphs for name in _defined_in(graph))])
    for graph in graphs:
        outputs = {port.name for port in graph.output}
        for name, array in _taken_from(graph, names).items():
            own = name
            # Two branches may use one name, and a graph must define its outputs itself.
            if name in outputs or (graph is not graphs[0] and defined[name] > 1):
                own = next(n for k in count() if (n := f"{name}_{k}") not in defined)
                defined[own] = 1
                _rename(graph, name, own)
            if name in outputs:
                graph.node.append(helper.make_node("Identity", [own], [name]))
            draft.weights[own] = array


def _defined_in(graph: GraphProto) -> set[str]:
    computed = (name for node in graph.node for name in node.output)
    return {*computed, *(port.name for port in graph.input), *(t.name for t in graph.initializer)}


def _taken_from(graph: GraphProto, names: set[str]) -> dict[str, Array]:
    """Those that are its initializers or Constant nodes. It loses them."""
    taken = {t.name: numpy_helper.to_array(t) for t in graph.initializer if t.name in names}
    for node in graph.node:
        if (
            node.op_type == "Constant"
            and node.output[0] in names
            and node.attribute[0].HasField("t")
        ):
            taken[node.output[0]] = numpy_helper.to_array(node.attribute[0].t)
    for items in (graph.initializer, graph.input):
        remove(items, lambda item: item.name in taken)
    remove(graph.node, lambda node: not taken.keys().isdisjoint(node.output))
    return taken


def _rename(graph: GraphProto, old: str, new: str) -> None:
    for node in (node for inner in graphs_in(graph) for node in inner.node):
        node.input[:] = [new if name == old else name for name in node.input]


def merged_weights(body: Body, findings: Findings) -> set[str]:
    """Vectors of one value with several readers: an untrained network's ones and zeros."""
    readers = Counter(name for step in body.steps for name in step.inputs)
    held = (
        name for name in (*findings.learnable, *findings.statistics) if name in body.initializers
    )
    return {name for name in held if readers[name] > 1 and is_uniform(findings.tensors[name])}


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
