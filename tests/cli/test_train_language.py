"""`anydnn train` and `anydnn evaluate` on a language model's folder."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

import anydnn
from anydnn.train import Trainer
from tests.support.mpi import mpiexec
from tests.support.toy_decoders import WEIGHTS, next_logits, toy_folder

TRAIN = "train toy data.jsonl --device reference --epochs 2 --batch-size 3 --lora 2"


def write_rows(name, rows):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))


def dialogue(question, answer):
    return {
        "messages": [
            {"role": "user", "content": question},
            {"role": "assistant", "content": answer},
        ]
    }


@pytest.fixture(autouse=True)
def files(command):
    toy_folder("toy")
    write_rows("data.jsonl", [dialogue("a" * n, "yes") for n in range(1, 9)])


def weights_of(folder):
    return anydnn.load(f"{folder}/model.onnx", device="reference").weights


def listing(folder):
    return sorted(x.relative_to(folder).as_posix() for x in Path(folder).rglob("*") if x.is_file())


def test_a_folder_learns_an_answer_and_to_end_it(command):
    write_rows("data.jsonl", [dialogue("a" + x, "yes") for x in "abcdefgh"])
    status, out, err = command(
        "train toy data.jsonl -o tuned/ --epochs 40 --lr 0.05 --json --device reference"
    )
    assert status == 0, err
    assert json.loads(out)["tokens"] == 8 * len("yes.")
    assert listing("tuned") == listing("toy")
    generator = anydnn.Generator("tuned", device="reference")
    assert generator.generate([{"role": "user", "content": "ab"}], max_tokens=9) == "yes"


def test_the_perplexity_is_of_the_tokens_that_count(command):
    write_rows("test.jsonl", [{"prompt": "ab", "completion": "c"}, {"text": "de"}])
    a, b, c, d, e = range(101, 106)
    terms = []
    for *earlier, token in [(a, b, c), (a, b, c, 1), (d, e), (d, e, 1)]:
        logits = next_logits(earlier)
        terms.append(np.log(np.exp(logits).sum()) - logits[token])
    status, out, err = command("evaluate toy test.jsonl --device reference --json")
    assert status == 0, err
    assert json.loads(out)["perplexity"] == pytest.approx(np.exp(np.mean(terms)), rel=1e-4)
    assert json.loads(out)["tokens"] == len(terms)


def test_it_says_what_it_read_and_what_it_cut(command):
    write_rows("test.jsonl", [{"text": "abc"}])
    status, out, err = command(f"{TRAIN} -o tuned --max-tokens 27 --validation test.jsonl")
    assert status == 0, err
    assert "8 samples (1 held out)" in err and "Read 8 dialogues, 1 text: 29 tokens to learn" in err
    assert "Rows cut short at --max-tokens 27: 3, the first at data.jsonl, line 6" in err
    assert "perplexity" in out


def test_a_resumed_run_ends_as_an_unbroken_one(command, monkeypatch):
    assert command(f"{TRAIN} -o unbroken")[0] == 0
    save = Trainer.save

    def save_and_stop(trainer, path):
        save(trainer, path)
        if trainer.progress.steps == 4:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "save", save_and_stop)
        assert command(f"{TRAIN} -o tuned/ --checkpoint-seconds 0")[0] == 130
    assert not Path("tuned").exists()
    assert "max_tokens was None" in command(f"{TRAIN} -o tuned --resume --max-tokens 90")[2]
    status, _, err = command(f"{TRAIN} -o tuned --resume")
    assert status == 0 and "Resuming after 1 epochs and 1 batches" in err
    np.testing.assert_equal(weights_of("tuned"), weights_of("unbroken"))
    assert (weights_of("tuned")["wq"] != WEIGHTS["wq"]).any()


def test_two_ranks_learn_as_one(command):
    """The last batch has one sample, so one rank has none."""
    line = f"{TRAIN} --optimizer sgd --lr 0.1 -o"
    assert command(f"{line} alone")[0] == 0
    done = mpiexec(2, sys.executable, "-m", "anydnn", *line.split(), "together")
    assert done.returncode == 0, done.stderr
    for name, x in weights_of("alone").items():
        np.testing.assert_allclose(weights_of("together")[name], x, atol=1e-5)


def test_a_folder_of_several_exports_gives_one_of_the_chosen_export(command):
    Path("toy/onnx").mkdir()
    shutil.move("toy/model.onnx", "toy/onnx/model.onnx")
    shutil.copy("toy/onnx/model.onnx", "toy/onnx/model_q4.onnx")
    for _ in range(2):  # It replaces its own output.
        assert command(f"{TRAIN} -o tuned".replace("toy", "toy/onnx/model_q4.onnx"))[0] == 0
    assert listing("tuned") == [x for x in listing("toy") if x != "onnx/model.onnx"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("-o toy", "toy holds the source"),
        ("-o tuned.onnx", "a language model is saved as a folder"),
        ("-o other", "generation_config.json belongs to another model"),
        ("-o tuned --max-tokens 97", "must be from 2 to 96"),
        ("-o tuned --loss mse", "--loss is not for a language model"),
        ("-o tuned --validation bad.jsonl", "bad.jsonl, line 2: 'text' is empty"),
        ("-o tuned --validation empty.txt", "empty.txt is empty"),
    ],
)
def test_a_refusal_comes_before_training_and_writes_nothing(command, arguments, message):
    toy_folder("other", temperature=2)
    write_rows("bad.jsonl", [{"text": "a"}, {"text": ""}])
    Path("empty.txt").write_text("\n")
    before = listing(".")
    status, _, err = command(f"{TRAIN} {arguments}")
    assert status and message in err and "Training" not in err
    assert listing(".") == before
