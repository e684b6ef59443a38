"""`anydnn evaluate`, on models that give their inputs back, and what the targets choose."""

import json
import sys

import numpy as np
import onnx
import pytest

from tests.support.mpi import mpiexec
from tests.support.onnx_helpers import by_onnxruntime, parse
from tests.support.train_helpers import cross_entropy, draws, perceptron

pytestmark = pytest.mark.usefixtures("command")


def save(x, labels, end="Identity", batch="n", **metadata):
    shape = ", ".join(map(str, (batch, *np.shape(x)[1:])))
    model = parse(f"g (float[{shape}] x) => (float[{shape}] y) {{ y = {end}(x) }}")
    onnx.helper.set_model_props(model, metadata)
    onnx.save(model, "model.onnx")
    np.savez("data.npz", x=np.asarray(x, "f"), labels=np.asarray(labels))


@pytest.fixture
def report(command):
    def report(*arguments, **keywords):
        save(*arguments, **keywords)
        status, printed, errors = command("evaluate model.onnx data.npz --batch-size 3 --json")
        assert status == 0, errors
        return json.loads(printed)

    return report


PREDICTED, TRUE = np.eye(4)[[0, 0, 1, 1, 1, 2, 0]], np.array([0, 0, 0, 1, 1, 1, 1])
NAMES = ["dog", "cat", "[b]at", "unseen"]


@pytest.mark.parametrize("batch", ["n", 1, 2])
@pytest.mark.parametrize("labels", [TRUE, np.array(NAMES)[TRUE], np.eye(4)[TRUE], TRUE[:, None]])
def test_classes_give_accuracy_by_class_and_a_confusion_matrix(report, labels, batch):
    found = report(PREDICTED, labels, batch=batch, names=repr(NAMES))
    assert (found["accuracy"], found["confusion"]) == (4 / 7, [[2, 1, 0], [1, 2, 1], [0, 0, 0]])
    assert [tuple(row.values()) for row in found["classes"]] == [
        ("dog", 3, 2 / 3, 2 / 3),
        ("cat", 4, 2 / 4, 2 / 3),
        ("[b]at", 0, None, 0),
    ]


def test_the_matrix_is_printed_or_else_the_commonest_mistakes(command):
    save(PREDICTED, TRUE, names=repr(NAMES))
    lines = [line.split() for line in command("evaluate model.onnx data.npz")[1].splitlines()]
    assert ["accuracy", "0.5714"] in lines
    assert lines[-3:] == [["dog", "2", "1", "0"], ["cat", "1", "2", "1"], ["[b]at", "0", "0", "0"]]
    save(np.eye(30)[[*range(30), 7, 7, 2]], [*range(30), 25, 25, 3])
    lines = [line.split() for line in command("evaluate model.onnx data.npz")[1].splitlines()]
    assert lines[-2:] == [["25", "7", "2"], ["3", "2", "1"]]


@pytest.mark.peers
def test_ranks_share_the_samples(report):
    alone = report(PREDICTED, TRUE)
    line = ["evaluate", "model.onnx", "data.npz", "--batch-size", "3", "--json"]
    done = mpiexec(2, sys.executable, "-m", "anydnn", *line)
    assert json.loads(done.stdout) == alone


@pytest.mark.parametrize("end", ["Identity", "Sigmoid"])
def test_several_labels_give_precision_and_recall(report, end):
    found = report([[0.2, -1], [1, 1], [-0.2, 1], [1, -1]], [[1, 0], [1, 1], [1, 1], [0, 0]], end)
    assert (found["accuracy"], found["micro_f1"]) == (2 / 4, 8 / 10)
    assert [tuple(row.values())[1:] for row in found["labels"]] == [
        (3, 2 / 3, 2 / 3, 2 / 3),
        (2, 1, 1, 1),
    ]


def test_numbers_give_their_error(report):
    found = report([[1], [2], [6], [4]], [1.0, 3.0, 3.0, 5.0])
    measures = [found[k] for k in ("mean_absolute_error", "root_mean_squared_error", "r_squared")]
    assert measures == pytest.approx([5 / 4, (11 / 4) ** 0.5, 1 - 11 / 8])


def test_masks_give_the_overlap_without_the_ignored_pixels(report):
    scores = np.moveaxis(np.eye(3)[[[[0, 0], [1, 1]], [[2, 1], [1, 0]]]], -1, 1)
    found = report(scores, np.array([[[0, 1], [1, 1]], [[255, 1], [0, 0]]], np.uint8))
    assert (found["accuracy"], found["confusion"]) == (5 / 7, [[2, 1], [1, 3]])
    assert found["mean_iou"] == pytest.approx((2 / 4 + 3 / 5) / 2)


@pytest.mark.parametrize(
    ("x", "labels", "message"),
    [
        (PREDICTED, TRUE + 3, "the label 4 is none of the model's 4 classes"),
        (PREDICTED, ["fox"] * 7, "no class 'fox'"),
        (PREDICTED, TRUE / 3, "gives (4,) for each sample, but the targets are ()"),
        (PREDICTED * np.nan, TRUE, "not finite"),
    ],
)
def test_data_that_does_not_fit_is_refused(command, x, labels, message):
    save(x, labels, names=repr(NAMES))
    status, _, errors = command("evaluate model.onnx data.npz")
    assert (status, message in errors) == (1, True), errors


@pytest.mark.parametrize(
    ("labels", "options", "message"),
    [
        ([0.5, np.nan, 1], "", "data.npz, row 1 (from 0), has the target nan"),
        ([0, 1, -1], "", "row 2 (from 0), has the target -1"),
        ([0, 3, 1], "--keep-head", "row 1 (from 0), has the target 3, but the head has 3"),
        ([0, 1.5, 1], "--loss cross_entropy", "row 1 (from 0), has the target 1.5"),
        ([0, 1, 2], "--loss binary_cross_entropy", "row 2 (from 0), has the target 2"),
        ([[1, 0], [1, 1], [0, 1]], "--loss cross_entropy", "row 1 (from 0), has the target [1 1]"),
        ([0, 1, 2], "--validation 0 --patience 1", "--patience needs samples to validate on"),
        ([0, 1, 2], "--augment flip", "--augment is not for an .npz file"),
    ],
)
def test_a_bad_target_is_named_before_training(command, labels, options, message):
    onnx.save(perceptron(), "model.onnx")
    np.savez("data.npz", x=draws()(3, 5), labels=labels)
    status, _, errors = command(f"train model.onnx data.npz -o tuned.onnx {options}")
    assert (status, message in errors, "Training" in errors) == (1, True, False), errors


@pytest.mark.parametrize("shape", ["[n, t, 3]", "[]"], ids=["declared", "undeclared"])
def test_tokens_keep_a_head_of_more_classes_than_they_have(command, shape):
    x, labels, w = draws()(4, 6, 5), np.tile([0, 1, -100], (4, 2)), draws(1)(5, 3)
    onnx.save(
        parse(f"g (float[n, t, 5] x) => (float{shape} y) {{ y = MatMul(x, w) }}", w=w), "m.onnx"
    )
    np.savez("data.npz", x=x, labels=labels)
    printed = command("train m.onnx data.npz -o tuned.onnx --validation 0 --epochs 1 --json")[1]
    assert json.loads(printed)["history"][0]["loss"] == pytest.approx(cross_entropy(x @ w, labels))


def test_the_saved_epoch_is_the_best_and_each_is_printed_once(command):
    """Its targets are far from 0, and too noisy to go on learning from."""
    onnx.save(perceptron(end="Softmax(z)"), "model.onnx")
    for name, noise in {"data": draws(1), "other": draws(2)}.items():
        x = noise(16, 5)
        np.savez(name, x=x, y=(y := 5000 + 300 * x[:, 0] + 200 * noise(16)))
    status, printed, errors = command(
        "train model.onnx data.npz -o tuned.onnx --validation other.npz --lr 0.1 --epochs 99 "
        "--patience 4"
    )
    *epochs, stopped, saved = printed.splitlines()
    losses = [float(line.split()[-1]) for line in epochs]
    assert [line.split(",")[0] for line in epochs] == [f"epoch {n + 1}" for n in range(len(epochs))]
    assert (status, "epoch" in errors, np.argmin(losses) + 5) == (0, False, len(epochs))
    assert saved.startswith(f"Saved epoch {len(epochs) - 4} ") and stopped.startswith("Stopped")
    squared = np.mean((by_onnxruntime("tuned.onnx", {"x": x})[0][:, 0] - y) ** 2)
    assert squared / np.var([np.load("data.npz")["y"], y]) == pytest.approx(min(losses), 1e-3)
    found = json.loads(command("evaluate tuned.onnx other.npz --json")[1])
    assert found["root_mean_squared_error"] == pytest.approx(squared**0.5, 1e-4)
