"""Generator: text from a decoder."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, Unpack, overload

import numpy as np

from anydnn.errors import InputError
from anydnn.onnx import Model, load
from anydnn.onnx.reading.source import Source
from anydnn.text.configs import Configs
from anydnn.text.decoding import Continuation, Decoding
from anydnn.text.locating import located
from anydnn.text.settings import Keywords, TextSettings
from anydnn.text.templates import ChatTemplate, Messages
from anydnn.text.tokenizer import Tokenizer
from anydnn.text.transcribing import Transcript

Prompt = str | Messages


class Generator:
    """Text from a decoder: a folder, a file, an hf:// address or a Model. The options are load's.

    `variant` picks among a folder's files, as "q4" does model_q4.onnx. Each call takes
    `max_tokens`, `temperature` (0 is greedy), `top_k`, `top_p`, `repetition_penalty`, `stop`,
    `seed` and `ignore_end`. The defaults are the model's own.
    """

    def __init__(
        self, source: Source | Model, *, variant: str | None = None, **options: Any
    ) -> None:
        if isinstance(source, str | os.PathLike):
            source = located(source, variant)
        elif variant is not None:
            raise InputError("a variant picks among the files of a folder")
        if isinstance(source, Model) and options:
            raise InputError(f"a Model has its options already, so give {min(options)}= to load")
        self.model = source if isinstance(source, Model) else load(source, **options)
        self._configs = Configs(self.model)
        self._latest = Decoding(self.model, self._configs)

    def __repr__(self) -> str:
        return f"Generator(context={self.context}, device={self.model.device.name!r})"

    @property
    def context(self) -> int | None:
        """The most tokens in a prompt and its continuation together, if the model says."""
        return self._decoding.decoder.context

    @cached_property
    def tokenizer(self) -> Tokenizer:
        """It has `encode(text)` and `decode(tokens)`."""
        return Tokenizer.of(self.model)

    @cached_property
    def chat_template(self) -> ChatTemplate:
        """`render(messages)` gives the prompt as the model reads it."""
        return ChatTemplate.of(self.model, self.tokenizer)

    def encode(self, prompt: Prompt, variables: Mapping[str, Any] | None = None) -> list[int]:
        """The tokens of a text, or of messages in the chat template with its `variables`."""
        if _are_messages(prompt):
            text = self.chat_template.render(prompt, **variables or {})  # type: ignore[arg-type]
            return self.tokenizer.encode(text, add_special_tokens=False)
        if not isinstance(prompt, str):
            raise InputError(f"a prompt is a text or a list of messages, not {prompt!r:.80}")
        return self.tokenizer.encode(prompt)

    @overload
    def generate(  # type: ignore[overload-overlap]
        self,
        prompt: Prompt,
        *,
        variables: Mapping[str, Any] | None = None,
        **keywords: Unpack[Keywords],
    ) -> str: ...

    @overload
    def generate(
        self,
        prompt: Sequence[Prompt],
        *,
        variables: Mapping[str, Any] | None = None,
        **keywords: Unpack[Keywords],
    ) -> list[str]: ...

    def generate(
        self,
        prompt: Any,
        *,
        variables: Mapping[str, Any] | None = None,
        **keywords: Unpack[Keywords],
    ) -> str | list[str]:
        """The new text. A list of prompts is decoded as one batch, and gives a list."""
        is_batch = isinstance(prompt, list | tuple) and not _are_messages(prompt)
        prompts = prompt if is_batch else [prompt]
        pieces: list[list[str]] = [[] for _ in prompts]
        for number, piece in self._pieces(prompts, variables, keywords):
            pieces[number].append(piece)
        return list(map("".join, pieces)) if is_batch else "".join(pieces[0])

    def stream(
        self,
        prompt: Prompt,
        *,
        variables: Mapping[str, Any] | None = None,
        **keywords: Unpack[Keywords],
    ) -> Iterator[str]:
        """The new text as it comes, in whole characters."""
        return (piece for _, piece in self._pieces([prompt], variables, keywords) if piece)

    @overload
    def tokens(self, prompt: Sequence[int], **keywords: Unpack[Keywords]) -> Iterator[int]: ...

    @overload
    def tokens(
        self, prompt: Sequence[Sequence[int]], **keywords: Unpack[Keywords]
    ) -> Iterator[tuple[int, int]]: ...

    def tokens(self, prompt: Any, **keywords: Unpack[Keywords]) -> Iterator[Any]:
        """The tokens that follow these, the one that ends the text too. It needs no tokenizer.

        A list of such prompts is one batch, and each token then comes after its prompt's index.
        """
        settings, decoding = TextSettings.of(keywords, self._configs, self._ends()), self._decoding
        first = next(iter(prompt), None) if isinstance(prompt, list | tuple) else None
        is_batch = isinstance(first, list | tuple | range) or getattr(first, "ndim", 0) > 0
        is_batch |= getattr(prompt, "ndim", 0) == 2
        rows = decoding.rows(list(map(_as_tokens, prompt if is_batch else [prompt])), settings)
        grown = decoding.decode(rows, settings)
        if settings.stop_texts:
            contexts = [row.tokens for row in rows]
            grown = (row for row, _ in _transcribed(grown, self.tokenizer, contexts, settings))
        return ((row.number, row.tokens[-1]) if is_batch else row.tokens[-1] for row in grown)

    def forget(self) -> None:
        """Frees the cache that it keeps for a prompt which starts as the last one did."""
        self._latest.kept = None

    @property
    def _decoding(self) -> Decoding:
        if self._latest.decoder.body is not self.model.body:  # The model has been edited.
            self._latest = Decoding(self.model, self._configs)
        return self._latest

    def _ends(self, tokenizer: Tokenizer | None = None) -> frozenset[int]:
        """A chat model's turn ends with its tokenizer's token, which the configs often lack."""
        own = tokenizer and tokenizer.token_of(tokenizer.special.get("eos_token", ""))
        return self._configs.end_tokens | ({own} if isinstance(own, int) else set())

    def _pieces(
        self, prompts: Sequence[Prompt], variables: Mapping[str, Any] | None, keywords: Keywords
    ) -> Iterator[tuple[int, str]]:
        """Its errors come at the call, and not with the first piece."""
        settings = TextSettings.of(keywords, self._configs, self._ends(self.tokenizer))
        decoding = self._decoding
        rows = decoding.rows([self.encode(prompt, variables) for prompt in prompts], settings)
        contexts = [row.tokens if isinstance(prompts[row.number], str) else [] for row in rows]
        pieces = _transcribed(decoding.decode(rows, settings), self.tokenizer, contexts, settings)
        return ((row.number, piece) for row, piece in pieces)


def _transcribed(
    grown: Iterator[Continuation],
    tokenizer: Tokenizer,
    contexts: Sequence[list[int]],
    settings: TextSettings,
) -> Iterator[tuple[Continuation, str]]:
    """Each row with the text that its newest token settles. A stop text ends the row.

    `contexts` has the tokens that each row's text continues.
    """
    transcripts = [Transcript(tokenizer, before, settings.stop_texts) for before in contexts]
    for row in grown:
        transcript, token = transcripts[row.number], row.tokens[-1]
        piece = transcript.add([] if token in settings.stop_tokens else [token], not row.is_open)
        row.is_open &= not transcript.is_stopped
        yield row, piece


def _are_messages(prompt: object) -> bool:
    return isinstance(prompt, list | tuple) and bool(prompt) and isinstance(prompt[0], Mapping)


def _as_tokens(prompt: Any) -> list[int]:
    with suppress(TypeError, ValueError):
        array = np.asarray(prompt)
        if array.ndim == 1 and (array.dtype.kind in "iu" or not array.size):
            return list(array.tolist())
    raise InputError(f"tokens takes a list of whole numbers, not {prompt!r:.80}")
