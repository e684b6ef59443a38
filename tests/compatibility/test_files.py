"""Files that a release wrote still open."""

import json
from dataclasses import replace

import numpy as np
import onnx
import pytest
from PIL import Image

import anydnn
from anydnn import Adam, Trainer, ops
from anydnn.runtime.opencl import OpenCLDevice
from tests.support import FIXTURES, Case, noise
from tests.support.train_helpers import assert_weights, batch_of, convnet, load, perceptron

TUNING_1 = FIXTURES / "tuning-format-1.json"
METADATA = {  # as `anydnn train` wrote it in 0.1.0
    "labels": '["cat", "dog", "owl"]',
    "preprocessing": '{"height": 6, "width": 5, "resize": [8, 8], "keep_proportions": true, '
    '"interpolation": "bilinear", "mean": [0.5, 0.5, 0.5], "std": [0.25, 0.25, 0.25], '
    '"bgr": true, "channels_last": false, "dtype": "float32"}',
}


def test_a_saved_models_labels_and_preprocessing_still_apply(tmp_path):
    onnx.helper.set_model_props(proto := convnet(), METADATA)
    Image.new("RGB", (40, 30), "red").save(tmp_path / "red.png")
    model = load(proto, "reference")
    assert list(anydnn.images.labels_of(model)[0]) == ["cat", "dog", "owl"]
    pixels = anydnn.images.preprocessing_of(model).read([tmp_path / "red.png"])
    blue_green_red = np.float32([-2, -2, 2]).reshape(3, 1, 1)
    np.testing.assert_allclose(pixels, np.broadcast_to(blue_green_red, (1, 3, 6, 5)), 1e-6)
    model.save(tmp_path / "again.onnx")
    assert load(tmp_path / "again.onnx", "reference").metadata == METADATA


def test_a_checkpoint_of_format_1_still_opens(device):
    """The file was saved after two steps of this Trainer on this batch."""
    restored, twin = (Trainer(load(perceptron(), device), optimizer=Adam(0.1)) for _ in range(2))
    restored.restore(FIXTURES / "checkpoint-format-1.safetensors")
    restored.step(*batch_of(6))
    twin.fit([batch_of(6)] * 3)
    assert_weights(restored.model.weights, twin.model.weights)
    assert restored.progress.steps == 3


def chosen_with(path, device):
    case, x, weights = Case(), noise(70, 96), noise(96, 50)
    case.expect(ops.matmul(case.input(x), weights, name="product"), x @ weights)
    plain = OpenCLDevice(device._listing, replace(device.target, compute_units=2))
    network = case.check(device=plain, portable=True, tuning_file=path)
    (node,) = (node for node in network.describe() if node["id"] == "product")
    return node["kernels considered"][node["implementation"]]


def test_a_tuning_file_of_format_1_still_steers_the_selector(device):
    (result,) = json.loads(TUNING_1.read_text())["results"].values()
    assert chosen_with(TUNING_1, device) == f"chosen: tuned, with {result['parameters']}"
    assert str(result["parameters"]) not in chosen_with(None, device)


def test_a_newer_tuning_file_is_refused_by_name(device, tmp_path):
    (tmp_path / "new.json").write_text('{"format": 2, "results": []}')
    with pytest.raises(anydnn.UnsupportedError, match=r"new.json is a tuning file of format 2"):
        chosen_with(tmp_path / "new.json", device)


def test_a_tuning_file_can_only_choose_among_the_candidates(device, tmp_path):
    saved = json.loads(TUNING_1.read_text())
    for result in saved["results"].values():
        result["parameters"] = dict.fromkeys(result["parameters"], "1\n#error planted")
    (tmp_path / "edited.json").write_text(json.dumps(saved))
    assert "estimated cost" in chosen_with(tmp_path / "edited.json", device)
