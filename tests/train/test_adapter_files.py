"""save_adapter, and load(adapter=)."""

import subprocess
import sys

import numpy as np
import onnx
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import anydnn
from anydnn import SGD, Trainer, ops
from tests.support import error, quantised_models
from tests.support.train_helpers import (
    assert_weights,
    batch_of,
    convnet,
    load,
    perceptron,
    perceptron_gradients,
)

X, LABELS = batch_of(5, quantised_models.SHAPES["layers"])


def four_bits(folder):
    return onnx.load(
        quantised_models.quantised(quantised_models.layers(), "4 bits", folder / "m", X)
    )


def tuned(source, path, batch, edit=None, **options):
    model = load(source, "reference")
    if edit:
        edit(model)
    trainer = Trainer(model, optimizer=SGD(0.1), **options)
    for _ in range(2):
        trainer.step(*batch)
    trainer.save_adapter(path)
    return model


def new_head(model):
    model.replace_head(4)
    model.metadata["labels"] = '["a", "b", "c", "d"]'


@pytest.mark.parametrize("case", ["floats", "4 bits", "new head", "statistics"])
def test_the_source_and_its_adapter_make_the_tuned_model(case, tmp_path):
    path, batch = tmp_path / "adapter.safetensors", (X, LABELS)
    source = four_bits(tmp_path) if case == "4 bits" else quantised_models.layers()
    if case == "statistics":
        source, batch = convnet(), batch_of(4, (3, 6, 5))
    edit = new_head if case == "new head" else None
    model = tuned(source, path, batch, edit, lora=1, lora_alpha=3)
    loaded = load(source, "reference", adapter=path)
    assert error(model(batch[0])[:, :3], load(source, "reference")(batch[0])) > 1e-2
    assert_weights(loaded.weights, model.weights, 0)
    assert (loaded(batch[0]) == model(batch[0])).all() and loaded.metadata == model.metadata
    assert case == "statistics" or max(x.size for x in load_file(path).values()) < 80 * 64 / 3


def test_adapters_share_no_stale_program(device, cached_programs, tmp_path):
    """The second differs from the first in its weights alone, and the third in its scale."""
    source, compilations = four_bits(tmp_path), []
    for number, options in enumerate([{"seed": 1}, {"seed": 2}, {"seed": 2, "lora_alpha": 5}]):
        options = {"lora": 2, "lora_alpha": 3, "trainable": "w4*"} | options
        wanted = tuned(source, path := tmp_path / f"{number}", (X, LABELS), **options)(X)
        model = load(source, device, adapter=path)
        assert error(model(X), wanted) < 1e-5
        compilations.append(model.stats.compilations)
    assert compilations[1] == 0


@pytest.mark.parametrize(
    "other", [perceptron(b1=np.zeros(7, "f")), perceptron(end="Neg(z)")], ids=["weight", "node"]
)
def test_another_model_is_refused(other, tmp_path):
    onnx.save(perceptron(), tmp_path / "base.onnx")
    tuned(tmp_path / "base.onnx", path := tmp_path / "adapter", batch_of(4), lora=2)
    with pytest.raises(
        anydnn.InputError, match=r"fits another model: it was trained on base\.onnx"
    ):
        load(other, "reference", adapter=path)


def test_a_model_whose_weights_were_moved_to_another_file_still_fits(tmp_path):
    model = tuned(proto := perceptron(), path := tmp_path / "adapter", batch_of(4), lora=2)
    proto.doc_string = "a copy"
    onnx.save(proto, tmp_path / "m.onnx", save_as_external_data=True, size_threshold=0)
    assert_weights(load(tmp_path / "m.onnx", "reference", adapter=path).weights, model.weights, 0)


def rewritten(path, arrays=(), **header):
    with safe_open(path, "numpy") as file:
        header = file.metadata() | header
    save_file(load_file(path) | dict(arrays), path, header)


DAMAGE = {
    "cannot be read": lambda path: path.unlink(),
    "truncated": lambda path: path.write_bytes(path.read_bytes()[:-9]),
    "not from a Trainer's save_adapter": lambda path: save_file({"w": np.zeros(2)}, path),
    "of format 2": lambda path: rewritten(path, anydnn_adapter_format="2"),
    "corrupt": lambda path: rewritten(path, {"left/w1": np.zeros((4, 2), "f")}),
    "not an adapter": lambda path: rewritten(path, {"graph": np.zeros(9, np.uint8)}),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_damaged_file_is_named(message, tmp_path):
    tuned(perceptron(), path := tmp_path / "adapter", batch_of(4), lora=2)
    DAMAGE[message](path)
    with pytest.raises(anydnn.Error, match=f"adapter.* {message}"):
        load(perceptron(), "reference", adapter=path)


def test_alpha_scales_the_adapters_product(device):
    model, batch = load(perceptron(), device), batch_of(6)
    start, trainer = model.weights, Trainer(model, optimizer=SGD(1.0), lora=2, lora_alpha=6)
    left = model.read(trainer.weights[0]).astype(np.float64)
    trainer.step(*batch)
    wanted = start["w1"] - 9 * left @ left.T @ perceptron_gradients(start, *batch)[1]["w1"]
    merged_on_the_device = model(batch[0])
    assert (
        error(merged_on_the_device, load(perceptron(**model.weights), "reference")(batch[0])) < 1e-5
    )
    assert error(model.read("w1"), wanted) < 1e-5


@pytest.mark.parametrize("form", ["floats", "4 bits"])
def test_dropout_acts_on_the_adapters_input_in_steps_alone(form, tmp_path):
    """With one sample, a dropped feature gives a row of zeros in the first factor's gradient."""
    source = four_bits(tmp_path) if form == "4 bits" else quantised_models.layers()
    model, x = load(source, "reference"), np.zeros((1, 6, 96), "f")
    x[0, 0] = 1
    plain = model(x).sum()
    options = {"lora": 2, "lora_dropout": 0.5, "trainable": "w1*"}
    trainer = Trainer(model, lambda outputs, _: ops.sum(outputs["y"]), SGD(0.01), **options)
    assert float(trainer.step(x)) == pytest.approx(plain, 1e-5)
    before = model.read(trainer.weights[0])
    assert trainer.evaluate([(x, None)])["loss"] == pytest.approx(model(x).sum(), 1e-5)
    trainer.step(x)
    assert 30 < (model.read(trainer.weights[0]) == before).all(1).sum() < 66


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lora_alpha": 4}, "need lora"),
        ({"lora": 2, "lora_alpha": 0}, "above 0"),
        ({"lora": 2, "lora_dropout": 1}, "below 1"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(anydnn.InputError, match=message):
        Trainer(load(perceptron(), "reference"), **options)


def test_a_process_s_first_load_takes_an_adapter(tmp_path):
    source, adapter = tmp_path / "model.onnx", tmp_path / "adapter.safetensors"
    onnx.save(quantised_models.layers(), source)
    wanted = tuned(source, adapter, (X, LABELS), lora=1)(np.ones_like(X)).sum()
    script = (
        "import sys, anydnn, numpy\n"
        "model = anydnn.load(sys.argv[1], device='reference', adapter=sys.argv[2])\n"
        f"print(model(numpy.ones({X.shape})).sum())"
    )
    printed = subprocess.check_output([sys.executable, "-c", script, source, adapter])
    assert np.float32(printed.decode()) == wanted
