"""The manual and the examples of release 0.1.0, taken from git's history, on today's anydnn."""

import io
import itertools
import os
import runpy
import subprocess
import sys
import zipfile
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest

import anydnn
from tests.support import ROOT, noise
from tests.support.manual import blocks, run_page, shell_lines
from tests.support.onnx_helpers import parse
from tests.support.train_helpers import assert_weights, batch_of, convnet, load

pytestmark = pytest.mark.peers

RELEASE = "cadda47072cebbfbc54b54f7cbdb25345a370047"
PAGES_WITH_CODE = "architecture commands drivers export inspecting networks onnx onnxruntime"
PAGES_WITH_CODE += " pytorch running training"


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    done = subprocess.run(
        ["git", "archive", "--format=zip", RELEASE], cwd=ROOT, capture_output=True
    )
    assert done.returncode == 0, f"a shallow clone needs `git fetch --unshallow`: {done.stderr}"
    zipfile.ZipFile(io.BytesIO(done.stdout)).extractall(folder := tmp_path_factory.mktemp("0.1.0"))
    return folder


def code_of(page):
    return blocks(page, "python"), shell_lines(page)


@pytest.mark.parametrize("name", ["README.md", *(f"docs/{x}.md" for x in PAGES_WITH_CODE.split())])
def test_its_manual_runs(name, release, command):
    assert any(code_of(release / name))
    if (ROOT / name).exists() and code_of(ROOT / name) == code_of(release / name):
        pytest.skip("today's page has the same code, and test_docs.py runs that")
    run_page(release / name, command)


def test_its_demo_runs(release, device, monkeypatch, capsys):
    """Stand-ins replace the model, its tokenizer and scikit-learn's digits."""
    labels = np.arange(64 * 10) % 10
    images = 8 + 4 * noise(10, 8, 8)[labels] + noise(len(labels), 8, 8)
    datasets = SimpleNamespace(load_digits=lambda: SimpleNamespace(images=images, target=labels))
    monkeypatch.setitem(sys.modules, "sklearn.datasets", datasets)
    monkeypatch.setitem(sys.modules, "tokenizers", Mock())
    demo, table = runpy.run_path(release / "examples/demo.py"), noise(5, 4)
    demo["learn_digits"]()
    assert "100.0% of the held-out digits" in capsys.readouterr().out.splitlines()[-1]

    graph = """g (int64[N, T] input_ids, int64[N, T] attention_mask, int64[N, T] token_type_ids)
        => (float[N, T, 4] tokens) { tokens = Gather(table, input_ids) }"""
    encoded = [SimpleNamespace(ids=[3, 1, 0], attention_mask=[1, 1, 0])]
    tokenizer = SimpleNamespace(encode_batch=lambda sentences: encoded)
    (vector,) = demo["embed"](
        anydnn.load(parse(graph, table=table), device=device), tokenizer, [""]
    )
    wanted = table[3] + table[1]
    np.testing.assert_allclose(vector, wanted / np.linalg.norm(wanted), 1e-5)


def test_its_generator_runs(release, device):
    graph = """g (int64[1, T] input_ids, float[1, P, 9] past)
        => (float[1, 9] logits, float[1, Q, 9] present) {
        new = Gather(table, input_ids)  present = Concat<axis = 1>(past, new)
        logits = ReduceSum<keepdims = 0>(present, axis)
    }"""
    table, wanted = noise(9, 9) - 3 * np.eye(9, dtype="f"), [2, 7]
    for _ in range(6):
        wanted.append(table[wanted].sum(0).argmax())
    model = anydnn.load(parse(graph, table=table, axis=np.array([1])), device=device)
    generate = runpy.run_path(release / "examples/generate/generate.py")["generate"]
    assert list(itertools.islice(generate(model, wanted[:2]), 6)) == wanted[2:]


FIT_AND_SAVE_MIDWAY = """
import sys, anydnn
from tests.support.train_helpers import batch_of, convnet, load

assert anydnn.__file__.startswith(sys.argv[1])
trainer = anydnn.Trainer(load(convnet(), "reference"), **{options})
save = lambda at: (at.epoch, at.batch) == (1, 1) and trainer.save("midway.safetensors")
trainer.fit([batch_of(4, (3, 6, 5), seed) for seed in range(3)], 2, on_batch=save)
trainer.model.save("finished.onnx")
"""


@pytest.mark.parametrize("options", [{"accumulate": 2}, {"lora": 2}], ids=str)
def test_a_fit_that_it_began_ends_as_it_would_have(options, release, tmp_path):
    script, path = FIT_AND_SAVE_MIDWAY.format(options=options), [release / "src", ROOT]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, path))}
    subprocess.run(
        [sys.executable, "-c", script, release], cwd=tmp_path, env=environment, check=True
    )
    trainer = anydnn.Trainer(load(convnet(), "reference"), **options)
    trainer.restore(tmp_path / "midway.safetensors")
    trainer.fit([batch_of(4, (3, 6, 5), seed) for seed in range(3)], 2)
    assert_weights(trainer.model.weights, load(tmp_path / "finished.onnx", "reference").weights)
