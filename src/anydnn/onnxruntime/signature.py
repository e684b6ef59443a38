"""What a session says of its model: the inputs, the outputs and the metadata."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from onnx import ModelProto, numpy_helper, shape_inference
from onnx.checker import ValidationError

from anydnn.errors import InputError
from anydnn.onnx.reading.declarations import NodeArg
from anydnn.onnx.serving.editing import declaration
from anydnn.onnx.serving.model import Model
from anydnn.onnxruntime.options import SessionOptions

_LARGEST_PARAMETER = 64
"""Inference may need the elements of an initializer that is no larger, such as a shape."""
_INVENTED = "unk__"


@dataclass(frozen=True)
class ModelMetadata:
    """What the file says about itself."""

    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]


class SessionSignature:
    def __init__(self, model: Model, options: SessionOptions) -> None:
        proto = self._proto = ModelProto.FromString(model.skeleton)
        self._initializers = defaults = model.body.initializers
        self._overridden: list[tuple[str, int, int]] = []
        for port in proto.graph.input:
            for axis, dim in enumerate(port.type.tensor_type.shape.dim):
                size = options._sizes_by_denotation.get(dim.denotation.lower())
                size = options._sizes_by_name.get(dim.dim_param, size)
                if size is not None and not (dim.HasField("dim_value") and dim.dim_value >= 0):
                    dim.dim_value = size
                    self._overridden.append((port.name, axis, size))
        declared = list(map(NodeArg.of, proto.graph.input))
        self.inputs = [arg for arg in declared if arg.name not in defaults]
        # Before version 4 of the format, every initializer had to be listed as an input.
        self.overridable = [a for a in declared if a.name in defaults and proto.ir_version >= 4]
        self.output_names = [port.name for port in proto.graph.output]
        self.output_types = {arg.name: arg.type for arg in map(NodeArg.of, proto.graph.output)}
        self.metadata = ModelMetadata(
            producer_name=proto.producer_name,
            graph_name=proto.graph.name,
            domain=proto.domain,
            description=proto.doc_string,
            graph_description=proto.graph.doc_string,
            version=proto.model_version if proto.HasField("model_version") else 2**63 - 1,
            custom_metadata_map=dict(model.metadata),
        )

    def check_overrides(self, feed: Mapping[str, Any]) -> None:
        for name, axis, size in self._overridden:
            if name in feed and (shape := np.shape(feed[name]))[axis:] and shape[axis] != size:
                raise InputError(
                    f"the session's options fix axis {axis} of the input {name!r} at {size}, "
                    f"but its shape is {shape}"
                )

    @cached_property
    def outputs(self) -> list[NodeArg]:
        """With the sizes that ONNX's inference adds, from which programs allocate their buffers."""
        declared = list(map(NodeArg.of, self._proto.graph.output))
        if all(arg.shape and all(isinstance(n, int) for n in arg.shape) for arg in declared):
            return declared
        with suppress(shape_inference.InferenceError, ValidationError):
            inferred = shape_inference.infer_shapes(self._with_initializers())
            return list(map(_merged, declared, map(NodeArg.of, inferred.graph.output)))
        return declared

    def _with_initializers(self) -> ModelProto:
        proto = ModelProto()
        proto.CopyFrom(self._proto)
        graph, listed = proto.graph, {port.name for port in proto.graph.input}
        changeable = {arg.name for arg in self.overridable}
        for name, array in self._initializers.items():
            if array.size <= _LARGEST_PARAMETER and name not in changeable:
                graph.initializer.append(numpy_helper.from_array(np.asarray(array), name))
            elif name not in listed:
                graph.input.append(declaration(name, array.dtype, array.shape))
        for port in (*graph.input, *graph.output, *graph.value_info):
            for dim in port.type.tensor_type.shape.dim:
                if dim.dim_value < 0:
                    dim.ClearField("dim_value")
        return proto


def _merged(declared: NodeArg, inferred: NodeArg) -> NodeArg:
    shape = [
        None if str(size).startswith(_INVENTED) and size not in declared.shape else size
        for size in inferred.shape
    ]
    return NodeArg(declared.name, declared.type, shape)
