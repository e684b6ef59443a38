"""Whole models against onnxruntime."""

import math
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import anydnn
from tests.onnx_helpers import by_onnxruntime, normal, onnxruntime_session, relative_error

LIGHT = Path(onnx.__file__).parent / "backend/test/data/light"
SMALL = ["shufflenet"]
LARGE = [
    "bvlc_alexnet",
    "densenet121",
    "inception_v1",
    "inception_v2",
    "resnet50",
    "squeezenet",
    "vgg19",
    "zfnet512",
]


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


@pytest.mark.parametrize(
    "name", [*SMALL, *(pytest.param(name, marks=pytest.mark.large) for name in LARGE)]
)
def test_light_model(name, each_device):
    proto, feed, expected = light_model(name)
    model = anydnn.load(proto, device=each_device)
    assert relative_error(model(**feed), expected) < 1e-4
    assert model.stats.host_nodes == 0


def hub_file(repository, path):
    from huggingface_hub import hf_hub_download

    return hf_hub_download(repository, path)


@pytest.mark.large
def test_minilm_over_changing_shapes(each_device):
    model = anydnn.load("hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx", device=each_device)
    oracle = onnxruntime_session(hub_file("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    rng = np.random.default_rng(0)
    for batch, length in [(2, 9), (3, 17), (1, 3), (5, 40), (1, 33), (4, 4)]:
        feed = {
            "input_ids": rng.integers(0, 30000, (batch, length)),
            "attention_mask": np.int64(np.arange(length) < rng.integers(2, length + 1, (batch, 1))),
            "token_type_ids": rng.integers(0, 2, (batch, length)),
        }
        assert relative_error(model(**feed), oracle.run(None, feed)[0]) < 1e-4
    assert model.stats.host_nodes == 0
    assert model.stats.compilations <= 3


@pytest.mark.large
@pytest.mark.parametrize("form", ["QDQ", "QOperator"])
def test_resnet50_quantised_statically(form, device, tmp_path):
    from onnxruntime import quantization

    proto, feed, expected = light_model("resnet50")
    onnx.save(onnx.version_converter.convert_version(proto, 13), tmp_path / "float.onnx")
    quantization.quant_pre_process(
        tmp_path / "float.onnx", tmp_path / "float.onnx", skip_symbolic_shape=True
    )
    samples = SimpleNamespace(get_next=partial(next, iter([feed]), None))
    quantization.quantize_static(
        tmp_path / "float.onnx",
        path := tmp_path / "quantised.onnx",
        samples,
        quantization.QuantFormat[form],
        per_channel=True,
        reduce_range=True,
        activation_type=quantization.QuantType.QUInt8,
    )
    model = anydnn.load(path, device=device)
    mine, theirs = (
        relative_error(y, expected) for y in (model(**feed), *by_onnxruntime(path, feed))
    )
    print(f"errors: {mine:.4f}, onnxruntime's {theirs:.4f}; {model.stats}")
    assert mine <= 1.5 * theirs
    assert model.stats.current_bytes < 2 * path.stat().st_size
