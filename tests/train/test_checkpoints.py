"""Checkpoints: exact resumption, old and new formats, and files that do not fit."""

import sys

import numpy as np
import pytest
from onnx import numpy_helper
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import anydnn
from anydnn import SGD, Adam, Trainer
from anydnn.train import schedules
from tests.support import FIXTURES, quantised_models
from tests.support.mpi import mpiexec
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


def adapted(form, folder, change=0.0, **options):
    proto = quantised_models.layers()
    weights = proto.graph.initializer[0]
    weights.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(weights) + change, weights.name))
    if form != "floats":
        proto = quantised_models.quantised(proto, form, folder / "model.onnx", None)
    return Trainer(load(proto, "reference"), lora=1, **options)


@pytest.mark.parametrize("form", ["floats", "dynamic"])
def test_a_checkpoint_holds_only_what_changed(form, tmp_path):
    batch, path = batch_of(4, (6, 96)), tmp_path / "run.safetensors"
    trainer, resumed = adapted(form, tmp_path), adapted(form, tmp_path)
    trainer.step(*batch)
    trainer.save(path)
    learning = sum(trainer.model.read(name).size for name in trainer.weights)
    assert 3 * learning < sum(x.size for x in load_file(path).values()) < 3 * learning + 10
    resumed.model.write("b1", np.zeros(80))
    resumed.restore(path)
    assert float(resumed.step(*batch)) == float(trainer.step(*batch))
    assert_weights(resumed.model.weights, trainer.model.weights, 0)
    with pytest.raises(anydnn.InputError, match=r"another model.*w1.* differs\. Load the file"):
        adapted(form, tmp_path, change=0.01).restore(path)
    with pytest.raises(anydnn.InputError, match="lora_alpha over lora was 1, not 2"):
        adapted(form, tmp_path, lora_alpha=2).restore(path)


def test_a_frozen_weight_that_was_overwritten_is_kept(tmp_path):
    trainer, resumed = adapted("floats", tmp_path), adapted("floats", tmp_path)
    for name in ("b1", "w2"):
        trainer.model.write(name, trainer.model.read(name) * 2)
    trainer.save(tmp_path / "run.safetensors")
    resumed.restore(tmp_path / "run.safetensors")
    assert_weights(resumed.model.weights, trainer.model.weights, 0)


ON_EACH_RANK = """
import sys, numpy, anydnn
from tests.support.train_helpers import batch_of

ranks, (x, labels) = anydnn.train.Ranks.world(), batch_of(4, (6, 96))
made = lambda: anydnn.Trainer(anydnn.load(sys.argv[1], device="reference"), lora=1)
first, second = made(), made()
first.step(ranks.share(x), ranks.share(labels))
first.save(sys.argv[1] + ".checkpoint")
second.restore(sys.argv[1] + ".checkpoint")
second.step(ranks.share(x), ranks.share(labels))
second.save_adapter(sys.argv[1] + ".adapter")
"""


def test_ranks_resume_adapters_beside_quantised_weights(tmp_path):
    alone, path = adapted("4 bits", tmp_path), tmp_path / "model.onnx"
    done = mpiexec(2, sys.executable, "-c", ON_EACH_RANK, path)
    assert done.returncode == 0, done.stderr
    for _ in range(2):
        alone.step(*batch_of(4, (6, 96)))
    assert "model/b1" not in load_file(f"{path}.checkpoint")
    assert_weights(load(path, "reference", adapter=f"{path}.adapter").weights, alone.model.weights)


DAMAGE = {
    "of format 3": lambda path: save_file({}, path, {"anydnn_checkpoint_format": "3"}),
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
