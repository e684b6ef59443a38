"""A batch's cache, and the steps that extend it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from anydnn.errors import DeviceError, Error, OutOfMemoryError
from anydnn.graph.movement import narrow
from anydnn.graph.node import Label, Value
from anydnn.graph.topology import Port
from anydnn.graph.trace import Graph, Trace
from anydnn.network.keys import Keyed, digest_of
from anydnn.network.programs import Build
from anydnn.network.runner import Runner
from anydnn.runtime import DeviceArray, to_device
from anydnn.tensor.dtype import Array
from anydnn.text.decoder import BRANCH, PAST, Decoder
from anydnn.text.stepping import GAPS, LOGITS, NEW, Stepping

CHUNKS = {"cpu": 128, "gpu": 1024}
"""The tokens in one step of a prompt: enough to be bound by arithmetic, in little memory."""
_NARROWEST_CHUNK = 16
_USUAL_PAST, _USUAL_BATCH = 512, 4


@dataclass(frozen=True)
class Past:
    """It never changes, so one that an interrupted step started from is still right."""

    arrays: Mapping[str, DeviceArray]
    length: int
    logits: DeviceArray | None = None
    """For the token after the last."""


class Stepper:
    def __init__(self, decoder: Decoder, runner: Runner, helper: Runner) -> None:
        """`runner` is the model's, and `helper` runs the small graphs around it."""
        self._decoder, self._runner, self._helper = decoder, runner, helper
        self._chunk = CHUNKS.get(runner.device.kind, CHUNKS["cpu"])
        self._variants: dict[tuple[bool, ...], Stepping] = {}

    def upload(self, array: Array) -> DeviceArray:
        return to_device(array, self._runner.device)

    def empty(self, batch: int) -> Past:
        ports = ((x.port, x.shape(batch, 0)) for x in self._decoder.caches)
        return Past({x.name: self.upload(np.zeros(shape, x.dtype)) for x, shape in ports}, 0)

    def step(self, past: Past, tokens: DeviceArray, gaps: DeviceArray | None) -> Past:
        """It does not wait."""
        batch, width = tokens.shape
        is_first = not past.length and BRANCH in self._decoder.inputs
        is_single = width == 1 and self._decoder.has_cache and not is_first
        form = batch > 1, is_single or not self._decoder.takes_prompts, gaps is not None, is_first
        variant = self._variants.get(form) or self._planned(form)
        given = {NEW: tokens} if gaps is None else {NEW: tokens, GAPS: gaps}
        outputs = self._runner.queue({**given, **past.arrays}, variant)
        logits = outputs.pop(LOGITS)
        return Past(outputs, past.length + width, logits)

    def read(self, past: Past, tokens: Array, gaps: DeviceArray | None) -> Past:
        """Steps through a prompt."""
        decoder, (batch, count) = self._decoder, tokens.shape
        end = past.length + count
        while left := end - past.length:
            if not decoder.has_cache:
                width = left
            elif not decoder.takes_chunks:
                width = left if decoder.takes_prompts and not past.length else 1
            else:
                width = max(self._chunk // batch, _NARROWEST_CHUNK)
                if decoder.turn and end > decoder.turn:  # The first step must be past it too.
                    width = max(width, decoder.turn + 1 - past.length)
            past = self.step(past, self.upload(tokens[:, count - left :][:, :width]), gaps)
        return past

    def cut(self, past: Past, length: int) -> Past:
        """A copy of one sequence's first tokens."""
        measure, arrays = self.upload(np.zeros((length, 0), np.int8)), {}
        for cache in self._decoder.caches:
            shape = tuple(
                n if n == PAST else size
                for n, size in zip(cache.port.shape or (), cache.shape(1, 0), strict=True)
            )
            feed = {"whole": past.arrays[cache.port.name], "measure": measure}
            arrays[cache.port.name] = self._helper.queue(
                feed, Cutting(Port("whole", cache.port.dtype, shape))
            )["part"]
        return Past(arrays, length)

    def _planned(self, form: tuple[bool, ...]) -> Stepping:
        """At usual sizes, so that the first prompt to come has no say in the kernels."""
        decoder, variant = self._decoder, Stepping(self._decoder, *form)
        room = (decoder.turn or decoder.context or 2 * _USUAL_PAST) // 2
        batch, past = _USUAL_BATCH if variant.is_batch else 1, min(room, _USUAL_PAST)
        width = 1 if variant.is_single else min(room, self._chunk // batch)
        shapes = {NEW: [batch, width], **({GAPS: [batch, 1]} if variant.is_padded else {})}
        shapes |= {
            x.port.name: x.shape(batch, 0 if variant.is_first else past) for x in decoder.caches
        }
        try:
            self._runner.plan(shapes, variant)
        except (DeviceError, OutOfMemoryError):
            raise
        except Error:  # The graph may refuse these sizes alone. If not, the real step says why.
            pass
        self._variants[form] = variant
        return variant


@dataclass(frozen=True)
class Cutting:
    """The graph that copies the start of a cache. An empty array's shape says how much."""

    whole: Port

    def define(self) -> tuple[Sequence[Port], Build]:
        ports = [self.whole, Port("measure", np.dtype(np.int8), ("kept", 0))]
        return ports, Keyed(self._build, partial(digest_of, ["cutting", self]), varies=True)

    def _build(self, trace: Trace, inputs: Mapping[str, Value]) -> Graph:
        axis = (self.whole.shape or ()).index(PAST)
        with trace.node(Label("cutting", "generation")):
            part = narrow(inputs["whole"], axis, 0, inputs["measure"].shape[0])
        return trace.finish({"part": part})
