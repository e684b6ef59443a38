"""Which tokens of a row a language model reads, and which it learns."""

import json
import tracemalloc

import pytest

import anydnn
from anydnn import InputError
from anydnn.text.configs import Configs
from anydnn.text.tokenizer import Tokenizer
from anydnn.train.tasks.kinds import task_for
from anydnn.train.tasks.lessons import Lessons, tokens_of
from anydnn.train.tasks.task import Request
from tests.support.toy_decoders import TEMPLATE, toy_folder, write_tokenizer

PROMPT = "{% if add_generation_prompt %}<s>assistant:{% endif %}"


def said(*texts):
    roles = ["user", "assistant"] * len(texts)
    return [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]


@pytest.fixture
def learned(tmp_path):
    """Each lesson as a text, with what counts in brackets."""

    def read(*rows, template=TEMPLATE, most=90, name="data.jsonl"):
        write_tokenizer(toy_folder(tmp_path), chat_template=template)
        model = anydnn.load(tmp_path / "model.onnx", device="reference")
        lines = (row if isinstance(row, str) else json.dumps(row) for row in rows)
        (tmp_path / name).write_text("\n".join(lines))
        decode, texts = Tokenizer.of(model).decode, []
        for lesson in Lessons(model, Configs(model), most).of(tmp_path / name):
            pieces = (decode([0, token], False)[3:] for token in tokens_of(lesson).tolist())
            marked = (f"[{x}]" if n >= 0 else x for x, n in zip(pieces, lesson, strict=True))
            texts.append("".join(marked).replace("][", ""))
        return texts

    return read


def test_each_kind_of_row(learned):
    rows = [
        {"text": "one two", "source": 3},
        {"prompt": "one:", "completion": " two"},
        {"messages": [{"role": "system", "content": "s"}, *said("a", "b", "c", "d", "e")]},
        {"prompt": said("a", "b", "c"), "completion": said("", "d")[1:]},
        {
            "messages": [
                *said("a"),
                {"role": "assistant", "content": "b", "weight": 0},
                *said("c", "d"),
            ]
        },
    ]
    assert learned(*rows) == [
        "[one two</s>]",
        "one:[ two</s>]",
        "<s>system:s</s><s>user:a</s><s>assistant:[b</s>]<s>user:c</s><s>assistant:[d</s>]",
        *["<s>user:a</s><s>assistant:b</s><s>user:c</s><s>assistant:[d</s>]"] * 2,
    ]


def test_rows_as_other_tools_write_them(learned):
    parts = [{"type": "text", "text": x} for x in "ab"]
    messages = [{"Role": "User", "Content": parts}, {"role": "assistant ", "content": "c"}]
    row = {"Messages": messages, "prompt": "ab", "text": None}
    assert learned(row, "", row) == learned({"messages": said("ab", "c")}) * 2
    assert (
        learned("e\u0301 \n\n", name="a.txt")
        == learned({"text": "é"})
        == learned({"text": "e\u0301"})
    )


@pytest.mark.parametrize(
    ("turn", "lessons"),
    [
        (
            "{{ m.content }}</s>;",
            ["<s>user:a</s>;<s>assistant:[b</s>];<s>user:c</s>;<s>assistant:[d</s>]"],
        ),
        (
            "{% if loop.last and m.role == 'assistant' %}hm {% endif %}{{ m.content }}</s>",
            [
                "<s>user:a</s><s>assistant:[hm b</s>]",
                "<s>user:a</s><s>assistant:b</s><s>user:c</s><s>assistant:[hm d</s>]",
            ],
        ),
        (
            "{% if loop.last and m.role == 'user' %}rules {% endif %}{{ m.content }}</s>",
            [
                "<s>user:rules a</s><s>assistant:[b</s>]",
                "<s>user:a</s><s>assistant:b</s><s>user:rules c</s><s>assistant:[d</s>]",
            ],
        ),
        (
            "{{ m.content }}",
            [
                "<s>user:a<s>assistant:[b</s>]",
                "<s>user:a<s>assistant:b<s>user:c<s>assistant:[d</s>]",
            ],
        ),
    ],
    ids=["text after the end", "thoughts in the last turn", "a moving system prompt", "no end"],
)
def test_an_answer_follows_the_prompt_that_a_generator_would_make(learned, turn, lessons):
    template = "{% for m in messages %}<s>{{ m.role }}:" + turn + "{% endfor %}" + PROMPT
    assert learned({"messages": said("a", "b", "c", "d")}, template=template) == lessons


def test_long_rows(learned):
    pieces = ["[abcd]", "[defg]", "[g</s>]"]
    assert learned({"text": "abcdefg"}, most=4) == pieces
    assert learned("abcdefg", most=4, name="book.TXT") == pieces
    assert learned({"prompt": "ab", "completion": "cde"}, most=4) == ["ab[cd]"]


def test_a_text_file_loses_nothing_between_its_blocks(learned):
    lines = [f"line {n}" for n in range(7000)]
    first, *others = (x[1:-1] for x in learned(*lines, most=90, name="book.txt"))
    assert first + "".join(x[1:] for x in others) == "\n".join(lines) + "</s>"


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"question": "a", "answer": "b"}, r"a row needs .* \['question', 'answer'\]"),
        ({"text": " "}, "'text' is empty"),
        ({"prompt": "a", "completion": 7}, "'completion' must be a text, not 7"),
        ({"prompt": "a" * 90, "completion": "b"}, "its first 90 tokens .*--max-tokens"),
        ({"messages": "hello"}, "'messages' must be a list of objects"),
        ({"messages": said("a", "b"), "tools": "[]"}, "'tools' must be a list"),
        ({"messages": said("a")}, "no message of the assistant's"),
        ({"messages": said("a", "")}, "message 2 of 'messages': 'content' is empty"),
        ({"messages": [{"role": "user"}]}, "message 1 of 'messages': 'content' must be a text"),
        (
            {"messages": [{"role": "gpt", "content": "a"}]},
            "message 1 .*: the role 'gpt' is none of",
        ),
        ({"messages": said("no", "b")}, "the chat template refuses the messages: never"),
        ('{"text": "\\ud800"}', "the text is not valid Unicode"),
        ('{"text": "a",}', "each line must be one JSON object"),
    ],
)
def test_a_bad_row_is_named(learned, row, message):
    refusing = "{% if messages[0].content == 'no' %}{{ raise_exception('never') }}{% endif %}"
    with pytest.raises(InputError, match=f"data.jsonl, line 3: {message}"):
        learned({"text": "a"}, "", row, template=refusing + TEMPLATE)


@pytest.mark.parametrize("count", [300, pytest.param(10_000, marks=pytest.mark.large)])
def test_memory_is_flat_in_the_rows(count, tmp_path):
    """A row has 90 tokens, and may cost a few numbers."""

    def peak(count):
        row = json.dumps({"prompt": "a" * 40, "completion": "b" * 49})
        (data := tmp_path / "data.jsonl").write_text(f"{row}\n" * count)
        tracemalloc.start()
        try:
            task = task_for(Request(str(tmp_path), data, loading={"device": "reference"}))
            assert len(task.samples) == count
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    toy_folder(tmp_path)
    peak(1)
    assert peak(10 * count) - peak(count) < 32 * 9 * count
