"""The benchmarks' models at full size, with seeded weights, in another process."""

import itertools

import numpy as np
import pytest

import anydnn
from tests.support.elsewhere import differences_elsewhere, recorded

pytestmark = pytest.mark.large


def classifier(name, batch):
    from benchmarks.vendor.architectures import exported, inputs_for, seeded

    if name != "bert":
        pytest.importorskip("torchvision")
    module, x = seeded(name), inputs_for(name, batch)
    return exported(module, x[:1], for_training=True), x.numpy()


def half(device, precision="float16"):
    return {"device": device, "precision": precision if device.kind == "gpu" else None}


def check(record, device):
    assert record.outcome["outputs"]
    assert len(record.program) < 8 * 2**20
    assert differences_elsewhere({"model": record}, device) == {"model": []}


@pytest.mark.parametrize("name", ["resnet50", "bert", "vit", "mobilenet"])
def test_inference(name, device):
    """At batch 1, where a GPU has chains."""
    file, x = classifier(name, 1)
    check(recorded(anydnn.load(file, **half(device)), x), device)


@pytest.mark.parametrize("name", ["resnet50", "bert"])
def test_a_training_step(name, device):
    file, x = classifier(name, 8 if device.kind == "gpu" else 2)
    model = anydnn.load(file, **half(device, "bfloat16"))
    trainer = anydnn.Trainer(model, "cross_entropy", anydnn.Adam(1e-5))
    check(recorded(trainer.step, x, np.arange(len(x)) % 2), device)


def test_minilm_with_symbolic_sizes(device):
    from benchmarks.models import MiniLM

    source = MiniLM(pretrained=False)
    model = anydnn.load(source.path, **half(device))
    model.runner.programs.declare({})  # every dimension varies
    model.run(source.inputs(2, 24))
    check(recorded(model.run, source.inputs(3, 40)), device)


def test_distilgpt2_with_a_growing_cache(device, tmp_path):
    import torch
    import transformers

    from examples.generate import export, generate

    torch.manual_seed(0)
    config = transformers.GPT2Config(n_layer=6, attn_implementation="eager")
    export.export(tmp_path / "model.onnx", transformers.GPT2LMHeadModel(config).eval())
    tokens = generate.generate(anydnn.load(tmp_path / "model.onnx", **half(device)), [464, 2106])
    list(itertools.islice(tokens, 4))
    check(recorded(next, tokens), device)
