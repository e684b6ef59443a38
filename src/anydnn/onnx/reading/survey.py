"""What a model file holds, and which of it anydnn lacks. No device is needed."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import asdict
from typing import Any

import numpy as np
from onnx import ModelProto, TensorProto

from anydnn.errors import UnsupportedError
from anydnn.onnx.reading.declarations import NodeArg, element_name
from anydnn.onnx.reading.parsing import Parser, opsets_of
from anydnn.onnx.reading.source import Provenance, Source, read
from anydnn.onnx.reading.tensors import TensorReader
from anydnn.onnx.serving.boundary import Crossing
from anydnn.onnx.serving.editing import graphs_within
from anydnn.tensor.dtype import Array


class _TolerantReader(TensorReader):
    """Notes a tensor of an unsupported type, so that parsing goes on to find the rest."""

    def __init__(self, origin: Provenance) -> None:
        super().__init__(origin)
        self.refusals: list[str] = []

    def dense(self, tensor: TensorProto) -> Array:
        try:
            return super().dense(tensor)
        except UnsupportedError as error:
            self.refusals.append(str(error))
            return np.zeros(0)


def survey(source: Source) -> dict[str, Any]:
    """JSON-serialisable facts about the file. A damaged one raises ModelError."""
    proto, origin = read(source)
    unsupported = _unsupported(proto, origin)
    own = [*proto.graph.node, *(node for function in proto.functions for node in function.node)]
    graphs = [proto.graph, *graphs_within(*own)]
    nodes = [*own, *(node for graph in graphs[1:] for node in graph.node)]
    tensors = [tensor for graph in graphs for tensor in graph.initializer]
    tensors += [a.t for node in nodes for a in node.attribute if a.HasField("t")]
    weights: dict[str, Counter[str]] = {}
    for tensor in tensors:
        totals = weights.setdefault(element_name(tensor.data_type), Counter())
        totals.update(tensors=1, elements=math.prod(tensor.dims), bytes=_stored_bytes(tensor))
    operators = Counter(f"{node.domain}.{node.op_type}".lstrip(".") for node in nodes)
    defaults = {tensor.name for tensor in proto.graph.initializer}
    return {
        "producer": f"{proto.producer_name} {proto.producer_version}".strip(),
        "opsets": {d or "ai.onnx": n for d, n in opsets_of(proto.opset_import).items()},
        "metadata": {str(entry.key): str(entry.value) for entry in proto.metadata_props},
        "inputs": [asdict(NodeArg.of(x)) for x in proto.graph.input if x.name not in defaults],
        "outputs": [asdict(NodeArg.of(x)) for x in proto.graph.output],
        "weights": weights,
        "operators": dict(operators.most_common()),
        "unsupported": unsupported,
    }


def _unsupported(proto: ModelProto, origin: Provenance) -> list[str]:
    tensors = _TolerantReader(origin)
    parser, found = Parser(tensors, proto.functions), []
    try:
        parser.model(proto.graph, opsets_of(proto.opset_import))
    except UnsupportedError as error:
        is_listed = str(error).startswith("unsupported operators")
        found += parser.missing + [str(error)] * (not is_listed)
    for declaration in (*proto.graph.input, *proto.graph.output):
        try:
            Crossing.of(declaration)
        except UnsupportedError as error:
            found.append(str(error))
    return list(dict.fromkeys(found + tensors.refusals))


def _stored_bytes(tensor: TensorProto) -> int:
    external = {entry.key: entry.value for entry in tensor.external_data}
    length = external.get("length", "")
    return int(length) if length.isdecimal() else len(tensor.raw_data) or tensor.ByteSize()
