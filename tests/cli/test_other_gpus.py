"""`anydnn inspect --target` and `anydnn devices --check`."""

import json
from dataclasses import replace
from pathlib import Path

import onnx
import pytest

from anydnn.kernels import accessors
from anydnn.kernels.selector import TEMPLATES
from anydnn.report import checkup, roofline
from anydnn.runtime.binary import Module
from anydnn.target.families import EXAMPLES
from tests.support import noise
from tests.support.emulation import emulating
from tests.support.onnx_helpers import parse

MARKS = {"intel-arc-a": "matrix_mad_k16", "amd-rdna3": "amdgcn_wmma", "nvidia-sm75": "m16n8k8"}


@pytest.fixture(autouse=True)
def model(command):
    graph = "g (float[N, 256] x) => (float[N, 256] y) { p = MatMul(x, w)  y = Softmax(p) }"
    onnx.save(parse(graph, w=noise(256, 256)), "model.onnx")


@pytest.mark.parametrize("family", EXAMPLES)
def test_each_family_is_planned_for(command, family):
    line = f"inspect model.onnx --target {family} --precision float16 --dim N=4096 --kernels-to k"
    status, out, _ = command(f"{line} --json")
    plan, texts = json.loads(out)["target"], [x.read_text() for x in Path("k").glob("*.cl")]
    assert (status, plan["family"]) == (0, family)
    assert len(texts) == sum(x["kernels"] for x in plan["templates"].values()) >= 2
    assert ("gemm_portable" in plan["templates"]) == (family in ("intel-xe-lp", "apple-m"))
    assert any(MARKS.get(family, "__kernel") in text for text in texts)


def test_each_file_compiles_by_itself(command, device):
    status, out, _ = command("inspect model.onnx --target apple-m --kernels-to deep/k")
    assert (status, "Planned for Apple M1" in out) == (0, True)
    where = device.queue.context, device.queue.device
    built = {x.stem: Module.from_source(*where, x.read_text()) for x in Path("deep/k").iterdir()}
    assert len(built) == 2
    assert all(module.kernel_names() == [name] for name, module in built.items())


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--target voodoo", "not one of intel-xe-lp"),
        ("--target apple-m --html page.html", "only plans"),
        ("--target apple-m --kernels-to model.onnx", "cannot be made a folder"),
    ],
)
def test_a_wrong_request_is_explained(command, words, message):
    status, _, complaint = command(f"inspect model.onnx {words}")
    assert (status, message in complaint) == (1, True)


@pytest.mark.peers
def test_a_check_covers_every_template_of_a_cpu(command):
    status, out, _ = command("devices --check --device cpu --json")
    report = json.loads(out)
    wanted = {x.name for x in TEMPLATES if ".cpu." in type(x).__module__} | {"map", "sort", "row"}
    assert status == 0
    assert {x["subject"].split()[0] for x in report["findings"] if x["is_sound"]} >= wanted
    assert len(report["rates"]) == 3 and min(report["rates"].values()) > 0


@pytest.mark.large
def test_a_check_covers_every_template_of_a_gpu(tmp_path):
    found = list(checkup.findings(emulating("amd-rdna3", tmp_path)))
    wanted = {x.name for x in TEMPLATES if ".portable." in type(x).__module__} | {"gemm_matrix"}
    assert {x.subject.split()[0] for x in found} == wanted
    assert all(x.is_sound for x in found)


def test_a_check_names_a_wrong_kernel(command, device, monkeypatch, tmp_path):
    monkeypatch.setenv("ANYDNN_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(checkup, "TEMPLATES", [x for x in TEMPLATES if x.name == "gemm_portable"])
    monkeypatch.setattr(device, "target", replace(device.target, untried=()))
    monkeypatch.setattr(roofline, "_seconds", lambda *arguments: 1.0)
    working = accessors.template_text
    monkeypatch.setattr(
        accessors, "template_text", lambda f: working(f).replace("a.s3 *", "a.s2 *")
    )
    status, out, complaint = command("devices --check")
    assert (status, complaint) == (1, "2 of 2 checks failed\n")
    assert "FAILED  gemm_portable in float32" in out
