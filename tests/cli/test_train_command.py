"""`anydnn train`, alone and under mpiexec."""

import json
import signal
import subprocess
import sys
import time
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import onnx
import pytest
from PIL import Image

from anydnn.cli import main
from tests.support.mpi import mpiexec
from tests.support.onnx_helpers import by_onnxruntime
from tests.support.train_helpers import assert_weights, batch_of, convnet, load

TRAIN = ["train", "model.onnx"]
COMMAND = [sys.executable, "-m", "anydnn", *TRAIN]
CHECKPOINT = Path("tuned.onnx.checkpoint.safetensors")


@pytest.fixture(autouse=True)
def files(device, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(convnet(), "model.onnx")
    x, labels = batch_of(21, (3, 6, 5))
    np.savez("data.npz", x=x, labels=labels)


def train(*arguments):
    with pytest.raises(SystemExit) as exit:
        main([*TRAIN, *arguments])
    return exit.value.code


def write_photos():
    random = np.random.default_rng(0)
    for name, colour in {"blå [b]": (0, 0, 200), "red": (200, 0, 0)}.items():
        Path("photos", name).mkdir(parents=True)
        Path("photos", name, "._hidden.png").write_text("no image")
        Path("photos", name, "notes.txt").write_text("no image")
        for number in range(10):
            pixels = (random.integers(50, size=(12, 10, 3)) + colour).astype(np.uint8)
            Image.fromarray(pixels).save(f"photos/{name}/{number}.{'PNG' if number % 2 else 'jpg'}")


def test_a_folder_of_images_gives_a_file_that_says_how_to_use_it(capsys):
    write_photos()
    assert train("photos", "-o", "tuned.onnx", "--lr", "0.05", "--epochs", "20", "--json") == 0
    report = json.loads(capsys.readouterr().out)
    assert (len(report["history"]), report["history"][-1]["validation_accuracy"]) == (20, 1)
    notes = {note.key: json.loads(note.value) for note in onnx.load("tuned.onnx").metadata_props}
    how = notes["preprocessing"]
    for name in ("red", "blå [b]"):
        pixels = np.asarray(
            Image.open(f"photos/{name}/1.PNG").resize((how["width"], how["height"]))
        )
        x = ((pixels / 255 - how["mean"]) / how["std"]).transpose(2, 0, 1)[None].astype("f")
        assert notes["labels"][by_onnxruntime("tuned.onnx", {"x": x})[0].argmax()] == name
    assert len(ElementTree.parse(report["curves"]).findall(".//{*}polyline")) == 3
    assert not CHECKPOINT.exists()


def test_the_rate_is_lower_where_batch_norm_does_not_act(capsys):
    for batch_norm, rate in {"train": 0.001, "frozen": 0.0001}.items():
        assert train("data.npz", "-o", "tuned.onnx", "--batch-norm", batch_norm) == 0
        assert f"at a rate of {rate}," in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["photos/red"], "two or more classes"),
        (["photos", "--image-size", "32"], "takes images of 6 x 5"),
        (["missing.npz"], "it does not exist"),
        (["unlabelled.npz"], "but it holds ['x']"),
        (["data.npz", "--validation", "1"], "below 1"),
        (["data.npz", "-o", "missing/tuned.onnx"], "cannot be written"),
        (["data.npz", "--optimizer", "sgd", "--lr", "1e38"], "not finite"),
    ],
)
def test_bad_data_is_named(arguments, message, capsys):
    write_photos()
    np.savez("unlabelled.npz", x=np.zeros(3))
    assert train("-o", "tuned.onnx", *arguments) == 1
    assert message in capsys.readouterr().err
    assert not Path("tuned.onnx").exists()


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL], ids=["interrupted", "killed"])
def test_a_stopped_run_resumes_to_the_same_bytes(stop, capsys):
    recipe = ["data.npz", "--epochs", "100", "--batch-size", "4"]
    arguments = [
        *recipe,
        "-o",
        "tuned.onnx",
        "--checkpoint-seconds",
        "0" if stop == signal.SIGKILL else "999",
    ]
    with subprocess.Popen([*COMMAND, *arguments], stderr=subprocess.PIPE) as process:
        while not CHECKPOINT.exists() and process.poll() is None:
            time.sleep(0.002)
        process.send_signal(stop)
        errors = process.communicate()[1].decode()
    assert (process.returncode, "--resume" in errors) == (
        (-signal.SIGINT, True) if stop == signal.SIGINT else (-9, False)
    )
    assert train(*arguments) == train(*arguments, "--resume", "--lr", "0.5") == 1
    assert "whose lr was 0.001, not 0.5" in capsys.readouterr().err
    assert train(*arguments, "--resume") == train(*recipe, "-o", "whole.onnx") == 0
    assert "Resuming after" in capsys.readouterr().err
    assert Path("tuned.onnx").read_bytes() == Path("whole.onnx").read_bytes()


@pytest.mark.parametrize("ranks", [2, 4])
def test_ranks_give_the_weights_of_one(ranks, capsys):
    """The last batch has 3 samples, and so leaves one of four ranks with none."""
    recipe = ["data.npz", "--optimizer", "sgd", "--lr", "0.1", "--batch-norm", "frozen", "--json"]
    recipe += ["--batch-size", "5", "--epochs", "2"]
    done = mpiexec(ranks, *COMMAND, *recipe, "-o", "shared.onnx")
    assert done.returncode == 0, done.stderr
    assert train(*recipe, "-o", "alone.onnx") == 0
    assert_weights(
        load("shared.onnx", "reference").weights, load("alone.onnx", "reference").weights
    )
    alone, shared = (
        json.loads(text)["history"][-1] for text in (capsys.readouterr().out, done.stdout)
    )
    assert shared == pytest.approx(alone, 1e-5)


def test_a_failing_rank_ends_the_job():
    x, labels = batch_of(8, (3, 6, 5))
    x[3] = np.nan
    np.savez("data.npz", x=x, labels=labels)
    done = mpiexec(2, *COMMAND, "data.npz", "--validation", "0", "-o", "tuned.onnx")
    assert done.returncode != 0
    assert "the loss is not finite" in done.stderr
    assert not Path("tuned.onnx").exists()
