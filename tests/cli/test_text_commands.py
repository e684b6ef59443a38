"""`anydnn chat` and `anydnn run --text`."""

import io
import json
from pathlib import Path

import numpy as np
import pytest

import anydnn
from anydnn.cli import texts
from anydnn.text.generator import Generator
from anydnn.text.tokenizer import Tokenizer
from tests.support.toy_decoders import greedy, toy_folder, write_encoder

ON = "--device reference"


@pytest.fixture
def words(monkeypatch):
    """A word for each token, since noise makes no UTF-8."""
    monkeypatch.setattr(Tokenizer, "decode", lambda _, x: "".join(chr(97 + n % 26) for n in x))


@pytest.fixture
def asked(monkeypatch, words):
    """The contents of the messages behind each answer."""
    calls, stream = [], Generator.stream

    def noted(self, prompt, **keywords):
        calls.append([message["content"] for message in prompt])
        return stream(self, prompt, **keywords)

    monkeypatch.setattr(Generator, "stream", noted)
    return calls


def chat(command, monkeypatch, lines, options="", is_typed=False):
    typed = io.TextIOWrapper(io.BytesIO(lines.encode()), "utf-8")
    typed.isatty = lambda: is_typed
    monkeypatch.setattr("sys.stdin", typed)
    return command(f"chat {toy_folder(Path('toy'))} {ON} --max-tokens 3 {options}")


def test_a_chat_remembers_until_it_is_cleared(command, monkeypatch, asked):
    lines = "\ufeffhi\r\n\r\nso\r\n/clear\r\nhi\r\n/exit\r\nunread"
    status, printed, errors = chat(command, monkeypatch, lines, "--system be")
    first, _, third = printed.splitlines()
    assert (status, errors, third) == (0, "", first)
    assert asked[1:] == [["be", "hi"], ["be", "hi", first, "so"], ["be", "hi"]]
    generator = anydnn.Generator("toy", device="reference")
    prompt = generator.tokenizer.encode("<s>system:be</s><s>user:hi</s><s>assistant:")
    assert first == generator.tokenizer.decode(greedy(prompt, 3))


def test_ctrl_c_ends_the_answer_and_the_chat_goes_on(command, monkeypatch, asked):
    write, pieces = texts._write, []

    def interrupted(text):
        pieces.append(text)
        if len(pieces) == 4:
            raise KeyboardInterrupt
        write(text)

    monkeypatch.setattr(texts, "_write", interrupted)
    assert chat(command, monkeypatch, "hi\nso\n", is_typed=True)[0] == 0
    assert asked[-1] == ["hi", "".join(pieces[:3]), "so"]
    assert len(asked[-1][1]) == 2


def test_a_full_context_forgets_and_a_message_beyond_it_is_refused(command, monkeypatch, asked):
    lines = "".join(f"{letter * 20}\n" for letter in "abc") + "d" * 99 + "\ne\n"
    status, _, errors = chat(command, monkeypatch, lines, is_typed=True)
    assert (status, "oldest turns are forgotten" in errors, "holds 96" in errors) == (0, True, True)
    assert (asked[3], asked[-1][-3]) == (["b" * 20, asked[3][1], "c" * 20], "c" * 20)
    assert chat(command, monkeypatch, "d" * 99)[0] == 1


def test_a_decoder_continues(command, words):
    tokenizer = anydnn.Generator(toy_folder(Path("toy"), "uncached"), device="reference").tokenizer
    new = [tokenizer.decode(greedy(tokenizer.encode(text), 4)) for text in ("a\x1b\tb\n", "c")]
    call = f"run toy {ON} --max-tokens 4 --text 'a\x1b\tb\n'"
    assert command(call) == (0, f"a\\x1b\tb\n{new[0]}\n", "")
    records = json.loads(command(f"{call} --text c --json")[1])["texts"]
    assert [record["continuation"] for record in records] == new


LABELS = dict(enumerate("stuvwxyz"))


def test_a_classifier_classifies(command):
    x = write_encoder(
        Path(),
        "float[b, 8] logits",
        "logits = ReduceMean<axes=[1], keepdims=0>(x)",
        id2label=LABELS,
    )
    chances = np.exp(x.mean(0)) / np.exp(x.mean(0)).sum()
    row = command(f"run model.onnx {ON} --text ab --top 1")[1].splitlines()[-1]
    assert row.split() == ["ab", f"{chances.max():.1%}", LABELS[chances.argmax()]]


def test_a_tagger_classifies_each_token(command):
    x = write_encoder(Path(), "float[b, t, 8] logits", "logits = Identity(x)", id2label=LABELS)
    (record,) = json.loads(command(f"run . {ON} --text ab --json")[1])["texts"]
    found = [(token["token"], token["classes"][0]["index"]) for token in record["tokens"]]
    assert found == list(zip("ab", x.argmax(1), strict=True))


@pytest.mark.parametrize("tokens", ["t", 6])
def test_any_other_model_embeds(tokens, command):
    x = write_encoder(
        Path(),
        f"float[b, {tokens}, 8] states",
        "states = Identity(x)",
        tokens,
        max_position_embeddings=6,
    )
    for expected in (x.mean(0), x[0]):
        assert command(f"run . {ON} --text ab --text cde -o out.npy")[0] == 0
        np.testing.assert_allclose(np.load("out.npy")[0], expected / np.linalg.norm(expected), 1e-5)
        Path("1_Pooling").mkdir(exist_ok=True)
        Path("1_Pooling/config.json").write_text('{"pooling_mode_cls_token": true}')
    assert "has 7 tokens, but the model takes at most 6" in command(f"run . {ON} --text abcdefg")[2]


def test_a_masked_model_is_no_decoder(command):
    lines = "head = Transpose(words)  logits = MatMul(x, head)"
    write_encoder(Path(), "float[b, t, 260] logits", lines, architectures=["BertForMaskedLM"])
    assert "fills in masked words" in command(f"run . {ON} --text ab")[2]
    assert "no decoder, but a BertForMaskedLM" in command(f"chat . {ON}")[2]
