"""Text in and text out, and the files that set the defaults."""

import json

import pytest

import anydnn
from anydnn.text.configs import Configs
from anydnn.text.settings import TextSettings
from anydnn.text.transcribing import Transcript
from tests.support.toy_decoders import greedy, toy_decoder, toy_folder

HELLO = [{"role": "user", "content": "hello"}]


@pytest.fixture
def generator(tmp_path):
    return anydnn.Generator(toy_folder(tmp_path), device="reference")


def transcribed(tokenizer, text, stops=(), before=""):
    transcript, tokens = (
        Transcript(tokenizer, tokenizer.encode(before), stops),
        tokenizer.encode(text),
    )
    pieces = []
    while tokens and not transcript.is_stopped:
        pieces.append(transcript.add([tokens.pop(0)], not tokens))
    return pieces


def test_characters_come_whole(generator):
    assert transcribed(generator.tokenizer, "é 😀a") == ["", "é", " ", "", "", "", "😀", "a"]


def test_a_space_that_starts_a_continuation_is_kept(generator):
    assert "".join(transcribed(generator.tokenizer, " a b", before="to")) == " a b"


def test_bytes_that_are_no_character_spoil_nothing_else(generator):
    tokenizer = generator.tokenizer
    transcript, (first, _) = Transcript(tokenizer, tokenizer.encode("é"), ()), tokenizer.encode("é")
    tokens = [first, *tokenizer.encode("a"), first]
    pieces = [transcript.add([x], n == 2) for n, x in enumerate(tokens)]
    assert pieces == ["", "\ufffda", "\ufffd"]


@pytest.mark.parametrize(
    ("text", "stops", "pieces"),
    [
        ("a ended", ["end"], ["a", " ", "", "", ""]),
        ("enend", ["end"], ["", "", "en", "", ""]),
        ("an en", ["end"], ["a", "n", " ", "", "en"]),
        ("xabc", ["abcd", "bc"], ["x", "", "", "a"]),
        ("aéb", ["é"], ["a", "", ""]),
    ],
)
def test_no_part_of_a_stop_text_is_shown(text, stops, pieces, generator):
    assert transcribed(generator.tokenizer, text, stops) == pieces


def test_texts_messages_and_batches(generator, monkeypatch):
    # A word for each token, since noise makes no UTF-8.
    monkeypatch.setattr(generator.tokenizer, "decode", lambda x: "".join(f"{n}," for n in x))
    tokenizer, prompts = generator.tokenizer, ["once upon", HELLO]
    chat = "<s>user:hello</s><s>assistant:"
    expected = [tokenizer.decode(greedy(tokenizer.encode(x), 5)) for x in ("once upon", chat)]
    assert [generator.generate(prompt, max_tokens=5) for prompt in prompts] == expected
    assert generator.generate(prompts, max_tokens=5) == expected
    assert "".join(generator.stream(HELLO, max_tokens=5)) == expected[1]
    assert (generator.generate([]), generator.generate("a", max_tokens=0)) == ([], "")

    stop = next(x for n in range(4, 20) if (x := expected[0][n : n + 4]) not in expected[1])
    start = expected[0][: expected[0].index(stop)]
    assert generator.generate(prompts, max_tokens=5, stop=stop) == [start, expected[1]]
    tokens = list(generator.tokens(tokenizer.encode("once upon"), max_tokens=5, stop=stop))
    assert stop in tokenizer.decode(tokens)
    assert stop not in tokenizer.decode(tokens[:-1])


def test_the_configs_end_token_ends_the_text(tmp_path):
    prompt = [101, 102]  # "ab"
    tokens = greedy(prompt, 8)
    count = tokens.index(tokens[3]) + 1
    generator = anydnn.Generator(
        toy_folder(tmp_path, eos_token_id=[0, tokens[3]]), device="reference"
    )
    assert list(generator.tokens(prompt)) == tokens[:count]
    assert list(generator.tokens(prompt, max_tokens=8, ignore_end=True)) == tokens
    assert list(generator.tokens(prompt, stop=tokens[0])) == tokens[:1]
    assert generator.generate("ab") == generator.generate("ab", max_tokens=count - 1)


def test_the_context_is_the_least_that_any_file_allows(tmp_path):
    for section, context in (({"context_length": 4096}, 96), ({"context_length": 50}, 50)):
        (toy_folder(tmp_path) / "genai_config.json").write_text(json.dumps({"model": section}))
        assert anydnn.Generator(tmp_path, device="reference").context == context


SAMPLED = {"do_sample": True, "temperature": 0.6, "top_p": 0.9, "max_new_tokens": 7}


@pytest.mark.parametrize(
    ("config", "given", "expected"),
    [
        ({}, {}, {"temperature": 0}),
        ({"temperature": 0.6}, {"top_k": None}, {"temperature": 0}),
        ({"temperature": 0.6}, {"top_k": 3}, {"temperature": 0.6, "top_k": 3}),
        ({"search": {"do_sample": False, "top_k": 1}}, {"temperature": 2}, {"temperature": 2}),
        (SAMPLED, {}, {"temperature": 0.6, "top_p": 0.9, "max_tokens": 7}),
        (SAMPLED, {"temperature": 0, "top_p": 1}, {"temperature": 0, "max_tokens": 7}),
    ],
)
def test_the_defaults_are_the_models(config, given, expected, tmp_path):
    model = anydnn.load(toy_folder(tmp_path, **config) / "model.onnx", device="reference")
    assert TextSettings.of(given, Configs(model), frozenset()) == TextSettings(**expected)


@pytest.mark.parametrize(
    "keywords",
    [
        {"temperature": -1},
        {"temperature": float("nan")},
        {"top_p": 1.5},
        {"top_k": 2.5},
        {"max_tokens": True},
        {"repetition_penalty": 0},
        {"seed": "1"},
        {"stop": ["a", ""]},
    ],
    ids=str,
)
def test_a_bad_setting_is_refused_at_the_call(keywords, generator):
    with pytest.raises(anydnn.InputError, match=f"{next(iter(keywords))} must be"):
        generator.stream("a", **keywords)


def test_other_wrong_calls(generator):
    with pytest.raises(TypeError, match="'max_new_tokens' is not a keyword; they are max_tokens"):
        generator.generate("a", max_new_tokens=3)
    for prompt, message in (
        (None, "a text or a list of messages"),
        ([1, 2], "a text or a list of messages"),
        ("a\ud800", "not valid Unicode"),
        ([{"content": "a"}], "with a role"),
        ([{"role": "user", "text": "a"}], "has no content"),
    ):
        with pytest.raises(anydnn.InputError, match=message):
            generator.generate(prompt)
    with pytest.raises(anydnn.InputError, match="give device= to load"):
        anydnn.Generator(generator.model, device="cpu")
    with pytest.raises(anydnn.InputError, match=r"needs a tokenizer\.json"):
        anydnn.Generator(toy_decoder("masked"), device="reference").generate("a")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_as_windows_saves_them(encoding, tmp_path):
    folder = toy_folder(tmp_path, max_new_tokens=3)
    (folder / "chat_template.jinja").write_text(
        "{% for m in messages %}\né{{ m.content }}\n{% endfor %}\n"
    )

    def outcome():
        generator = anydnn.Generator(folder, device="reference")
        return list(generator.tokens(prompt := generator.encode(HELLO))), prompt

    clean = outcome()
    for path in (*folder.glob("*.json"), *folder.glob("*.jinja")):
        path.write_text(path.read_text(), encoding, newline="\r\n")
    assert outcome() == clean
    assert len(clean[0]) == 3


@pytest.mark.parametrize(
    ("name", "contents"),
    [
        ("tokenizer.json", {"model": 3}),
        ("generation_config.json", {"top_k": "many"}),
        ("config.json", {"max_position_embeddings": [4]}),
        ("tokenizer_config.json", []),
    ],
)
def test_a_bad_file_is_named(name, contents, tmp_path):
    (toy_folder(tmp_path) / name).write_text(json.dumps(contents))
    with pytest.raises(anydnn.InputError, match=name):
        anydnn.Generator(tmp_path, device="reference").generate("a")
