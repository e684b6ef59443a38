"""The model is the one owner of its weights, whoever changes them."""

import gc

import numpy as np
import pytest

import anydnn
from anydnn import SGD, Trainer
from tests.support.onnx_helpers import ints, parse
from tests.support.train_helpers import (
    assert_saved_file_agrees,
    assert_weights,
    batch_of,
    draws,
    load,
    perceptron,
    perceptron_gradients,
)

BATCH, WRITTEN = batch_of(6), draws(7)(5, 7)


def first_steps(count):
    return SGD(lambda step: 0.5 * (step < count))


def assert_loss_is_the_models(trainer):
    wanted = perceptron_gradients(trainer.model.weights, *BATCH)[0]
    assert trainer.evaluate([BATCH])["loss"] == pytest.approx(wanted, 1e-5)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("lora", "batch"), [(None, "N"), (2, "N"), (2, 1)])
@pytest.mark.parametrize("before", [0, 2])
def test_a_write_outlasts_a_step(lora, batch, before, device, tmp_path):
    model = load(perceptron(batch), device)
    trainer = Trainer(model, optimizer=first_steps(before), lora=lora)
    for _ in range(before):
        trainer.step(*BATCH)
    model.write("w1", WRITTEN)
    wanted = perceptron_gradients(model.weights, *BATCH)[0]
    assert float(trainer.step(*BATCH)) == pytest.approx(wanted, 1e-5)
    np.testing.assert_array_equal(model.read("w1"), WRITTEN)
    assert_saved_file_agrees(model, tmp_path / "tuned.onnx", {"x": BATCH[0][:1]})


def test_writing_what_was_read_changes_nothing(device):
    models = [load(perceptron(), device) for _ in range(2)]
    for model, writes in zip(models, (True, False), strict=True):
        trainer = Trainer(model, optimizer=SGD(0.5), lora=2)
        for _ in range(3):
            trainer.step(*BATCH)
            if writes:
                model.write("w1", model.read("w1"))
    assert_weights(models[0].weights, models[1].weights, 0)


def test_a_write_outlasts_a_flush_and_a_checkpoint(device, tmp_path):
    model, path = load(perceptron(), device), tmp_path / "run.safetensors"
    trainer = Trainer(model, optimizer=first_steps(1), lora=2, accumulate=2)
    for _ in range(3):
        trainer.step(*BATCH)
    model.write("w1", WRITTEN)
    trainer.flush()
    trainer.save(path)
    saved = model.weights
    np.testing.assert_array_equal(saved["w1"], WRITTEN)
    for name in ("w1", "w2", "b1"):
        model.write(name, np.zeros_like(saved[name]))
    trainer.step(*BATCH)
    model.write(trainer.weights[1], WRITTEN[:2])
    model.write("w1", -WRITTEN)
    trainer.restore(path)
    assert_weights(model.weights, saved, 1e-6)
    model.write("w1", 2 * WRITTEN)
    assert_loss_is_the_models(trainer)


def test_a_refused_write_changes_nothing(device):
    model = load(perceptron(), device)
    trainer = Trainer(model, optimizer=SGD(0.5), lora=2)
    trainer.step(*BATCH)
    with pytest.raises(anydnn.InputError, match="has the shape"):
        model.write("w1", WRITTEN.T)
    assert_loss_is_the_models(trainer)


def test_a_write_to_an_adapter_reaches_the_model(device):
    model = load(perceptron(), device)
    trainer, start = Trainer(model, lora=2), model.read("w1")
    left, right = trainer.weights[:2]
    model.write(right, WRITTEN[:2])
    np.testing.assert_allclose(model.read("w1"), start + model.read(left) @ WRITTEN[:2], 1e-6)


@pytest.mark.parametrize("other", [{}, {"lora": 3}, {"trainable": "b1"}], ids=str)
def test_two_trainers_keep_each_others_work(other, device):
    model = load(perceptron(), device)
    first, second = (Trainer(model, optimizer=first_steps(2), **o) for o in ({"lora": 2}, other))
    for trainer in (first, second, first, second):
        wanted = perceptron_gradients(model.weights, *BATCH)[0]
        assert float(trainer.step(*BATCH)) == pytest.approx(wanted, 1e-5)
    trained = model.weights
    assert_loss_is_the_models(first)
    for trainer in (first, second):
        trainer.step(*BATCH)
        assert_weights(model.weights, trained, 1e-6)


def test_a_trainer_that_was_written_to_is_still_freed(device):
    model = load(perceptron(), device)
    trainer = Trainer(model, lora=2)
    trainer.step(*BATCH)
    for name in ("w1", "w2"):
        model.write(name, model.read(name))
    del trainer
    gc.collect()
    assert not [name for name in model.store.names if name.startswith("trainer")]


def test_a_new_head_keeps_what_adapters_learned(device):
    model = load(perceptron(), device)
    Trainer(model, optimizer=SGD(1.0), lora=2).step(*BATCH)
    twin = load(perceptron(), device)
    Trainer(twin, optimizer=SGD(1.0), lora=2).step(*BATCH)
    model.replace_head(4)
    np.testing.assert_allclose(model.read("w1"), twin.read("w1"), 1e-5, 1e-6)
    assert (model.read("w1") != load(perceptron(), device).read("w1")).any()


def tied(device):
    graph = "g (int64[N] ids) => (float[N, 11] y) { h = Gather(table, ids)  y = MatMul(h, head) }"
    table = draws()(11, 6)
    return load(parse(graph, table=table, head=table.T.copy()), device)


@pytest.mark.parametrize("name", ["table", "head"])
def test_a_write_to_a_tied_weight_reaches_both(name, device):
    model, ids, table = tied(device), ints(3, 7, 3), draws(3)(11, 6)
    trainer = Trainer(model, optimizer=first_steps(1))
    trainer.step(ids, ids)
    model.write(name, table if name == "table" else table.T)
    np.testing.assert_allclose(model(ids), table[ids] @ table.T, 1e-5, 1e-5)
    trainer.step(ids, ids)
    assert_weights(model.weights, {"table": table, "head": table.T}, 0)


def test_a_trainer_does_not_tie_again_what_another_moved_apart(device):
    model, ids = tied(device), ints(3, 7, 3)
    both = Trainer(model)
    Trainer(model, trainable="head").step(ids, ids)
    with pytest.raises(anydnn.InputError, match="untied"):
        both.step(ids, ids)
    assert (model.read("head") != model.read("table").T).any()
