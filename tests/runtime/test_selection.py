"""Finding, testing and choosing devices."""

import os
import subprocess
import sys

import pytest

from anydnn.errors import DeviceError
from anydnn.runtime import devices, select_device
from tests.support.onnx_helpers import parse


def python(script, **environment):
    """What a script prints in a fresh process, where no driver has been loaded yet."""
    done = subprocess.run(
        [sys.executable, "-c", script],
        env={**os.environ, **environment},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert done.returncode == 0, done.stderr
    return done


def test_devices_come_best_first_and_end_with_the_reference(device):
    found = devices()
    assert device in found
    assert [item.kind == "reference" for item in found] == [False] * (len(found) - 1) + [True]
    on_pocl = ["PoCL" in item.driver for item in found if item.kind == "cpu"]
    assert on_pocl == sorted(on_pocl)


def test_a_device_is_chosen_by_index_kind_or_name(each_device, monkeypatch):
    position = devices().index(each_device)
    assert select_device(position) is select_device(str(position)) is each_device
    assert select_device(each_device) is each_device
    assert select_device(each_device.kind).kind == each_device.kind
    assert select_device(each_device.driver[:5].upper()).driver == each_device.driver
    assert each_device.name[2:] in select_device(each_device.name[2:]).name
    monkeypatch.setenv("ANYDNN_DEVICE", str(position))
    assert select_device(None) is each_device


@pytest.mark.parametrize("spec", ["abacus", 99, -1])
def test_an_unknown_device_lists_the_known_ones(device, spec):
    with pytest.raises(DeviceError, match=f"matches {spec!r}") as caught:
        select_device(spec)
    assert all(item.name in str(caught.value) for item in devices())


def test_drivers_load_late_and_leave_the_environment_alone(device):
    script = """
import os, sys
import anydnn.runtime
print("pyopencl" in sys.modules)
before = dict(os.environ)
print(anydnn.runtime.select_device().name)
print(dict(os.environ) == before)
"""
    assert python(script).stdout.splitlines() == ["False", device.name, "True"]


@pytest.mark.parametrize("on_opencl", [False, True], ids=["reference", "opencl"])
def test_the_first_load_loads_the_drivers_only_if_it_needs_them(on_opencl, device, tmp_path):
    path = tmp_path / "model.onnx"
    path.write_bytes(parse("g (float[1] x) => (float[1] y) { y = Neg(x) }").SerializeToString())
    script = f"""
import os, sys
from anydnn import load
print("pyopencl" in sys.modules)
before = dict(os.environ)
model = load({str(path)!r}, device={None if on_opencl else "reference"!r})
print("pyopencl" in sys.modules, model.device.kind, dict(os.environ) == before)
"""
    kind = device.kind if on_opencl else "reference"
    assert python(script).stdout.split() == ["False", str(on_opencl), kind, "True"]


@pytest.mark.parametrize(
    ("name", "spec", "error"),
    [("model.onnx", "no such card", "DeviceError"), ("missing.onnx", None, "ModelError")],
)
def test_a_first_load_that_fails_says_why_and_the_next_one_works(tmp_path, name, spec, error):
    path = tmp_path / "model.onnx"
    path.write_bytes(parse("g (float[1] x) => (float[1] y) { y = Neg(x) }").SerializeToString())
    script = f"""
import anydnn, numpy
try:
    anydnn.load({str(tmp_path / name)!r}, device={spec!r})
except anydnn.Error as error:
    print(type(error).__name__)
print(anydnn.load({str(path)!r})(numpy.float32([2]))[0])
"""
    done = python(script, ANYDNN_CACHE_DIR=str(tmp_path / "cache"))
    assert (done.stdout.split(), done.stderr) == ([error, "-2.0"], "")


@pytest.mark.skipif(sys.platform != "linux", reason="hides the drivers from Linux's loader")
def test_with_no_driver_the_reference_serves_after_one_warning(tmp_path):
    script = """
import warnings
from anydnn.runtime import select_device
warnings.simplefilter("always")
print(select_device().kind, select_device().kind)
"""
    done = python(script, OCL_ICD_VENDORS=str(tmp_path), OCL_ICD_FILENAMES="", ANYDNN_DEVICE="")
    assert done.stdout.split() == ["reference", "reference"]
    assert done.stderr.count("pocl-opencl-icd") == 1


def test_a_device_that_cannot_build_is_skipped_with_the_reason(device, tmp_path):
    script = """
from anydnn.runtime import binary, devices, skipped_devices
binary.Module.from_source.__defaults__ = ("-Dbarrier=no_such_function",)
print([device.kind for device in devices()])
print(all("no_such_function" in reason for _, reason in skipped_devices()), len(skipped_devices()))
"""
    lines = python(script, ANYDNN_CACHE_DIR=str(tmp_path)).stdout.splitlines()
    assert lines == ["['reference']", f"True {len(devices()) - 1}"]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_use_after_fork_is_an_error(each_device):
    script = """
import os
from anydnn.errors import DeviceError
from anydnn.runtime import to_device
array = to_device([1, 2])
if os.fork() == 0:
    try:
        array.numpy()
    except DeviceError as error:
        print("spawn" in str(error), flush=True)
    del array
    os._exit(0)
os.wait()
print(array.numpy())
"""
    done = python(script, ANYDNN_DEVICE=str(devices().index(each_device)))
    assert done.stdout.splitlines() == ["True", "[1 2]"]
