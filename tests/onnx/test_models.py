"""Whole models against onnxruntime."""

from functools import partial
from types import SimpleNamespace

import numpy as np
import onnx
import pytest

import anydnn
from tests.support.light_models import light_model
from tests.support.onnx_helpers import by_onnxruntime, onnxruntime_session, relative_error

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
