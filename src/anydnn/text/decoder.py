"""What a decoder's inputs and outputs mean, and what its graph allows."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from typing import Literal

import numpy as np
from onnx import ModelProto

from anydnn.errors import InputError, UnsupportedError
from anydnn.graph.topology import Port
from anydnn.onnx import Model
from anydnn.onnx.reading.angles import LONG_ANGLES_FROM
from anydnn.onnx.reading.parsing import Step
from anydnn.text.configs import Configs
from anydnn.text.flow import SHAPES, Flow, operand

BATCH, PAST = "batch", "past"
TOKENS, MASK, POSITIONS = "input_ids", "attention_mask", "position_ids"
BRANCH, HISTORY = "use_cache_branch", "(earlier tokens)"
GROUPED = "GroupQueryAttention"
LOGITS_TO_KEEP = "num_logits_to_keep", "logits_to_keep"

_DERIVED = MASK, POSITIONS, BRANCH, "cache_position", "token_type_ids", *LOGITS_TO_KEEP
_TENSE = re.compile("^(past|present)(_key_values)?")
_SMALLEST_VOCABULARY = 256


class GroupedOperand(IntEnum):
    COSINES, POSITIONS, BIAS, WIDTHS = 7, 9, 10, 16


_ANGLES = {GROUPED: GroupedOperand.COSINES, "RotaryEmbedding": 2}


@dataclass(frozen=True)
class Cache:
    """An input that each step takes from an output of the step before."""

    port: Port
    """Its sizes are numbers, BATCH, PAST, or a name that `folded` explains."""
    output: str
    folded: int = 1
    """The entries of the batch's axis for each sequence: some exports put the heads there."""

    @property
    def axis(self) -> int | None:
        """The one that has an entry for each token. A window or a recurrent state has none."""
        sizes = self.port.shape or ()
        return sizes.index(PAST) if PAST in sizes else None

    def shape(self, batch: int, past: int) -> list[int]:
        sizes = self.port.shape or ()
        return [
            n if isinstance(n, int) else past if n == PAST else batch * self.folded for n in sizes
        ]


class Decoder:
    """All of it is read from the graph, and from the conventions by which exporters name things."""

    def __init__(self, model: Model, configs: Configs) -> None:
        if model.options.outputs is not None:
            raise InputError("a Generator needs the model's own outputs, so it takes no outputs=")
        self.body, self._model, self._configs = model.body, model, configs
        self.flow = Flow(model.body)
        outputs, pairs = {port.name: port for port in model.outputs}, dict(_paired(model))
        self.inputs = {port.name: port for port in model.inputs if port.name not in pairs}
        self.tokens = self._token_input()
        self.logits = outputs.get("logits", model.outputs[0])
        if not model.has_plain_inputs or not _may_be_logits(self.logits):
            raise UnsupportedError(f"the model is no decoder: it gives {[*outputs][:4]}, no logits")
        if configs.architectures and not is_decoder(model, configs):
            raise UnsupportedError(f"the model is no decoder, but a {configs.architectures}")
        self.fixed_batch, self.fixed_width = map(_fixed, self.tokens.shape or (None, None))
        self.caches = [self._cache(x, pairs[x.name]) for x in model.inputs if x.name in pairs]
        self.has_cache = bool(self.caches)
        self._check_sizes()
        self.can_rewind = all(cache.axis is not None for cache in self.caches)
        if all(cache.axis is None for cache in self.caches):
            self.caches.append(Cache(Port(HISTORY, np.dtype(np.int64), (BATCH, PAST)), HISTORY))
        self.padding = self._padding()
        self.context = min(self._contexts(), default=None)
        self.turn = min(self._turns(), default=None)
        """A length beyond which every position is encoded otherwise, so the cache is void."""

    @property
    def vocabulary(self) -> int | None:
        return _fixed((self.logits.shape or (None,))[-1])

    @property
    def takes_prompts(self) -> bool:
        """Whether a step may have several tokens."""
        return not (self.has_cache and self.fixed_width)

    def _token_input(self) -> Port:
        others = [port for name, port in self.inputs.items() if name not in _DERIVED]
        tokens = self.inputs.get(TOKENS) or next(iter(others), None)
        if not tokens or tokens.dtype.kind not in "iu" or len(tokens.shape or "..") != 2:
            names = [*self.inputs][:4]
            raise UnsupportedError(f"the model is no decoder: it takes {names}, not token ids")
        if unknown := [port.name for port in others if port is not tokens]:
            raise UnsupportedError(
                f"a Generator runs a decoder on text alone, but this one also takes {unknown[:4]}"
            )
        return tokens

    def _check_sizes(self) -> None:
        mask = self.inputs.get(MASK)
        if mask and len(mask.shape or "..") != 2:
            raise UnsupportedError(f"{MASK} must be (batch, tokens), but it is {mask.shape}")
        has_fixed_mask = bool(mask and mask.shape and _fixed(mask.shape[1]))
        is_static = self.has_cache and (has_fixed_mask or (self.fixed_width or 1) > 1)
        if is_static or (self.fixed_batch or 1) > 1:
            raise UnsupportedError(
                "the model was exported for fixed sizes; export it with a free batch and length"
            )

    def _cache(self, port: Port, output: str) -> Cache:
        if port.shape is None:
            raise UnsupportedError(f"the cache {port.name!r} has no declared shape")
        shape, folded = list(port.shape), 1
        batch = (self.tokens.shape or (None,))[0]
        free = [axis for axis, size in enumerate(shape) if not isinstance(size, int)]
        if not self.fixed_batch and free:
            named = (a for a in free if shape[a] == batch is not None or "batch" in str(shape[a]))
            free.remove(axis := next(named, free[0]))
            if "head" in str(shape[axis]):
                folded = self._setting(port, "n_head", "num_attention_heads")
            shape[axis] = BATCH if folded == 1 else f"{BATCH} x heads"
        if len(free) > 1 and free[-1] == len(shape) - 1:
            shape[free.pop()] = self._head_size(port)
        if len(free) > 1:
            raise UnsupportedError(f"the cache {port.name!r} has too many free axes: {port.shape}")
        for axis in free:
            shape[axis] = self._window(port) or PAST
        return Cache(Port(port.name, port.dtype, tuple(shape)), output, folded)

    def _window(self, port: Port) -> int | None:
        """The length of a cache that forgets."""
        for step in self.flow.of_kind(GROUPED):
            if port.name in step.inputs and step.attributes.get("sliding_window_cache"):
                return int(step.attributes["local_window_size"])
        return None

    def _head_size(self, port: Port) -> int:
        """The cache's own declaration leaves it free, but that of attention's result does not."""
        attending = self.flow.of_kind(GROUPED, "MultiHeadAttention")
        for step in [x for x in attending if port.name in x.inputs] or attending:
            if (width := self._widths.get(step.outputs[0])) and step.attributes.get("num_heads"):
                return int(width // step.attributes["num_heads"])
        return self._setting(port, "head_size", "head_dim")

    @cached_property
    def _widths(self) -> dict[str, int]:
        declared = ModelProto.FromString(self._model.skeleton).graph.value_info
        shapes = ((x.name, x.type.tensor_type.shape.dim) for x in declared)
        return {name: axes[-1].dim_value for name, axes in shapes if axes}

    def _setting(self, port: Port, *keys: str) -> int:
        if not (size := self._configs.find(int, *keys)) or size < 0:
            raise UnsupportedError(
                f"the cache {port.name!r} has the shape {port.shape}, and no config gives {keys[0]}"
            )
        return int(size)

    def _padding(self) -> Literal["mask", "bias"] | None:
        """What hides the padding on the left of a batch's shorter prompts, if anything can."""
        if MASK not in self.inputs or not self.takes_prompts:
            return None
        # Without position_ids, a graph may count the padding among the positions.
        is_placed = self.logits.name in self.flow.reached(self.inputs.keys() & {POSITIONS})
        if grouped := self.flow.of_kind(GROUPED):
            is_rotary = self.flow.of_kind("RotaryEmbedding") or any(
                step.attributes.get("do_rotary") for step in grouped
            )
            return "bias" if (is_placed or is_rotary) and self._is_all_grouped(grouped) else None
        masked = self.flow.reached([MASK])
        of_mask_alone = masked - self.flow.reached([self.tokens.name])
        is_counted = any(x.inputs[0] in of_mask_alone for x in self.flow.of_kind("ReduceSum"))
        is_hidden = self.logits.name in masked and self.can_rewind and not is_counted
        return "mask" if is_placed and is_hidden else None

    def _is_all_grouped(self, grouped: Sequence[Step]) -> bool:
        """Whether these nodes alone read the caches and the mask, and may be given a bias."""
        read = {HISTORY, *(name for step in grouped for name in step.inputs)}
        return (
            len(grouped) == sum(step.operator == GROUPED for step in self.body.steps)
            and all(cache.port.name in read for cache in self.caches)
            and all(operand(x, GroupedOperand.POSITIONS) in ("", POSITIONS) for x in grouped)
            and not any(operand(x, GroupedOperand.WIDTHS) for x in grouped)
            and self.logits.name not in self.flow.reached([MASK], (*SHAPES, GROUPED))
        )

    def _contexts(self) -> Iterator[int]:
        """The config's, and the length of each table that has a row for each position."""
        yield from filter(None, [self._configs.context, not self.has_cache and self.fixed_width])
        for step in self.flow.steps:
            is_placing = step.operator == "Gather" and step.inputs[1] == POSITIONS
            if step.operator in _ANGLES or (is_placing and not step.attributes.get("axis")):
                table = self.flow.constant(operand(step, _ANGLES.get(step.operator, 0)))
                if np.ndim(table) == 2:
                    yield table.shape[0] - step.attributes.get(LONG_ANGLES_FROM, 0)

    def _turns(self) -> Iterator[int]:
        """Each number that the graph compares the length, or the last position, with."""
        starts = (step.attributes.get(LONG_ANGLES_FROM) for step in self.flow.of_kind(GROUPED))
        yield from filter(None, starts)
        for step in self.flow.of_kind("Greater", "GreaterOrEqual"):
            source = self.flow.producers.get(step.inputs[0])
            bound = self.flow.constant(step.inputs[1])
            if source is None or bound is None or np.size(bound) != 1:
                continue
            measured = self.flow.producers.get(operand(source, 0))
            is_length = source.operator == "Gather" and bool(
                measured and measured.operator == "Shape" and measured.inputs[0] == MASK
            )
            if is_length or (source.operator, operand(source, 0)) == ("ReduceMax", POSITIONS):
                length = int(np.asarray(bound).item()) + (not is_length)
                if (turn := length - (step.operator == "GreaterOrEqual")) > 1:
                    yield turn


def is_decoder(model: Model, configs: Configs) -> bool:
    """Without a cache, only its config, or else the width of its logits, tells it from others."""
    if any(_paired(model)):
        return True
    if kinds := configs.architectures:
        return bool(re.search("CausalLM|LMHeadModel", kinds))
    shape = (logits := model.outputs[0]).shape or ()
    width = _fixed(shape[-1]) if len(shape) == 3 and "logits" in logits.name else 0
    return width is None or width >= _SMALLEST_VOCABULARY


def _paired(model: Model) -> Iterator[tuple[str, str]]:
    """Each input called past-something, with the output called present-the-same."""
    names = (port.name for port in model.outputs if port.name.startswith("present"))
    outputs = {_TENSE.sub("", name): name for name in names}
    for port in model.inputs:
        if port.name.startswith("past") and (output := outputs.get(_TENSE.sub("", port.name))):
            yield port.name, output


def _may_be_logits(port: Port) -> bool:
    is_named_otherwise = re.search("hidden|embedding|present", port.name)
    return len(port.shape or "...") in (2, 3) and not is_named_otherwise


def _fixed(size: int | str | None) -> int | None:
    return size if isinstance(size, int) else None
