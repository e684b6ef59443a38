"""`anydnn train`, `evaluate` and `run --text` on tables, with an encoder of single letters."""

import csv
import json
import re
import shutil
import subprocess
import sys
import tracemalloc
from itertools import chain
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import tokenizers

import anydnn
from anydnn.train.tasks.job import Job
from anydnn.train.tasks.kinds import task_for
from anydnn.train.tasks.task import Request
from tests.support.mpi import mpiexec
from tests.support.toy_decoders import write_encoder

TRAIN = "train encoder/model.onnx a.csv -o tuned.onnx --lr 0.1 --epochs 8 --batch-size 8"
WITH_STATUS = """
import anydnn.cli, atexit
atexit.register(lambda: print(open("/proc/self/status").read()))
anydnn.cli.main()
"""  # getrusage would count the parent's peak too.
LABELS = {
    "class": lambda text: "Apple" if "a" in text else "Berry",
    "several": lambda text: "|".join(sorted({*text} & {*"ab"})),
    "number": lambda text: f"{5000.5 + 900 * text.count('a') / len(text):.1f}".replace(".", ","),
}


def write_table(name, label, rows=99, seed=0, header=("text", "label")):
    random = np.random.default_rng(seed)
    letters = ["ax", "bx", "ab"] if label is LABELS["several"] else ["ax", "bx"]
    texts = [(letters[n % len(letters)] * 9)[: random.integers(2, 18)] for n in range(rows)]
    with Path(name).open("w", newline="") as file:
        csv.writer(file, delimiter=";").writerows([header, *((x, label(x)) for x in texts)])
    return texts


@pytest.fixture(autouse=True)
def encoder(command):
    write_encoder(Path("encoder"), "float[b, t, 8] states", "states = Tanh(x)")
    write_table("a.csv", LABELS["class"])


def in_onnxruntime(texts):
    """With nothing but the tuned file, and in one batch with noise for padding."""
    session = onnxruntime.InferenceSession("tuned.onnx")
    metadata = session.get_modelmeta().custom_metadata_map
    tokenizer = tokenizers.Tokenizer.from_str(metadata["tokenizer.json"])
    tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
    tokens = np.random.default_rng(0).integers(0, 200, (len(texts), 40))
    mask = np.zeros(tokens.shape, np.int32)
    for row, text in enumerate(texts):
        own = tokenizer.encode(text).ids
        tokens[row, : len(own)], mask[row, : len(own)] = own, 1
    logits = session.run(None, {"input_ids": tokens, "attention_mask": mask})[0]
    return logits, json.loads(metadata["labels"])


def tuned(command, kind, options=""):
    """Trains, and gives other texts, the records of `run` for them, and `evaluate`'s report."""
    header = "Words", "Answer"
    write_table("a.csv", LABELS[kind], header=header)
    status, _, errors = command(f"{TRAIN} --text-column words --label-column answer {options}")
    assert status == 0, errors
    shutil.rmtree("encoder")
    texts = write_table("test.csv", LABELS[kind], 11, seed=1, header=header)
    printed = command("run tuned.onnx --json " + " ".join(f"--text {x}" for x in texts))[1]
    report = json.loads(command("evaluate tuned.onnx test.csv --json")[1])
    return texts, json.loads(printed)["texts"], report


def probabilities(records, names):
    found = ({x["label"]: x["probability"] for x in record["classes"]} for record in records)
    return [[own[name] for name in names] for own in found]


def test_classes_of_texts_that_are_cut(command):
    texts, records, report = tuned(command, "class", "--max-tokens 5")
    logits, names = in_onnxruntime(texts)
    assert [names[n] for n in logits.argmax(1)] == list(map(LABELS["class"], texts))
    expected = np.exp(logits) / np.exp(logits).sum(1, keepdims=True)
    np.testing.assert_allclose(probabilities(records, names), expected, 1e-4)
    assert (report["accuracy"], report["confusion"]) == (1, [[6, 0], [0, 5]])
    np.testing.assert_array_equal(*in_onnxruntime(["axaxa", "axaxabbbb"])[0])
    Path("test.csv").write_text("words,answer\nbx,berry\nax,cherry\n")
    assert "test.csv, line 3: 'cherry' is not among" in command("evaluate tuned.onnx test.csv")[2]


def test_several_labels(command):
    texts, records, report = tuned(command, "several")
    logits, names = in_onnxruntime(texts)
    assert (logits > 0).tolist() == [[name in text for name in names] for text in texts]
    np.testing.assert_allclose(probabilities(records, names), 1 / (1 + np.exp(-logits)), 1e-4)
    assert (names, report["micro_f1"]) == (["a", "b"], 1)


def test_a_number_far_from_zero(command):
    texts, records, report = tuned(command, "number")
    numbers = in_onnxruntime(texts)[0][:, 0]
    errors = numbers - [float(LABELS["number"](x).replace(",", ".")) for x in texts]
    assert abs(errors).max() < 50
    np.testing.assert_allclose([x["numbers"]["Answer"] for x in records], numbers, 1e-5)
    assert report["mean_absolute_error"] == pytest.approx(abs(errors).mean(), abs=0.01)


def test_two_programs_serve_and_a_stopped_run_resumes(command, device):
    def job(output):
        request = Request("encoder", Path("a.csv"), loading={"device": device})
        return Job(task_for(request), {"lr": 0.1, "epochs": 8, "batch_size": 8}, Path(output))

    def stop(progress):
        if (progress.epoch, progress.batch) == (2, 5):
            raise KeyboardInterrupt

    (whole := job("whole.onnx")).run(60, lambda _: None)  # Its last batch is one text.
    assert (len(whole.training) % 8, whole.trainer.stats.compilations) == (1, 2)
    with pytest.raises(KeyboardInterrupt):
        job("tuned.onnx").run(0, stop)
    saved = Path("a.csv").read_text()
    Path("a.csv").write_text(saved.replace("axax;", "axay;"))
    assert "because the samples" in command(f"{TRAIN} --resume")[2]
    Path("a.csv").write_text(saved)
    assert "Resuming after 2 epochs and 4 batches" in command(f"{TRAIN} --resume")[2]
    assert Path("tuned.onnx").read_bytes() == Path("whole.onnx").read_bytes()


@pytest.mark.peers
def test_ranks_give_the_weights_of_one(command):
    """The last batch leaves one rank with no text."""
    line = f"{TRAIN} --optimizer sgd --epochs 2 --validation test.csv"
    write_table("a.csv", LABELS["class"], 17)
    write_table("test.csv", LABELS["class"], 9, seed=1)
    done = mpiexec(2, sys.executable, "-m", "anydnn", *line.split(), "-o", "shared.onnx")
    assert (done.returncode, command(line)[0]) == (0, 0), done.stderr
    shared, alone = (anydnn.load(f"{x}.onnx", device="reference") for x in ("shared", "tuned"))
    for name, weight in alone.weights.items():
        np.testing.assert_allclose(shared.weights[name], weight, 1e-4, 1e-6)


def test_quantised_layers_get_adapters_unasked(command):
    lines = """
        stored = Constant<value = int8[8, 2] {1, -2, 3, 4, 5, -6, 7, 8, 9, 1, -2, 3, 4, 5, -6, 7}>()
        scale = Constant<value = float {0.1}>()
        weight = DequantizeLinear(stored, scale)
        states = MatMul(x, weight)"""
    write_encoder(Path("encoder"), "float[b, t, 2] states", lines)
    assert command(f"{TRAIN} --epochs 1 --device reference")[0] == 0
    up = anydnn.load("tuned.onnx", device="reference").weights["stored.lora_B"]
    assert (up.shape, up.all()) == ((8, 2), True)


def test_a_tuned_file_learns_another_kind_of_label(command):
    options = "-o tuned.onnx --epochs 1 --device reference"
    write_table("b.csv", LABELS["number"], 9, header=("text", "price"))
    assert command(f"train encoder b.csv {options}")[0] == 0
    assert command(f"train tuned.onnx a.csv {options}")[0] == 0
    printed = command("run tuned.onnx --text ax --json --device reference")[1]
    assert sum(*probabilities(json.loads(printed)["texts"], ["Apple", "Berry"])) == pytest.approx(1)


def test_the_tokenizer_may_be_named(command):
    Path("words").mkdir()
    Path("encoder/tokenizer.json").rename("words/tokenizer.json")
    line = f"{TRAIN} --epochs 1 --device reference"
    assert "none beside encoder/model.onnx; --tokenizer names one" in command(line)[2]
    assert "other/tokenizer.json cannot be read" in command(f"{line} --tokenizer other")[2]
    assert [command(f"{line} --tokenizer {x}")[0] for x in ("words", "words/tokenizer.json")] == [
        0,
        0,
    ]


@pytest.mark.parametrize(
    ("table", "options", "cause"),
    [
        ("a,x\nb,y\nc,\n", "", "a.csv, line 4: it needs one label"),
        ("a,x\nb,X\n", "", "nothing to learn"),
        ("a,x\nb,y\n", "--loss mse", "--label-kind"),
        ("a,x\nb,y\n", "--max-tokens 0", "no room"),
    ],
)
def test_nothing_is_trained_on_a_bad_request(command, table, options, cause):
    Path("a.csv").write_text(f"text,label\n{table}")
    status, _, errors = command(f"{TRAIN} --device reference {options}")
    assert (status, cause in errors, "Training" in errors) == (1, True, False), errors


def test_memory_does_not_grow_with_the_texts():
    def peak(rows):
        lines = (f"{'some words ' * 9}{n},{n % 3}\n" for n in range(rows))
        with Path("a.csv").open("w") as file:
            file.writelines(chain(["text,label\n"], lines))
        tracemalloc.start()
        task = task_for(Request("encoder", Path("a.csv"), loading={"device": "reference"}))
        batches = task.batches(np.arange(rows), 32, np.random.default_rng(0))
        assert sum(map(len, batches)) == rows
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    peak(10)
    assert peak(5000) - peak(1000) < 4000 * 64  # A row's tokens alone take 400 bytes.


@pytest.mark.large
def test_a_run_on_100_000_rows_takes_the_memory_of_one_on_10_000():
    def peak(rows):
        # Texts recur, since tokenizers before 1.0 keeps up to 10,000 of them, in 67 MB here.
        lines = (f"{'some words ' * (10 + n % 20)}{n % 1000},{n % 3}\n" for n in range(rows))
        with Path("a.csv").open("w") as file:
            file.writelines(chain(["text,label\n"], lines))
        line = [sys.executable, "-c", WITH_STATUS, *f"{TRAIN} --epochs 1 --batch-size 32".split()]
        printed = subprocess.run(line, check=True, capture_output=True, text=True).stdout
        return int(re.search(r"VmHWM:\s*(\d+)", printed)[1])

    _, small, large = peak(100), peak(10_000), peak(100_000)  # The first one compiles.
    print(f"{small:,} and {large:,} KiB")
    assert large < 1.05 * small
