import os
import random
import shlex
import shutil
import signal
import sys
import tempfile
from types import SimpleNamespace

import numpy as np
import pytest

from anydnn import runtime
from anydnn.network.shelf import Shelf
from anydnn.onnx.importing import randomness

pytest.register_assert_rewrite("tests.support")

from tests.support.emulation import cores, emulated, pretended  # noqa: E402, F401


def pytest_configure(config):
    # Collection imports onnxruntime and lists devices, so a fixture would be too late for these.
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    os.environ["CI"] = "true"
    # A shell has its background jobs ignore Ctrl-C, and some tests end only by it.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if not os.environ.get("ANYDNN_CACHE_DIR"):
        folder = os.environ["ANYDNN_CACHE_DIR"] = tempfile.mkdtemp(prefix="anydnn-tests-")
        config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))


def pytest_generate_tests(metafunc):
    if "each_device" in metafunc.fixturenames:
        found = runtime.devices()[:-1] or runtime.devices()
        names = ["pocl" if "PoCL" in item.driver else item.driver.split()[0] for item in found]
        names = [name.lower().removesuffix("(r)") for name in names]
        metafunc.parametrize("each_device", found, ids=names, indirect=True)


@pytest.fixture(scope="session", autouse=True)
def _find_cached_program():
    """Tests count compilations and patch the compiler, so they find no program unless they ask."""
    find = Shelf.find
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Shelf, "find", lambda *arguments: None)
        yield find


@pytest.fixture(autouse=True)
def _repeatable_draws(request, monkeypatch):
    """What has no seed still differs from draw to draw, but no test passes or fails by luck."""
    bits, generator = random.Random(request.node.name).getrandbits, np.random.default_rng
    monkeypatch.setattr(randomness, "secrets", SimpleNamespace(randbits=bits))
    monkeypatch.setattr(
        np.random, "default_rng", lambda seed=None: generator(bits(64) if seed is None else seed)
    )
    if torch := sys.modules.get("torch"):
        torch.manual_seed(0)


@pytest.fixture
def cached_programs(_find_cached_program, monkeypatch):
    monkeypatch.setattr(Shelf, "find", _find_cached_program)


def _require_opencl(device):
    if device.kind == "reference":
        pytest.fail(f"the tests need an OpenCL device; skipped: {runtime.skipped_devices()}")
    return device


@pytest.fixture(scope="session")
def device():
    """The best OpenCL device, or the one that ANYDNN_DEVICE names."""
    return _require_opencl(runtime.select_device())


@pytest.fixture
def each_device(request):
    """Every working OpenCL device in turn."""
    return _require_opencl(request.param)


@pytest.fixture
def cpu(each_device):
    if each_device.kind != "cpu":
        pytest.skip("it is about what only a CPU does")
    return each_device


@pytest.fixture
def command(device, tmp_path, monkeypatch, capsys):
    """Calls `anydnn` in a folder of its own, and gives the status, stdout and stderr."""
    from anydnn.cli import main

    def call(line):
        with pytest.raises(SystemExit) as caught:
            main(shlex.split(line))
        return caught.value.code, *capsys.readouterr()

    monkeypatch.chdir(tmp_path)
    return call
