"""After a training step, inference prepares its weights on the device."""

from unittest.mock import patch

import numpy as np
import onnx
import pytest

import anydnn
from anydnn.compiler import recipes
from tests.support import error, noise
from tests.support.onnx_helpers import by_onnxruntime, parse
from tests.support.train_helpers import batch_of, convnet, perceptron
from tests.support.transfers import transfers

IMAGE = (3, 6, 5)


def tied():
    graph = """g (float[N, 64] x) => (float[N, 64] y) {
        p = MatMul(x, w)  h = Tanh(p)  y = MatMul(h, copy)
    }"""
    return parse(graph, w=noise(64, 70) / 8, copy=noise(64, 70).T.copy() / 8)


def reloaded(model, folder, **options):
    model.save(folder / "saved.onnx")
    return anydnn.load(folder / "saved.onnx", device=model.device, **options)


CASES = {
    "batch norm": (convnet, IMAGE, {}, {}),
    "16 bits on a GPU's kernels": (convnet, IMAGE, {"portable": True, "precision": "float16"}, {}),
    "frozen sources": (
        convnet,
        IMAGE,
        {},
        {"trainable": ["scale", "shift"], "batch_norm": "frozen"},
    ),
    "LoRA": (perceptron, (5,), {}, {"lora": 2}),
    "a tied copy": (tied, (64,), {}, {}),
}


@pytest.mark.parametrize("case", CASES)
def test_no_weight_passes_through_the_host(case, device, tmp_path):
    source, shape, options, choices = CASES[case]
    model = anydnn.load(source(), device=device, **options)
    trainer = anydnn.Trainer(model, "cross_entropy", anydnn.SGD(0.1), **choices)
    assert "copy" not in trainer.weights
    x, labels = batch_of(4, shape)
    on_device, results = anydnn.to_device(x, device), [model(x)]
    for step in range(3):
        float(trainer.step(x, labels))
        with transfers(device) as sizes:
            y = model(on_device)
        # A source that no step changes goes up once. Batch norm's factors come down to be checked.
        factors = [model.read("scale").nbytes] if source is convnet else []
        assert sizes == factors or (step == 0 and choices)
        results.append(y.numpy())
        assert error(results[-1], results[-2]) > 1e-3

    assert results[-1].tobytes() == reloaded(model, tmp_path, **options)(x).tobytes()
    (wanted,) = by_onnxruntime(onnx.load(tmp_path / "saved.onnx"), {"x": x})
    assert error(results[-1], wanted) < (1e-2 if options else 1e-5)


def prepared_bytes(model):
    found = {}
    for key, copy in model.store.copies.items():
        model.device.read(copy.memory, contents := np.empty(copy.memory.nbytes, np.uint8))
        found[key] = contents.tobytes()
    return found


@pytest.mark.parametrize("options", [{}, {"precision": "float16", "portable": True}])
def test_the_device_gives_the_hosts_bits(options, each_device, monkeypatch):
    """With padding, Winograd's transform, quotients, roots, and numbers too large for 16 bits."""
    graph = """g (float[1, 130, 12, 12] x) => (float[1, 131, 12, 12] y) {
        c = Conv<pads = [1, 1, 1, 1]>(x, w)
        y = BatchNormalization(c, scale, shift, mean, variance)
    }"""
    if options:
        monkeypatch.setattr(each_device, "target", each_device.target.portable())
    norm = {name: noise(131, seed=n) for n, name in enumerate(["scale", "shift", "mean"])}
    weights = {"w": noise(131, 130, 3, 3), "variance": noise(131) ** 2, **norm}
    weights["w"][0, :3, 0, 0] = 1e9, -1e9, 1e-7
    model = anydnn.load(parse(graph, **weights), device=each_device, **options)
    x, store = noise(1, 130, 12, 12), model.store
    model(x)
    wanted = prepared_bytes(model)
    for copy in (x for x in store.copies.values() if x.recipe.variables):
        each_device.write(copy.memory, np.full(copy.memory.nbytes, 255, np.uint8))
    for name in weights:
        store.resident(name, each_device)
    store.changed(weights)
    with transfers(each_device) as sizes:
        model(anydnn.to_device(x, each_device))
    assert sizes == [x.nbytes, weights["scale"].nbytes]
    found = prepared_bytes(model)
    assert [key[1].shape for key in wanted if found[key] != wanted[key]] == []


def test_weights_on_the_host_build_nothing_more(device):
    model, (x, labels) = anydnn.load(perceptron(), device=device), batch_of(4)
    with patch.object(recipes, "compile_recipes", side_effect=recipes.compile_recipes) as spy:
        model(x)
        model.write("w1", noise(5, 7))
        model(x)
        trainer = anydnn.Trainer(model, "cross_entropy", anydnn.SGD(0.1))
        trainer.step(x, labels)
        assert spy.call_count == 0
        for _ in range(3):
            model(x), trainer.step(x, labels)
        assert spy.call_count == 1


def formula(model, x):
    w = model.weights
    return np.tanh(x @ w["w1"] + w["b1"]) @ w["w2"].T + w["b2"]


@pytest.mark.parametrize("choices", [{}, {"lora": 2}])
def test_no_order_of_steps_reads_and_writes_leaves_a_stale_weight(choices, device):
    model, (x, labels) = anydnn.load(perceptron(), device=device), batch_of(4)
    trainer = anydnn.Trainer(model, "cross_entropy", anydnn.SGD(0.1), **choices)
    random = np.random.default_rng(0)
    actions = [
        lambda: trainer.step(x, labels),
        lambda: trainer.step(x, labels),
        lambda: model(x),
        lambda: model.read("w2"),
        lambda: model.write("b1", random.standard_normal(7, np.float32)),
    ]
    for turn in range(40):
        for choice in random.integers(len(actions), size=4):
            actions[choice]()
        if turn == 30:
            model.write("w1", noise(5, 7))
        assert error(model(x), formula(model, x)) < 1e-5


def test_what_a_device_would_round_otherwise_stays_on_the_host(device, tmp_path):
    graph = "g (float[N, 5] x) => (float[N, 3] y) { e = Exp(w)  p = MatMul(x, e)  y = Add(p, b) }"
    model = anydnn.load(parse(graph, w=noise(5, 3), b=noise(3)), device=device)
    trainer, (x, labels) = anydnn.Trainer(model, "cross_entropy", anydnn.SGD(0.1)), batch_of(4)
    for _ in range(2):
        float(trainer.step(x, labels))
        y = model(x)
    assert y.tobytes() == reloaded(model, tmp_path)(x).tobytes()


def test_the_host_takes_over_if_the_device_fails(device):
    model, (x, labels) = anydnn.load(perceptron(), device=device), batch_of(4)
    trainer = anydnn.Trainer(model, "cross_entropy", anydnn.SGD(0.1))
    with patch.object(recipes, "compile_recipes", side_effect=anydnn.OutOfMemoryError) as spy:
        for _ in range(2):
            trainer.step(x, labels)
            assert error(model(x), formula(model, x)) < 1e-5
    assert spy.call_count == 1
