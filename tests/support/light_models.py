"""The onnx package's own image classifiers."""

import math
from functools import cache
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tests.support.onnx_helpers import by_onnxruntime, normal

LIGHT = Path(onnx.__file__).parent / "backend/test/data/light"


def seeded_weight(rng, shape, consumer, place):
    if consumer.op_type == "BatchNormalization" and place in (1, 4):
        return rng.uniform(0.5, 1.5, shape).astype(np.float32)
    fan_in = math.prod(shape[1:]) if len(shape) > 1 else 10
    return rng.standard_normal(shape, np.float32) * np.float32(fan_in**-0.5)


@cache
def light_model(name):
    """A model of the onnx package up to its Softmax, with seeded weights for its constant ones."""
    model = onnx.load(LIGHT / f"light_{name}.onnx")
    graph, rng = model.graph, np.random.default_rng(0)
    given = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    uses = {x: (node, place) for node in graph.node for place, x in enumerate(node.input)}
    for node in [node for node in graph.node if node.op_type == "ConstantOfShape"]:
        (result,), shape = node.output, given[node.input[0]].tolist()
        # A weight that is reshaped before use takes its fan-in from the shape that it is used in.
        used_as = (
            given[uses[result][0].input[1]].tolist()
            if uses[result][0].op_type == "Reshape"
            else shape
        )
        weight = seeded_weight(rng, used_as, *uses[result]).reshape(shape)
        graph.initializer.append(numpy_helper.from_array(weight, result))
        graph.node.remove(node)
    if graph.node[-1].op_type == "Softmax":
        graph.output[0].CopyFrom(helper.make_tensor_value_info(graph.node[-1].input[0], 1, None))
        del graph.node[-1]
    (image,) = (port for port in graph.input if port.name not in given)
    graph.input[0].CopyFrom(image)
    del graph.input[1:]
    model.ir_version = 4  # the first in which an initializer need not be an input
    feed = {graph.input[0].name: normal(1, 3, 224, 224)}
    return model, feed, by_onnxruntime(model, feed)[0]
