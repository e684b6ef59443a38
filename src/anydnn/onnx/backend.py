"""The standard `onnx.backend` interface."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, defs, helper
from onnx.backend import base

from anydnn import runtime
from anydnn.onnx.serving.editing import declaration
from anydnn.onnx.serving.model import Model, load

# The interface knows two devices. Its default, "CPU", leaves the choice to anydnn.
_DEVICES = {"CPU": None, "CUDA": "gpu"}


class PreparedModel(base.BackendRep):
    def __init__(self, model: Model) -> None:
        self.model = model

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Takes a dict, a list in the model's order, or one array. Outputs go by place or name."""
        if isinstance(inputs, Mapping):
            results = self.model(**inputs)
        else:
            results = self.model(*(inputs if isinstance(inputs, Sequence) else [inputs]))
        names = [port.name for port in self.model.outputs]
        return base.namedtupledict("Outputs", names)(*([results] if len(names) == 1 else results))


class Backend(base.Backend):
    @classmethod
    def prepare(cls, model: ModelProto, device: Any = "CPU", **options: Any) -> PreparedModel:
        """`device` may also be whatever `anydnn.load` takes, and the options are `load`'s."""
        # The standard's test runner passes a case's tolerances along with the options.
        options = {name: value for name, value in options.items() if name not in ("rtol", "atol")}
        return PreparedModel(load(model, device=_DEVICES.get(device, device), **options))

    @classmethod
    def run_node(
        cls,
        node: NodeProto,
        inputs: Any,
        device: Any = "CPU",
        outputs_info: Any = None,
        **options: Any,
    ) -> tuple[Any, ...]:
        names = [name for name in node.input if name]
        given = inputs if isinstance(inputs, Mapping) else dict(zip(names, inputs, strict=True))
        arrays = {name: np.asarray(array) for name, array in given.items()}
        graph = helper.make_graph(
            [node],
            node.op_type,
            [declaration(name, x.dtype, x.shape) for name, x in arrays.items()],
            [helper.make_empty_tensor_value_info(name) for name in node.output if name],
        )
        opset = helper.make_opsetid("", options.pop("opset_version", defs.onnx_opset_version()))
        model = helper.make_model(graph, opset_imports=[opset])
        return cls.prepare(model, device, **options).run(arrays)

    @classmethod
    def supports_device(cls, device: str) -> bool:
        if device == "CUDA":
            return any(found.kind == "gpu" for found in runtime.devices())
        return device == "CPU"


is_compatible = Backend.is_compatible
prepare = Backend.prepare
run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device
