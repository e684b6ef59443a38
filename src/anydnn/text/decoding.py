"""The loop that turns prompts into tokens."""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from anydnn.errors import Error, InputError, ModelError
from anydnn.network.options import Options
from anydnn.onnx import Model
from anydnn.runtime import DeviceArray
from anydnn.runtime.download import Download
from anydnn.text.caching import Past, TokenStepper
from anydnn.text.configs import Configs
from anydnn.text.decoder import Decoder
from anydnn.text.sampling import NOT_FINITE, Sampler, sampling_runner
from anydnn.text.settings import TextSettings

UNBOUNDED_TOKENS = 2048
"""The most new tokens, if neither the call nor the model gives a limit."""
RUNNING_AHEAD = {"gpu"}
"""The kinds of device that get a step before the last one's token is read. On a CPU the host would
only take a core from the kernels."""
_MOST_REUSED_SINGLY = 16
_MOST_TOKENS_SINGLY = 64


@dataclass(eq=False)
class Continuation:
    """One sequence. Whoever reads its tokens may end it."""

    number: int
    tokens: list[int]
    """The prompt, and then what has been generated. It only ever grows."""
    start: int
    most: float
    """The length at which it ends."""
    is_open: bool = True


class _Kept(NamedTuple):
    tokens: Sequence[int]
    """They start with those of `past`."""
    past: Past
    weights_version: int


def _may_go_on(rows: Sequence[Continuation]) -> bool:
    """After their next token."""
    return any(row.is_open and len(row.tokens) + 1 < row.most for row in rows)


class Decoding:
    """Calls share nothing that changes, so threads and unfinished streams may overlap."""

    def __init__(self, model: Model, configs: Configs) -> None:
        self.decoder, self._store = Decoder(model, configs), model.store
        self._sampling = sampling_runner(Options(model.device, portable=model.options.portable))
        self.stepper = TokenStepper(self.decoder, model.runner)
        self._runs_ahead = model.device.kind in RUNNING_AHEAD
        self.kept: _Kept | None = None
        """The last lone sequence's cache, which the next prompt may start with."""

    def rows(self, prompts: Sequence[list[int]], settings: TextSettings) -> list[Continuation]:
        context, vocabulary = self.decoder.context, self.decoder.vocabulary or 1 << 31
        wanted = settings.max_tokens
        if wanted is None:
            wanted = context or UNBOUNDED_TOKENS
        for number, prompt in enumerate(prompts):
            name = "the prompt" if len(prompts) == 1 else f"prompt {number}"
            if not prompt:
                raise InputError(f"{name} is empty")
            if context and len(prompt) >= context:
                raise InputError(
                    f"{name} has {len(prompt):,} tokens, but the model's context holds "
                    f"{context:,}, the new ones included"
                )
            if strays := [x for x in (max(prompt), min(prompt)) if not 0 <= x < vocabulary]:
                raise InputError(
                    f"{name} has the token {strays[0]}, but the model's are 0 to {vocabulary - 1}"
                )
        return [
            Continuation(n, x, len(x), len(x) + wanted, wanted > 0) for n, x in enumerate(prompts)
        ]

    def decode(
        self, rows: Sequence[Continuation], settings: TextSettings
    ) -> Iterator[Continuation]:
        """Yields a row each time it has gained a token."""
        noise = np.random.default_rng(settings.seed)
        while waiting := [row for row in rows if row.is_open]:
            yield from self._decode_batch(self._batch_among(waiting), settings, noise)

    def _bound(self, row: Continuation) -> float:
        """The length that its cache may reach."""
        turn, context = self.decoder.turn or 0, self.decoder.context or math.inf
        return min(turn, context - 1) if len(row.tokens) <= turn else context - 1

    def _batch_among(self, rows: list[Continuation]) -> list[Continuation]:
        """Those that can go with the shortest, and gain by it."""
        first = min(rows, key=lambda row: len(row.tokens))
        if self.decoder.fixed_batch:
            return [first]
        reach = math.inf if self.decoder.padding else _MOST_TOKENS_SINGLY
        longest = min(len(first.tokens) + reach, self._bound(first))
        return [row for row in rows if len(row.tokens) <= longest]

    def _decode_batch(
        self, rows: list[Continuation], settings: TextSettings, noise: np.random.Generator
    ) -> Iterator[Continuation]:
        """Until they have all ended, or the cache is full. What is still open then starts anew.

        Without padding, the batch starts at the shortest prompt's end, and a longer prompt gives
        its own next token until it too has been read.
        """
        stepper, bound, version = self.stepper, self._bound(rows[0]), self._store.version
        histories, goes_on = [row.tokens for row in rows], _may_go_on(rows)
        is_ragged = len(set(map(len, histories))) > 1
        if is_ragged and self.decoder.padding:
            past, gaps = self._read_padded(histories, goes_on)
            prompted = 0
        else:
            past, gaps = self._read_evenly(histories, goes_on), None
            prompted = max(len(row.tokens) for row in rows)
        assert past.logits
        sampler = Sampler(self._sampling, settings, noise, past.logits.shape[1], histories)
        while True:
            assert past.logits and past.likeliest
            if len(rows) == 1:
                self.kept = _Kept(rows[0].tokens, past, version)
            picked = past.likeliest if sampler.takes_the_likeliest else sampler.pick(past.logits)
            following = None
            coming = Download(picked) if self._runs_ahead else picked
            if self._runs_ahead and prompted <= past.length < bound and _may_go_on(rows):
                with suppress(Error):  # It comes again below, if the step is needed.
                    following = stepper.step(past, picked, gaps)
            tokens = coming.numpy().ravel().tolist()
            for place, row in enumerate(rows):
                if past.length < min(prompted, len(row.tokens)):
                    tokens[place] = row.tokens[past.length]
                elif row.is_open:
                    self._extend(row, tokens[place], settings)
                    yield row
            if past.length >= bound or not any(row.is_open for row in rows):
                return
            if past.length < prompted:
                picked = stepper.upload(np.array(tokens)[:, None])
                sampler.recall(histories)
            past = following or stepper.step(past, picked, gaps)

    def _extend(self, row: Continuation, token: int, settings: TextSettings) -> None:
        if token == NOT_FINITE:
            raise ModelError(
                f"the logits after {len(row.tokens)} tokens are not finite; "
                "a model that overflows 16 bits needs a wider precision"
            )
        row.tokens.append(token)
        if token in settings.stop_tokens or len(row.tokens) >= row.most:
            row.is_open = False
        elif len(row.tokens) == self.decoder.context:
            row.is_open = False
            message = f"the text was cut short at the model's context of {len(row.tokens):,} tokens"
            warnings.warn(message, stacklevel=1)

    def _read_evenly(self, prompts: Sequence[list[int]], goes_on: bool) -> Past:
        """As much of each prompt as the shortest has."""
        past = self._reused(prompts[0]) if len(prompts) == 1 else None
        self.kept, length = None, min(map(len, prompts))
        tokens = np.array([prompt[past.length if past else 0 : length] for prompt in prompts])
        return self.stepper.read(past or self.stepper.empty(len(prompts)), tokens, None, goes_on)

    def _read_padded(self, prompts: Sequence[list[int]], goes_on: bool) -> tuple[Past, DeviceArray]:
        stepper, longest, self.kept = self.stepper, max(map(len, prompts)), None
        gaps = stepper.upload(np.array([[longest - len(prompt)] for prompt in prompts]))
        padded = np.array([x[:1] * (longest - len(x)) + x for x in prompts])
        return stepper.read(stepper.empty(len(prompts)), padded, gaps, goes_on), gaps

    def _reused(self, prompt: list[int]) -> Past | None:
        """The cache for as much of the prompt as is at hand. Its last token must give logits."""
        decoder, kept = self.decoder, self.kept
        if not kept or kept.weights_version != self._store.version:
            return None
        most = min(kept.past.length, len(prompt) - 1)
        shared = next((n for n in range(most) if kept.tokens[n] != prompt[n]), most)
        has_turned = {n > (decoder.turn or 0) for n in (kept.past.length, len(prompt))}
        is_slow = not self.stepper.takes_chunks and len(prompt) - shared > _MOST_REUSED_SINGLY
        if len(has_turned) > 1 or (is_slow and decoder.takes_prompts):
            return None
        if shared == kept.past.length:
            return kept.past
        return self.stepper.cut(kept.past, shared) if decoder.can_rewind and shared else None
