"""Applications as they are published give onnxruntime's results under `anydnn exec`."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import hf_hub_download, snapshot_download
from PIL import Image, ImageDraw

from tests.support import ROOT
from tests.support.onnx_helpers import relative_error
from tests.support.onnx_pretrained import FOLDER, PIPER, speech

pytestmark = pytest.mark.large

INSTALLED = Path(os.environ.get("ANYDNN_TEST_APPLICATIONS") or Path(sys.prefix, "applications"))
USES = ROOT / "tests/support/applications/uses.py"


def call(*command, **variables):
    assert INSTALLED.is_dir(), "`make test-large` installs the applications"
    paths = os.pathsep.join([str(INSTALLED), *filter(None, [os.environ.get("PYTHONPATH")])])
    environment = os.environ | {"PYTHONPATH": paths} | variables
    done = subprocess.run(
        [sys.executable, *command], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def compared(device, tmp_path, monkeypatch):
    """Runs a use on both libraries, and gives anydnn's results and what it printed."""
    monkeypatch.chdir(tmp_path)

    def compare(name, *arguments, tolerance=1e-5):
        call(USES, name, "theirs.npz", *arguments, HF_HUB_OFFLINE="1")
        replaced = "-m", "anydnn", "exec", "--", sys.executable
        printed = call(*replaced, USES, name, "mine.npz", *arguments, HF_HUB_OFFLINE="1")
        mine, theirs = dict(np.load("mine.npz")), dict(np.load("theirs.npz"))
        libraries = [str(x.pop("library")).partition(".")[0] for x in (mine, theirs)]
        assert libraries == ["anydnn", "onnxruntime"]
        assert {k: x.shape for k, x in mine.items()} == {k: x.shape for k, x in theirs.items()}
        floats = [key for key, x in theirs.items() if x.dtype.kind == "f"]
        errors = [relative_error(mine[key], theirs[key]) for key in floats]
        print(f"\n{name}: largest relative error {np.max(errors):.1e}")
        assert np.max(errors) < tolerance
        for key in theirs.keys() - floats:
            np.testing.assert_array_equal(mine[key], theirs[key], key)
        return mine, printed

    return compare


def minilm():
    return snapshot_download(
        "Xenova/all-MiniLM-L6-v2", allow_patterns=["*.json", "onnx/model.onnx"]
    )


def exported_by_optimum(repository, task):
    if not (folder := FOLDER / f"optimum-{repository.partition('/')[2]}").exists():
        draft = folder.with_suffix(".partial")
        export = "-m", "optimum.exporters.onnx", "--model", repository, "--task", task
        call(*export, draft)
        draft.replace(folder)
    return folder


def test_magika(compared):
    paths = [ROOT / x for x in ("src/anydnn/files.py", "docs/running.md", "pyproject.toml")]
    results, _ = compared("magika", *paths)
    assert results["labels"].tolist() == ["python", "markdown", "toml"]


def test_fastembed(compared):
    results, _ = compared("fastembed", minilm())
    assert results["embeddings"].shape == (3, 384)


def test_rapidocr(compared):
    pages = {"wide.png": ((900, 300), ["Any model on any device", "Total 1234.50"])}
    pages["tall.png"] = (400, 500), ["Second page"]
    for path, (size, lines) in pages.items():
        image = Image.new("RGB", size, "white")
        ImageDraw.Draw(image).text((30, 60), "\n".join(lines), "black", font_size=44, spacing=50)
        image.save(path)
    results, _ = compared("rapidocr", *pages, tolerance=1e-4)  # It rounds scores to five digits.
    assert results["txts"].tolist() == [line for _, lines in pages.values() for line in lines]


def test_piper(compared):
    hf_hub_download(PIPER[0], f"{PIPER[1]}.json")
    results, _ = compared("piper", hf_hub_download(*PIPER), tolerance=1e-3)
    assert len(results) == 2 and all(len(wave) > 20_000 for wave in results.values())


def test_optimum_extracts_features(compared):
    results, _ = compared("optimum_features", minilm())
    assert len(results) == 2


def test_optimum_generates(compared):
    folder = exported_by_optimum("distilbert/distilgpt2", "text-generation-with-past")
    results, _ = compared("optimum_causal", folder)
    assert len(results) == 2 * (1 + 8)


def test_optimum_transcribes(compared):
    folder = exported_by_optimum("openai/whisper-tiny", "automatic-speech-recognition-with-past")
    np.save("speech.npy", speech("The cat sat on the mat"))
    _, printed = compared("optimum_whisper", folder, "speech.npy", tolerance=1e-4)
    assert printed.count("on the mat") == 2
