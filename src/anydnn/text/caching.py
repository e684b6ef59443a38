"""A batch's cache, and the steps that extend it."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from anydnn.errors import Error, InputError, ModelError
from anydnn.network.lease import Arrays, Lease
from anydnn.network.runner import Runner
from anydnn.runtime import DeviceArray, to_device
from anydnn.tensor.dtype import Array
from anydnn.text.decoder import BRANCH, Decoder
from anydnn.text.stepping import GAPS, LIKELIEST, LOGITS, NEW, Stepping

CHUNKS = {"cpu": 128, "gpu": 1024}
"""The tokens in one step of a prompt: enough to be bound by arithmetic, in little memory."""
TIMES_ON_TENSOR_CORES = 2
"""They multiply so fast that a step's launches, and its unpacking of weights, need more rows."""
FIXED_BATCHES = {"gpu": 16}
"""Up to so many sequences, each count has its own program for single tokens. Launches bound such a
step, and a fixed count halves them."""
_NARROWEST_CHUNK = 16
_SPARE_SHARE, _LEAST_SPARE, _ALIGNMENT = 10, 64, 16
_SHARE_OF_THE_WEIGHTS = 64
"""A short cache has this much to spare, since moving it takes as long as several steps."""
_USUAL_PAST, _USUAL_BATCH = 512, 4

_Work = Callable[[], object]


@dataclass
class Past:
    """Its contents never change, so one that an interrupted step started from is still right."""

    held: tuple[dict[str, DeviceArray], Lease | None]
    """Its arrays, but for those that a lease can make."""
    length: int
    room: int = 0
    """The length up to which it can grow in place."""
    logits: DeviceArray | None = None
    """For the token after the last."""
    likeliest: DeviceArray | None = None

    @property
    def arrays(self) -> dict[str, DeviceArray]:
        """It lets the lease go, so that they can grow in place once no other Past has that."""
        arrays, lease = self.held
        if lease:
            self.held = (arrays := arrays | lease.caches(self.length)), None
        return arrays

    def followed_by(
        self, outputs: Arrays, names: Iterable[str], lease: Lease | None, width: int
    ) -> Past:
        held = {name: outputs[name] for name in names}, lease
        return Past(held, self.length + width, self.room, outputs[LOGITS], outputs[LIKELIEST])


def _step_bytes(cache: DeviceArray, axis: int) -> int:
    return math.prod(n for at, n in enumerate(cache.shape) if at != axis) * cache.dtype.itemsize


class TokenStepper:
    def __init__(self, decoder: Decoder, runner: Runner) -> None:
        self._decoder, self._runner = decoder, runner
        self._axes = {x.port.name: x.axis for x in decoder.caches if x.axis is not None}
        self._chunk = CHUNKS.get(runner.device.kind, CHUNKS["cpu"])
        if runner.device.target.has_tensor_cores and not runner.options.portable:
            self._chunk *= TIMES_ON_TENSOR_CORES
        self._most_fixed = FIXED_BATCHES.get(runner.device.kind, 1)
        self._variants: dict[tuple[int | None, bool, bool, bool], Stepping] = {}
        self.takes_chunks = decoder.takes_prompts and BRANCH not in decoder.inputs
        """Whether several tokens may follow others. A merged export's branch for a cache was traced
        for one token, and may lack the causal mask."""

    def upload(self, array: Array) -> DeviceArray:
        return to_device(array, self._runner.device)

    def empty(self, batch: int) -> Past:
        kinds = {
            x.port.name: (tuple(x.shape(batch, 0)), x.port.dtype) for x in self._decoder.caches
        }
        zeros = {kind: self.upload(np.zeros(*kind)) for kind in dict.fromkeys(kinds.values())}
        return Past(({name: zeros[kind] for name, kind in kinds.items()}, None), 0)

    def step(self, past: Past, tokens: DeviceArray, gaps: DeviceArray | None) -> Past:
        """It does not wait."""
        batch, width = tokens.shape
        given = {NEW: tokens} if gaps is None else {NEW: tokens, GAPS: gaps}
        if following := self._step_on_lease(past, given, width):
            return following
        variant = self._variant(past.length, batch, width, gaps)
        if past.length + width > past.room:
            past = self._with_room(past, past.length + width)
        arrays, names = past.arrays, [cache.port.name for cache in self._decoder.caches]
        given |= {name: arrays[name] for name in names}  # A run needs them in this order.
        if variant.is_single:
            outputs, lease = self._runner.queue_and_lease(given, variant)
        else:
            outputs, lease = self._runner.queue(given, variant), None
        unleased = (name for name in names if not (lease and name in lease.layouts))
        return past.followed_by(outputs, unleased, lease, width)

    def _step_on_lease(self, past: Past, given: Arrays, width: int) -> Past | None:
        arrays, lease = past.held
        outputs = lease and self._runner.queue_on(lease, {**given, **arrays}, past.length, width)
        return past.followed_by(outputs, arrays, lease, width) if outputs else None

    def read(self, past: Past, tokens: Array, gaps: DeviceArray | None, goes_on: bool) -> Past:
        """Steps through a prompt. `goes_on` says whether steps of single tokens may follow."""
        decoder, (batch, count) = self._decoder, tokens.shape
        if goes_on:
            self._expect(past.length, batch, count, gaps)
        self._variant(past.length, batch, count, gaps)  # It learns whether chunks are possible.
        if (end := past.length + count) > past.room:
            past = self._with_room(past, end)
        while left := end - past.length:
            if not decoder.has_cache:
                width = left
            elif not self.takes_chunks:
                width = left if decoder.takes_prompts and not past.length else 1
            else:
                width = max(self._chunk // batch, _NARROWEST_CHUNK)
                if decoder.turn and end > decoder.turn:  # The first step must be past it too.
                    width = max(width, decoder.turn + 1 - past.length)
            past = self.step(past, self.upload(tokens[:, count - left :][:, :width]), gaps)
        return past

    def _expect(self, length: int, batch: int, width: int, gaps: DeviceArray | None) -> None:
        """Has programs ready for such a prompt and then single tokens, so that a text which has
        begun does not stall. The second is planned while the first one's kernels are built."""

        def plan_tokens() -> None:
            with suppress(Error):  # It comes again with the step.
                self._variant(length + width, batch, 1, gaps)

        self._variant(length, batch, width, gaps, plan_tokens)
        plan_tokens()

    def cut(self, past: Past, length: int) -> Past:
        """For its first tokens. They are extended in place once `past` has been dropped."""
        cut = {name: past.arrays[name].prefix(length, axis) for name, axis in self._axes.items()}
        return Past((cut, None), length, past.room)

    def _with_room(self, past: Past, length: int) -> Past:
        """A run would make room by itself, but would hold the old cache and the new at once."""
        per_token = sum(_step_bytes(past.arrays[name], axis) for name, axis in self._axes.items())
        cheap = self._runner.stats.current_bytes // _SHARE_OF_THE_WEIGHTS // max(per_token, 1)
        room = length + max(length // _SPARE_SHARE, _LEAST_SPARE, cheap)
        room = -(-min(room, self._decoder.context or room) // _ALIGNMENT) * _ALIGNMENT
        for name, axis in self._axes.items():
            past.arrays[name] = past.arrays[name].with_room(room, axis)
        return replace(past, room=room)

    def _variant(
        self, length: int, batch: int, width: int, gaps: DeviceArray | None, *meanwhile: _Work
    ) -> Stepping:
        decoder = self._decoder
        is_first = not length and BRANCH in decoder.inputs
        is_single = not decoder.takes_prompts or (width == 1 and decoder.has_cache and not is_first)
        is_fixed = batch <= (self._most_fixed if is_single else 1)
        form = batch if is_fixed else None, is_single, gaps is not None, is_first
        if not (variant := self._variants.get(form)):
            options = self._runner.options
            singles_out_nodes = options.kernels or options.keep_float32 or not options.optimize
            variant = Stepping(decoder, *form, may_join_nodes=not singles_out_nodes)
            fits = self._plan(variant, not is_first, *meanwhile * (not is_single))
            # Some graphs' masks fit several tokens, or a cache, but not both.
            if not fits and not is_single:
                self.takes_chunks = False
                self._plan(variant, has_past=False)
            self._variants[form] = variant
        return variant

    def _plan(self, variant: Stepping, has_past: bool, *meanwhile: _Work) -> bool:
        """At usual sizes, so that the first prompt to come has no say in the kernels.

        False if the graph refuses them. If it refuses all others too, the real step will say why.
        """
        decoder, batch = self._decoder, variant.batch or _USUAL_BATCH
        most = (decoder.turn or decoder.context or 2 * _USUAL_PAST) // 2
        width = 1 if variant.is_single else min(most, self._chunk // batch)
        shapes = {NEW: [batch, width], **({GAPS: [batch, 1]} if variant.is_padded else {})}
        past = min(most, _USUAL_PAST) * has_past
        shapes |= {cache.port.name: cache.shape(batch, past) for cache in decoder.caches}
        try:
            self._runner.plan(shapes, variant, *meanwhile)
        except (InputError, ModelError):
            return False
        return True
