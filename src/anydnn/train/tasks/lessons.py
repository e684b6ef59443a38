"""What a language model is to learn from a file: runs of tokens, and which of them count."""

from __future__ import annotations

import operator
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from anydnn.errors import InputError, ModelError
from anydnn.onnx.serving.model import Model
from anydnn.tensor.dtype import Array
from anydnn.text.configs import Configs
from anydnn.text.templates import ChatTemplate
from anydnn.text.tokenizer import Tokenizer
from anydnn.train.tasks.rows import json_rows, lines_of

Message = dict[str, Any]
Lesson = Array
"""Its tokens. One that is only read, and not learned, is stored as its complement, ~token."""

_ROLES = "system", "developer", "user", "assistant", "tool", "ipython", "function"
_BLOCK_CHARACTERS = 1 << 16
_NO_ANSWER = "\ufffc"


class Lessons:
    """Reads files for one model. No lesson has more than `most` tokens."""

    def __init__(self, model: Model, configs: Configs, most: int) -> None:
        self._model, self._tokenizer, self._most = model, Tokenizer.of(model), most
        own = self._tokenizer.token_of(self._tokenizer.special.get("eos_token", ""))
        self._ends = [*([] if own is None else [own]), *sorted(configs.end_tokens)]
        self.kinds: Counter[str] = Counter()
        """The rows of each kind so far."""
        self.cut_count, self.first_cut = 0, ""
        """Of the rows that lost their ends."""

    @cached_property
    def _template(self) -> ChatTemplate:
        return ChatTemplate.of(self._model, self._tokenizer)

    def of(self, path: Path) -> Iterator[Lesson]:
        if path.suffix.lower() == ".txt":
            yield from self._of_text(map(_composed, _blocks(lines_of(path))))
            return
        for row in json_rows(path):
            try:
                lessons = list(self._of_row(_by_plain_key(row.fields)))
            except (InputError, ModelError) as error:
                raise row.error(str(error)) from None
            kept = [x[: self._most] for x in lessons if (x[1 : self._most] >= 0).any()]
            if not kept:
                problem = f"its first {self._most:,} tokens hold nothing to learn"
                raise row.error(problem + "; see --max-tokens" * any(map(self._is_long, lessons)))
            if any(map(self._is_long, lessons)):
                self.cut_count += 1
                self.first_cut = self.first_cut or f"{path}, line {row.line}"
            yield from kept

    def _is_long(self, lesson: Lesson) -> bool:
        return len(lesson) > self._most

    def _of_row(self, fields: Mapping[str, Any]) -> Iterator[Lesson]:
        if "messages" in fields:
            self.kinds["dialogue"] += 1
            return self._of_dialogue(_messages(fields, "messages"), 1, fields.get("tools"))
        if fields.keys() >= {"prompt", "completion"}:
            self.kinds["completion"] += 1
            if not isinstance(fields["prompt"], list):
                return self._of_completion(_text(fields, "prompt", ""), _text(fields, "completion"))
            prompt, completion = _messages(fields, "prompt"), _messages(fields, "completion")
            return self._of_dialogue([*prompt, *completion], len(prompt), fields.get("tools"))
        if "text" not in fields:
            raise InputError(
                "a row needs 'messages', or 'prompt' and 'completion', or 'text', "
                f"but this one has {list(fields)[:8] or 'only nulls, or nothing'}"
            )
        return self._of_text([_text(fields, "text")])

    def _of_text(self, blocks: Iterable[str]) -> Iterator[Lesson]:
        """A long one comes in pieces, and each starts with the last token of the one before."""
        tokens: list[int] = []
        for block in blocks:
            self.kinds["text"] += not tokens
            tokens += self._tokenizer.encode(block, add_special_tokens=not tokens)
            starts = range(0, len(tokens) - self._most + 1, self._most - 1)
            yield from (np.array(tokens[start : start + self._most]) for start in starts)
            del tokens[: len(starts) * (self._most - 1)]
        if len(tokens := self._ended(tokens)) > 1:
            yield np.array(tokens)

    def _of_completion(self, prompt: str, completion: str) -> Iterator[Lesson]:
        given, whole = map(self._tokenizer.encode, (prompt, prompt + completion))
        yield _counting_from(_shared(given, whole), self._ended(whole))

    def _ended(self, tokens: list[int]) -> list[int]:
        return tokens if set(tokens[-1:]) & set(self._ends) else tokens + self._ends[:1]

    def _of_dialogue(self, messages: Sequence[Message], first: int, tools: Any) -> Iterator[Lesson]:
        """Each answer follows the very prompt that a Generator would make for it.

        One lesson holds them all, unless the template rewrites earlier turns as it goes on.
        """
        if not isinstance(tools, list | None):
            raise InputError(f"'tools' must be a list, not {tools!r:.60}")
        turns = [n for n in range(first, len(messages)) if _is_learned(messages[n])]
        if not turns:
            raise InputError("no message of the assistant's follows another, so it teaches nothing")
        lesson = np.zeros(0, np.int64)
        for turn in turns:
            longer = self._of_turn(messages[: turn + 1], tools)
            if np.array_equal(tokens_of(lesson), tokens_of(longer[: len(lesson)])):
                longer[: len(lesson)] = lesson
            else:
                yield lesson
            lesson = longer
        yield lesson

    def _of_turn(self, messages: Sequence[Message], tools: Any) -> Lesson:
        """The last message counts, up to the token that ends it."""
        prompt = self._template.render(messages[:-1], tools=tools)
        text = self._template.render(messages, tools=tools, add_generation_prompt=False)
        if not text.startswith(prompt):
            text = prompt + self._as_written(messages, tools, text)
        given, whole = (self._tokenizer.encode(x, add_special_tokens=False) for x in (prompt, text))
        start = _shared(given, whole)
        ends = [n for n in range(start, len(whole)) if whole[n] in self._ends]
        return _counting_from(start, whole[: ends[-1] + 1] if ends else whole + self._ends[:1])

    def _as_written(self, messages: Sequence[Message], tools: Any, text: str) -> str:
        """The end of `text` from the last message's content on, which another content reveals."""
        other = [*messages[:-1], {"role": "assistant", "content": _NO_ANSWER}]
        marked = self._template.render(other, tools=tools, add_generation_prompt=False)
        if _NO_ANSWER not in marked:
            raise InputError("the chat template leaves out the assistant's message")
        return text[_shared(text, marked) :]


def tokens_of(lesson: Lesson) -> Array:
    return np.maximum(lesson, ~lesson)


def _counting_from(start: int, tokens: Sequence[int]) -> Lesson:
    lesson = np.array(tokens, np.int64)
    lesson[:start] = ~lesson[:start]
    return lesson


def _shared(first: Sequence[object], second: Sequence[object]) -> int:
    """How many items both start with. A prompt's last token may merge with its answer's first."""
    return [*map(operator.eq, first, second), False].index(False)


def _blocks(lines: Iterable[str]) -> Iterator[str]:
    block = ""
    for line in lines:
        if len(block) >= _BLOCK_CHARACTERS and not line[0].isspace():
            yield block
            block = ""
        block += line
    if block := block.rstrip():
        yield block


def _composed(text: str) -> str:
    """With accents as a keyboard types them, and so as prompts will have them."""
    return unicodedata.normalize("NFC", text)


def _by_plain_key(fields: Mapping[str, Any]) -> dict[str, Any]:
    """A table's export fills what a row lacks with null."""
    return {key.strip().lower(): x for key, x in fields.items() if x is not None}


def _text(fields: Mapping[str, Any], key: str, least: str | None = None) -> str:
    """It may be blank only if `least` is given, which then stands for one that is missing."""
    text = fields.get(key, least)
    if isinstance(text, list) and all(isinstance(x, dict) and "text" in x for x in text):
        text = "".join(_text(part, "text", "") for part in text)
    if not isinstance(text, str):
        raise InputError(f"{key!r} must be a text, not {text!r:.60}")
    if least is None and not text.strip():
        raise InputError(f"{key!r} is empty")
    return _composed(text)


def _messages(fields: Mapping[str, Any], key: str) -> list[Message]:
    given = fields[key]
    if not (isinstance(given, list) and given and all(isinstance(x, dict) for x in given)):
        raise InputError(f"{key!r} must be a list of objects with a role and a content")
    messages = list(map(_by_plain_key, given))
    for number, message in enumerate(messages, 1):
        try:
            role = message["role"] = _text(message, "role").strip().lower()
            if role not in _ROLES:
                raise InputError(f"the role {role!r} is none of {', '.join(_ROLES)}")
            may_be_blank = "tool_calls" in message or (role != "assistant" and "content" in message)
            message["content"] = _text(message, "content", "" if may_be_blank else None)
        except InputError as error:
            raise InputError(f"message {number} of {key!r}: {error}") from None
    return messages


def _is_learned(message: Message) -> bool:
    return message["role"] == "assistant" and message.get("weight") != 0
