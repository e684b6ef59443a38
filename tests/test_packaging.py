"""An installed anydnn must work with nothing of the checkout in reach."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import pytest

from tests.support import ROOT

PIP = (sys.executable, "-m", "pip", "--quiet")
NO_DOWNLOADS = ("--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir")
MODEL = """
<ir_version: 9, opset_import: ["": 18]>
square (float[3, 3] x) => (float[3, 3] y) {
    product = MatMul(x, x)
    y = Relu(product)
}
"""


def call(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def project(tmp_path):
    """A copy of the project, since building leaves files behind."""
    copy = tmp_path / "project"
    shutil.copytree(
        ROOT / "src", copy / "src", ignore=shutil.ignore_patterns("*.egg-info", "*.pyc")
    )
    for name in (".gitignore", "LICENSE", "README.md", "pyproject.toml"):
        shutil.copy(ROOT / name, copy)
    return copy


def as_wheel(project):
    call(*PIP, "wheel", *NO_DOWNLOADS, "--wheel-dir", project.parent, project)
    return next(project.parent.glob("anydnn-*.whl"))


def as_git_url(project):
    git = ("git", "-C", project, "-c", "user.name=test", "-c", "user.email=test@example.com")
    call(*git, "init")
    call(*git, "add", ".")
    call(*git, "commit", "--no-gpg-sign", "--message", "Add the project")
    return f"git+{project.as_uri()}"


def package_files(folder):
    package = folder / "anydnn"
    files = (
        path
        for path in package.rglob("*")
        if path.suffix in (".py", ".cl", ".json", ".typed", ".html", ".css", ".js")
        or path.name == "METADATA"
    )
    return {path.relative_to(package) for path in files}


@pytest.mark.parametrize("packaged", [as_wheel, as_git_url])
def test_an_install_runs_a_model(device, project, tmp_path, packaged):
    site = tmp_path / "site"
    call(*PIP, "install", *NO_DOWNLOADS, "--no-compile", "--target", site, packaged(project))
    assert package_files(site) == package_files(project / "src")
    shutil.rmtree(project)

    x = np.arange(9, dtype=np.float32).reshape(3, 3) - 4
    np.save(tmp_path / "x.npy", x)
    onnx.save(onnx.parser.parse_model(MODEL), tmp_path / "model.onnx")
    outside = {"cwd": tmp_path, "env": {**os.environ, "PYTHONPATH": str(site)}}
    origin = call(sys.executable, "-c", "import anydnn; print(anydnn.__file__)", **outside)
    assert Path(origin.strip()).is_relative_to(site)
    arguments = ("run", "model.onnx", "x.npy", "-o", "y.npy", "--json")
    printed = call(site / "bin" / "anydnn", *arguments, **outside)
    assert json.loads(printed)["device"]["driver"] == device.driver
    np.testing.assert_allclose(np.load(tmp_path / "y.npy"), np.maximum(x @ x, 0))
