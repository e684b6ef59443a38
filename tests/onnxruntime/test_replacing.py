"""`anydnn exec` and `replace_onnxruntime`, with onnxruntime installed and without."""

import json
import os
import signal
import site
import subprocess
import sys
from pathlib import Path

import onnx
import onnxruntime
import pytest

import anydnn
from anydnn.onnxruntime.environment import VERSION
from tests.support.onnx_helpers import parse

EXEC = sys.executable, "-m", "anydnn", "exec"
APPLICATION = """
import importlib.metadata, importlib.util, json
is_found = bool(importlib.util.find_spec("onnxruntime"))
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument
import onnxruntime.capi._pybind_state as state
import onnxruntime as ort

session = ort.InferenceSession("model.onnx", providers=ort.get_available_providers())
try:
    session.run(["absent"], {})
except InvalidArgument as error:
    assert isinstance(error, state.InvalidArgument)
print(json.dumps({
    "found": is_found,
    "versions": [ort.__version__, ort.version, importlib.metadata.version("onnxruntime")],
    "session": type(session).__module__,
    "result": session.run(None, {"x": [1.0, -2.0]})[0].tolist(),
    "tools": bool(importlib.util.find_spec("onnxruntime.quantization")),
    "binding helper": bool(importlib.util.find_spec("onnxruntime.transformers.io_binding_helper")),
    "lacks": sorted(set(json.load(open("names.json"))) - set(dir(ort))),
}))
"""
EXPECTED = {
    "found": True,
    "versions": [VERSION] * 3,
    "session": "anydnn.onnxruntime.session",
    "result": [-1, 2],
    "tools": True,
    "binding helper": True,
    "lacks": [],
}


@pytest.fixture
def folder(tmp_path, monkeypatch, device):
    onnx.save(parse("negated (float[2] x) => (float[2] y) { y = Neg(x) }"), tmp_path / "model.onnx")
    (tmp_path / "application.py").write_text(APPLICATION, "utf-8")
    names = [x for x, item in vars(onnxruntime).items() if x[0] != "_" and callable(item)]
    (tmp_path / "names.json").write_text(json.dumps(names), "utf-8")
    monkeypatch.chdir(tmp_path)
    return tmp_path


def output_of(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def test_a_command_and_its_children_get_anydnn(folder):
    parent = (
        "import subprocess, sys; subprocess.run([sys.executable, 'application.py'], check=True)"
    )
    assert json.loads(output_of(*EXEC, "--", sys.executable, "-c", parent)) == EXPECTED


def test_onnxruntime_need_not_be_installed(folder):
    (packages := folder / "packages").mkdir()
    for path in Path(site.getsitepackages()[0]).iterdir():
        if not path.name.startswith("onnxruntime"):
            (packages / path.name).symlink_to(path)
    paths = os.pathsep.join([str(Path(anydnn.__file__).parents[1]), str(packages)])
    script = """
import importlib.util, runpy, anydnn
assert not importlib.util.find_spec("onnxruntime")
anydnn.replace_onnxruntime()
runpy.run_path("application.py")
from onnxruntime.transformers.io_binding_helper import TypeHelper
assert TypeHelper.ort_type_to_numpy_type("tensor(double)").__name__ == "float64"
"""
    environment = os.environ | {"PYTHONPATH": paths, "ANYDNN_DEVICE": "reference"}
    printed = output_of(sys.executable, "-S", "-c", script, env=environment)
    assert json.loads(printed) == EXPECTED | {"tools": False}


def test_only_the_call_replaces_it_and_a_late_one_warns():
    script = """
import os, warnings, anydnn, onnxruntime as real
assert real.InferenceSession is not anydnn.InferenceSession
with warnings.catch_warnings(record=True) as caught:
    anydnn.replace_onnxruntime()
    import onnxruntime
    anydnn.replace_onnxruntime()
    import onnxruntime as again
assert again is onnxruntime and onnxruntime.InferenceSession is anydnn.InferenceSession
from onnxruntime.quantization import quantize_dynamic
print(os.environ["PYTHONPATH"].count("stand_in"), *(x.message for x in caught))
"""
    message = "onnxruntime was imported before it was replaced; whatever holds it keeps it"
    assert output_of(sys.executable, "-c", script) == f"1 {message}\n"


def test_the_command_keeps_its_arguments_status_and_signals():
    script = 'echo "$1 $2 $ANYDNN_DEVICE"; kill -PIPE $$'
    line = *EXEC, "--device", "cpu", "sh", "-c", script, "sh", "--help", "$(text)"
    done = subprocess.run(line, capture_output=True, text=True)
    assert (done.stdout, done.returncode) == ("--help $(text) cpu\n", -signal.SIGPIPE)
    done = subprocess.run([*EXEC, "--", "./absent"], capture_output=True, text=True)
    assert (done.stderr, done.returncode) == (
        "cannot run './absent': No such file or directory\n",
        1,
    )
