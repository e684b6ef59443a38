"""Checkpoints: exact resumption, old and new formats, and files that do not fit."""

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import anydnn
from anydnn import SGD, Adam, Trainer
from anydnn.train import schedules
from tests.support import FIXTURES
from tests.support.onnx_helpers import parse
from tests.support.train_helpers import assert_weights, batch_of, convnet, draws, load, perceptron

FORMAT_1 = FIXTURES / "checkpoint-format-1.safetensors"
BATCHES = [batch_of(size, (3, 6, 5), seed) for seed, size in enumerate((4, 4, 3))]


class Stop(Exception):
    pass


@pytest.mark.parametrize(
    "options",
    [{}, {"accumulate": 2}, {"lora": 2}, {"precision": "float16", "clip_norm": 1.0}],
    ids=str,
)
@pytest.mark.parametrize("stop", [(0, 1), (0, 3), (1, 2)], ids=str)
def test_a_resumed_fit_is_the_same_bit_for_bit(options, stop, device, tmp_path):
    def trainer():
        model = load(convnet(), device if stop == (0, 1) and "lora" in options else "reference")
        return Trainer(model, optimizer=Adam(schedules.cosine(0.05, 6)), **options)

    def save_and_stop(progress):
        if (progress.epoch, progress.batch) == stop:
            stopped.save(tmp_path / "run.safetensors")
            raise Stop

    whole, stopped, resumed = trainer(), trainer(), trainer()
    with pytest.raises(Stop):
        stopped.fit(BATCHES, 2, on_batch=save_and_stop)
    resumed.restore(tmp_path / "run.safetensors")
    assert resumed.fit(BATCHES, 2) == whole.fit(BATCHES, 2)
    assert_weights(resumed.model.weights, whole.model.weights, 0)


def test_restoring_rewinds_a_trainer_on_opencl(device, tmp_path):
    trainer = Trainer(load(convnet(), device), optimizer=SGD(0.1, 0.9))
    batches = [batch_of(8, (3, 6, 5), seed) for seed in range(2)]
    trainer.fit(batches)
    trainer.save(tmp_path / "run.safetensors")
    trainer.fit(batches)
    wanted = trainer.model.weights
    trainer.restore(tmp_path / "run.safetensors")
    trainer.fit(batches)
    assert_weights(trainer.model.weights, wanted, 0)


DAMAGE = {
    "of format 2": lambda path: save_file({}, path, {"anydnn_checkpoint_format": "2"}),
    "not a Trainer's checkpoint": lambda path: save_file({"w": np.zeros(2)}, path),
    "truncated": lambda path: path.write_bytes(FORMAT_1.read_bytes()[:-9]),
    "cannot be read": lambda path: None,
    "lacks 'trainer/adam m/w1'": lambda path: Trainer(
        load(perceptron(), "reference"), optimizer=SGD()
    ).save(path),
    r"its 'model/b2' is float32 \(1, 3\)": lambda path: Trainer(
        load(perceptron(b2=np.ones((1, 3), "f")), "reference")
    ).save(path),
}


@pytest.mark.parametrize(("message", "write"), DAMAGE.items(), ids=DAMAGE)
def test_a_file_that_does_not_fit_changes_nothing(message, write, tmp_path):
    trainer = Trainer(load(perceptron(), "reference"))
    trainer.step(*batch_of(6))
    before = trainer.model.weights
    write(tmp_path / "run.safetensors")
    with pytest.raises(anydnn.Error, match=message):
        trainer.restore(tmp_path / "run.safetensors")
    assert_weights(trainer.model.weights, before, 0)


def test_weights_that_are_not_finite_spare_the_last_checkpoint(tmp_path):
    trainer, path = Trainer(load(perceptron(), "reference")), tmp_path / "run.safetensors"
    trainer.save(path)
    contents = path.read_bytes()
    trainer.model.write("b2", np.full(3, np.nan))
    with pytest.raises(anydnn.InputError, match="'b2' is not finite"):
        trainer.save(path)
    assert (path.read_bytes(), list(tmp_path.iterdir())) == (contents, [path])


@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_checkpoint_from_when_other_tensors_learned_still_opens(accumulate, tmp_path):
    def trainer(**options):
        graph = """g (float[N, 5] x) => (float[N, 3] y) {
            p = Gemm(x, w, b)  h = Tanh(p)  y = Add(h, grid)
        }"""
        weights = {"w": draws()(5, 3), "b": draws()(3), "grid": np.arange(3, dtype="f")}
        return Trainer(load(parse(graph, **weights), "reference"), accumulate=accumulate, **options)

    earlier, path = trainer(trainable=["w", "grid"]), tmp_path / "run.safetensors"
    for _ in range(3):
        earlier.step(*batch_of(6))
    earlier.save(path)
    with pytest.raises(anydnn.InputError, match="choice of weights"):
        trainer().restore(path)
    with safe_open(path, "numpy") as file:
        notes = {key: file.metadata()[key] for key in ("anydnn_checkpoint_format", "progress")}
    save_file(load_file(path), path, notes)
    (restored := trainer()).restore(path)
    assert restored.weights == ["w", "b"]
    assert_weights(restored.model.weights, earlier.model.weights, 0)
    assert float(restored.step(*batch_of(6))) == float(earlier.step(*batch_of(6)))
