"""Where chat templates come from, what they may use, and what they may not."""

import json
import sys

import pytest

import anydnn
from anydnn.text import templates
from anydnn.text.templates import ChatTemplate
from tests.support.toy_decoders import toy_folder, write_tokenizer

MESSAGES = [{"role": "user", "content": "<é> {{ 1 + 1 }}"}, {"role": "assistant", "content": "b"}]


@pytest.fixture(scope="module")
def render():
    """One worker serves them all, which also shows that it outlives a failure."""
    sources = {}
    template = ChatTemplate(sources, {"bos_token": "<s>"})

    def call(source, **variables):
        sources["default"] = source
        return template.render(MESSAGES, **variables)

    return call


def test_what_transformers_offers_a_template(render):
    source = """{{ bos_token }}
    {% for m in messages %}
        {% generation %}{{ m | tojson }}{% endgeneration %}{% break %}
    {% endfor %}
{{ strftime_now("%%") }}{{ tools is none }}{{ add_generation_prompt }}{{ think }}"""
    expected = '<s>\n{"role": "user", "content": "<é> {{ 1 + 1 }}"}%TrueTrue7'
    assert render(source, think=7) == expected
    with pytest.raises(anydnn.InputError, match="refuses the messages: no system"):
        render("{{ raise_exception('no system') }}")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("{{ messages.__class__.__name__ }}", "unsafe"),
        ("{{ messages.pop() }}", "unsafe"),
        ("{% include 'config.json' %}", "no loader"),
        ("{% if %}", "Expected an expression"),
        ("{% for n in range(99999) %}{{ 'word ' * 99 }}{% endfor %}", "writes far more"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
        pytest.param(
            "{{ ('a' * (messages | length) ** 31) | length }}",
            "too much memory",
            marks=pytest.mark.skipif(sys.platform != "linux", reason="bounded on Linux alone"),
        ),
    ],
)
def test_a_template_is_confined(source, message, render):
    with pytest.raises(anydnn.ModelError, match=message):
        render(source)


def test_even_one_long_operation_is_cut_off(render, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(anydnn.ModelError, match="did not finish"):
        patch.setattr(templates, "SECONDS", 0.1)
        render("{{ 9 ** (9 ** 9) > 0 }}")
    assert render("again") == "again"


def test_an_interrupted_rendering_does_not_answer_the_next(render, monkeypatch):
    def interrupted(worker, request):
        worker._process.stdin.write(json.dumps(request).encode() + b"\n")
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(templates._Worker, "ask", interrupted)
        render("first")
    assert render("second") == "second"


def test_where_a_template_comes_from(tmp_path):
    def template():
        return anydnn.Generator(tmp_path, device="reference").chat_template

    write_tokenizer(toy_folder(tmp_path))
    with pytest.raises(anydnn.InputError, match="no chat template"):
        template()
    named = [{"name": name, "template": name} for name in ("rag", "default", "tool_use")]
    write_tokenizer(tmp_path, chat_template=named)
    listed = template()
    assert [listed.render(MESSAGES, tools=x) for x in (None, [{}])] == ["default", "tool_use"]
    (tmp_path / "chat_template.jinja").write_text("{{ eos_token }}\n")
    assert template().render(MESSAGES) == "</s>"
