"""How the package behaves towards someone at a prompt or a terminal."""

import inspect
import io
import os
import subprocess
import sys

import numpy as np
import pytest

import anydnn
from tests.support.train_helpers import batch_of, convnet


def public_names():
    for module in (anydnn, anydnn.ops, anydnn.train, anydnn.images, anydnn.report):
        for name in module.__all__:
            yield name, (item := getattr(module, name))
            for key, member in inspect.getmembers(item) if inspect.isclass(item) else ():
                if key[0] != "_" and (inspect.isfunction(member) or isinstance(member, property)):
                    yield f"{name}.{key}", member


def test_every_public_name_has_a_docstring_and_every_class_a_repr():
    names = dict(public_names())
    # A dataclass with no docstring gets its signature as one.
    assert [n for n, x in names.items() if (inspect.getdoc(x) or f"{n}(").startswith(f"{n}(")] == []
    assert [n for n, x in names.items() if getattr(x, "__repr__", None) is object.__repr__] == []


def test_importing_loads_nothing_heavy():
    code = "import sys, anydnn; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"numpy", "onnx", "pyopencl", "rich", "torch"} & set(loaded)


def test_with_no_driver_a_model_runs_after_one_warning(tmp_path):
    (tmp_path / "model.onnx").write_bytes(convnet().SerializeToString())
    np.save(tmp_path / "x.npy", batch_of(2, (3, 6, 5))[0])
    environment = {**os.environ, "OCL_ICD_VENDORS": str(tmp_path), "ANYDNN_DEVICE": ""}
    environment.pop("OCL_ICD_FILENAMES", None)
    command = [sys.executable, "-m", "anydnn", "run", "model.onnx", "x.npy"]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    (warning,) = done.stderr.splitlines()
    assert (done.returncode, "reference" in done.stdout) == (0, True)
    assert "Install" in warning


@pytest.mark.parametrize("is_terminal", [True, False])
def test_training_shows_a_bar_on_a_terminal_alone(monkeypatch, is_terminal):
    from anydnn import progress

    stream = io.StringIO()
    stream.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setattr(progress, "_PATIENCE_SECONDS", 0)
    monkeypatch.setattr(progress, "_display", progress.cache(progress._display.__wrapped__))
    monkeypatch.setenv("TERM", "xterm")
    x, labels = batch_of(4, (3, 6, 5))
    anydnn.Trainer(anydnn.load(convnet(), device="reference")).fit([({"x": x}, labels)] * 2, 1)
    assert "epoch 1 of 1" in stream.getvalue() if is_terminal else stream.getvalue() == ""
