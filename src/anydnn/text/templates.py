"""Chat templates. They are programs from strangers, so they run in Jinja's sandbox, in a process
of their own whose time and memory are bounded."""

from __future__ import annotations

import json
import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from anydnn.errors import InputError, ModelError
from anydnn.images.configs import config_beside
from anydnn.onnx import Model
from anydnn.runtime.waiting import finalising_in_line
from anydnn.text.tokenizer import Tokenizer, read_text

Messages = Sequence[Mapping[str, Any]]

SECONDS = 5.0
_OWN_CHARACTERS, _COPIES = 1 << 20, 8
"""A template may write so much of its own, and repeat its variables so often."""


class ChatTemplate:
    def __init__(self, sources: Mapping[str, str], special: Mapping[str, str]) -> None:
        """`sources` are by name, and `special` has the tokenizer's `bos_token` and the like."""
        self._sources, self._special = sources, special
        self._idle: list[_Worker] = []

    def __repr__(self) -> str:
        return f"ChatTemplate({list(self._sources)})"

    @staticmethod
    def of(model: Model, tokenizer: Tokenizer) -> ChatTemplate:
        if path := model.origin.beside("chat_template.jinja"):
            found: Any = read_text(path)
        elif not (found := tokenizer.config.get("chat_template")):
            found = config_beside(model, "chat_template.json")[0].get("chat_template")
        if not found:
            raise InputError(
                "the model has no chat template, so it takes a text to continue, not messages"
            )
        if isinstance(found, list) and all(isinstance(entry, dict) for entry in found):
            found = {str(entry.get("name")): entry.get("template") for entry in found}
        sources = found if isinstance(found, dict) else {"default": found}
        if not all(isinstance(source, str) for source in sources.values()):
            raise ModelError("its chat_template must be a text, or a list of named ones")
        return ChatTemplate(sources, tokenizer.special)

    def render(self, messages: Messages, **variables: Any) -> str:
        """The prompt for the assistant's next turn, unless `add_generation_prompt` is False."""
        for message in messages:
            if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
                raise InputError(f"a message is a dict with a role and a content, not {message!r}")
            if "content" not in message and "tool_calls" not in message:
                raise InputError(f"the message {message!r} has no content")
        usual = {**self._special, "tools": None, "documents": None, "add_generation_prompt": True}
        given = {**usual, "messages": list(map(dict, messages)), **variables}
        try:
            most = _OWN_CHARACTERS + _COPIES * len(json.dumps(given))
        except (TypeError, ValueError) as error:
            raise InputError(f"messages and variables must be plain data: {error}") from None
        match self._ask([self._source(bool(given["tools"])), given, SECONDS, most]):
            case ["text", str(text)]:
                return text
            case ["refusal", reason]:
                raise InputError(f"the chat template refuses the messages: {reason}")
            case [_, reason]:
                raise ModelError(f"the chat template failed: {reason}")
        raise ModelError(f"the chat template did not finish within {SECONDS:g} s")

    def _source(self, has_tools: bool) -> str:
        for name in ("tool_use", "default")[not has_tools :]:
            if name in self._sources:
                return self._sources[name]
        if len(self._sources) > 1:
            raise ModelError(f"none of the chat templates {list(self._sources)} is the default")
        return next(iter(self._sources.values()))

    def _ask(self, request: object) -> object:
        """A worker is idle only once it has answered, so an interrupted one is dropped."""
        worker = None
        with suppress(IndexError):
            worker = self._idle.pop()
        if not (worker and worker.is_ready):
            worker = _Worker()
        if (reply := worker.ask(request)) is not None:
            self._idle.append(worker)
        return reply


class _Worker:
    def __init__(self) -> None:
        self._parent = os.getpid()
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "anydnn.text.template_main"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(map(str, sys.path))},
            start_new_session=True,  # A terminal's Ctrl-C is not meant for it.
        )
        self._ending = finalising_in_line(partial(_end, self._process, self._parent))

    @property
    def is_ready(self) -> bool:
        return self._parent == os.getpid() and self._process.poll() is None

    def ask(self, request: object) -> object:
        """None if the process ended instead."""
        assert self._process.stdin and self._process.stdout
        with suppress(BrokenPipeError):
            self._process.stdin.write(json.dumps(request).encode() + b"\n")
            self._process.stdin.flush()
        return json.loads(self._process.stdout.readline() or "null")


def _end(process: subprocess.Popen[bytes], parent: int) -> None:
    if parent == os.getpid():
        with suppress(BrokenPipeError), process:
            process.kill()
