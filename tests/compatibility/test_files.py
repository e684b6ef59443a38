"""Files that a release wrote still open."""

import json
from dataclasses import replace

import pytest

import anydnn
from anydnn import ops
from anydnn.runtime.opencl import OpenCLDevice
from tests.support import FIXTURES, Case, noise

TUNING_1 = FIXTURES / "tuning-format-1.json"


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
