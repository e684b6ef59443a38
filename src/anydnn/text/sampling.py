"""Picks each next token on the device, so that one number comes back in place of the logits."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from anydnn import ops
from anydnn.graph.node import Label, Value
from anydnn.graph.topology import Port
from anydnn.graph.trace import Graph, Trace
from anydnn.network.keys import Keyed, digest_of
from anydnn.network.options import Options
from anydnn.network.programs import Build
from anydnn.network.runner import Runner
from anydnn.network.store import WeightStore
from anydnn.runtime import DeviceArray, to_device
from anydnn.text.settings import TextSettings

NOT_FINITE = -1
"""In place of a token, if a logit is NaN or +inf, or all are -inf."""

_COLDEST = 1e-30
_BITS_IN_A_ROUND = 3
_BITS_OF_A_WEIGHT = 30  # A float32 from 0 to 1.
_MAGNITUDE, _INFINITY = 0x7FFFFFFF, 0x7F800000  # Of a float32's bits.


@dataclass(frozen=True)
class Sampling:
    """The form of a sampler's graph. Its numbers are inputs, so changing them compiles nothing."""

    batch: int | str
    vocabulary: int
    is_greedy: bool
    top_k: int
    has_top_p: bool
    has_penalty: bool

    def define(self) -> tuple[Sequence[Port], Build]:
        by_token = self.batch, self.vocabulary
        ports = [
            Port("logits", np.dtype(np.float32), by_token),
            Port("numbers", np.dtype(np.float32), (3,)),
            *[Port("key", np.dtype(np.int64), (1,))] * (not self.is_greedy),
            *[Port("seen", np.dtype(np.bool_), by_token)] * self.has_penalty,
        ]
        return ports, Keyed(self._build, partial(digest_of, ["sampling", self]), varies=True)

    def _build(self, trace: Trace, inputs: Mapping[str, Value]) -> Graph:
        with trace.node(Label("sampling", "generation")):
            logits, outputs = inputs["logits"], {}
            temperature, top_p, penalty = inputs["numbers"]
            if self.has_penalty:
                lowered = ops.where(logits < 0, logits * penalty, logits / penalty)
                logits = ops.where(inputs["seen"], lowered, logits)
            if self.is_greedy:
                token = likeliest(logits)
            else:
                token = self._drawn(logits, temperature, top_p, inputs["key"])
                outputs["key"] = inputs["key"] + 1
            if self.has_penalty:
                outputs["seen"] = inputs["seen"] | (ops.arange(self.vocabulary) == token)
            outputs["token"] = token
        return trace.finish(outputs)

    def _drawn(self, logits: Value, temperature: Value, top_p: Value, key: Value) -> Value:
        logits, tokens = ops.top_k(logits, self.top_k, 1) if self.top_k else (logits, None)
        greatest = logits[:, :1] if self.top_k else ops.max(logits, 1, True)
        scores = (logits - greatest) / temperature
        if self.has_top_p:
            weights = ops.exp(scores)
            wanted = top_p * ops.sum(weights, 1, True)
            if tokens is None:
                is_kept = _in_nucleus(weights, wanted)
            else:
                before = ops.cumsum(weights, 1) - weights
                is_kept = (before < wanted) | (ops.arange(self.top_k) == 0)
            scores = ops.where(is_kept, scores, -math.inf)
        # With Gumbel's noise added, each score is the greatest as often as its weight says.
        place, _ = _best(scores - ops.log(-ops.log(ops.uniform(key, scores.shape))))
        token = place if tokens is None else ops.take_along_axis(tokens, place, 1)
        return ops.where(ops.isfinite(greatest), token, NOT_FINITE)


def likeliest(logits: Value) -> Value:
    """A token for each row of float32 logits, as (batch, 1)."""
    token, is_finite = _best(logits)
    return ops.where(is_finite, token, NOT_FINITE)


def _best(scores: Value) -> tuple[Value, Value]:
    """Where each row's greatest is, the first of equals, and whether it is finite.

    One reduction finds both, of whole numbers that hold a score's rank above its place.
    """
    bits, last = ops.bitcast(scores, np.int32), scores.shape[1] - 1
    sizes = bits & _MAGNITUDE
    ranks = ops.where((bits < 0) & (sizes <= _INFINITY), -sizes, sizes).astype(np.int64)
    best = ops.max(ranks * (1 << 32) + (last - ops.arange(last + 1)), 1, True)
    return last - (best & _MAGNITUDE), abs(best >> 32) < _INFINITY


def _in_nucleus(weights: Value, wanted: Value) -> Value:
    """Whether each weight is among the fewest and greatest that add up to `wanted`.

    Positive floats are ordered as their bits are, so the least one is found a few bits at a time.
    """
    bits, least = ops.bitcast(weights, np.int32), ops.zeros(wanted.shape, np.int32)
    for shift in reversed(range(0, _BITS_OF_A_WEIGHT, _BITS_IN_A_ROUND)):
        bounds = least + (ops.arange(1, 1 << _BITS_IN_A_ROUND, dtype=np.int32) << shift)
        masses = ops.sum(ops.where(bits[:, None] >= bounds[:, :, None], weights[:, None], 0), 2)
        least = ops.max(ops.where((masses >= wanted) & (masses > 0), bounds, least), 1, True)
    return bits >= least


def sampling_runner(options: Options) -> Runner:
    return Runner(Sampling.define, WeightStore(), options)


class Sampler:
    """For the sequences of one batch. What it carries from token to token stays on the device."""

    def __init__(
        self,
        runner: Runner,
        settings: TextSettings,
        noise: np.random.Generator,
        vocabulary: int,
        histories: Sequence[Sequence[int]],
    ) -> None:
        is_greedy = settings.temperature < _COLDEST or settings.top_k == 1
        self._runner, self._vocabulary = runner, vocabulary
        self._form = Sampling(
            1 if len(histories) == 1 else "batch",
            vocabulary,
            is_greedy,
            0 if is_greedy or settings.top_k >= vocabulary else int(settings.top_k),
            not is_greedy and settings.top_p < 1,
            settings.repetition_penalty != 1,
        )
        self.takes_the_likeliest = is_greedy and not self._form.has_penalty
        temperature = min(settings.temperature, 1 / _COLDEST)
        numbers = temperature, settings.top_p, settings.repetition_penalty
        self._state = {"numbers": to_device(np.array(numbers, np.float32), runner.device)}
        if not is_greedy:
            self._state["key"] = to_device(noise.integers(1 << 62, size=1), runner.device)
        self.recall(histories)

    def recall(self, histories: Sequence[Sequence[int]]) -> None:
        """Sets the tokens that the penalty is for. Those that it picks are added by themselves."""
        if self._form.has_penalty:
            seen = np.zeros((len(histories), self._vocabulary), bool)
            for row, history in zip(seen, histories, strict=True):
                row[[token for token in history if token < len(row)]] = True
            self._state["seen"] = to_device(seen, self._runner.device)

    def pick(self, logits: DeviceArray) -> DeviceArray:
        """A token for each sequence, as (batch, 1). It does not wait."""
        outputs = self._runner.queue({"logits": logits, **self._state}, self._form)
        token = outputs.pop("token")
        self._state |= outputs
        return token
