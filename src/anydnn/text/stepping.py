"""A decoder's step as one graph: from new tokens and the cache, to the next logits and cache.

The mask and the positions follow from sizes, so they are made inside it: a step uploads nothing.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from anydnn import ops
from anydnn.errors import UnsupportedError
from anydnn.expr.size import Size
from anydnn.graph.leaves import as_value, constant
from anydnn.graph.movement import narrow
from anydnn.graph.node import Label, Value
from anydnn.graph.topology import Port
from anydnn.graph.trace import Graph, Trace
from anydnn.network.keys import Keyed
from anydnn.network.programs import Build
from anydnn.network.store import WeightStore
from anydnn.onnx.importing.importer import import_graph
from anydnn.onnx.importing.keys import key_of
from anydnn.onnx.reading.parsing import Body
from anydnn.onnx.serving.model import Wrapping
from anydnn.text.decoder import (
    BATCH,
    BRANCH,
    HISTORY,
    LOGITS_TO_KEEP,
    MASK,
    POSITIONS,
    Decoder,
)
from anydnn.text.editing import (
    HIDING,
    PLACES,
    WIDTHS,
    for_last_token,
    for_left_padding,
    with_projections_joined,
)
from anydnn.text.sampling import likeliest

NEW, GAPS, LOGITS = "(new tokens)", "(padding)", "(next logits)"
"""The padding is the number of tokens on the left of each sequence."""
LIKELIEST = "(likeliest tokens)"
"""It costs a step two launches, and saves a greedy text a whole run for each token."""

_INT64 = np.dtype(np.int64)
_HIDDEN = -1e30  # Finite, or a token of the padding would attend to nothing, and give NaN.


@dataclass(frozen=True)
class Stepping(Wrapping):
    """Each has one program, for any length of the cache."""

    decoder: Decoder
    batch: int | None
    """None if it takes any number of sequences."""
    is_single: bool
    """Whether each sequence gets one token."""
    is_padded: bool
    is_first: bool
    """For a graph with a branch of its own for an empty cache."""
    may_join_nodes: bool

    def define(self, body: Body, store: WeightStore) -> tuple[Sequence[Port], Build]:
        decoder = self.decoder
        ports = [
            Port(NEW, _INT64, (BATCH, 1 if self.is_single else "tokens")),
            *[Port(GAPS, _INT64, (BATCH, 1))] * self.is_padded,
            *(cache.port for cache in decoder.caches),
        ]
        if self.batch:
            ports = [
                replace(x, shape=tuple(self.batch if n == BATCH else n for n in x.shape or ()))
                for x in ports
            ]
        # The last of a fixed number of tokens is padding, unless a cache holds the others.
        if len(decoder.logits.shape or ()) == 3 and not decoder.fixed_width:
            varying = decoder.flow.reached([*decoder.inputs, *(x.name for x in ports)], ())
            body = for_last_token(body, body.outputs.index(decoder.logits.name), varying)
        if self.may_join_nodes:
            body = with_projections_joined(body)
        if self.is_padded and decoder.padding == "bias":
            body = for_left_padding(body)
        facts = "step", ports, [*decoder.inputs.values()], decoder.caches, decoder.logits
        key = partial(key_of, body, store, facts, decoder.padding, self.is_first)
        return ports, Keyed(partial(self._build, body, store), key, varies=True)

    def _build(
        self, body: Body, store: WeightStore, trace: Trace, inputs: Mapping[str, Value]
    ) -> Graph:
        decoder, tokens = self.decoder, inputs[NEW]
        given = {cache.port.name: inputs[cache.port.name] for cache in decoder.caches}
        past = next(given[x.port.name].shape[x.axis] for x in decoder.caches if x.axis is not None)
        total, outputs = past + tokens.shape[1], {}
        with trace.node(Label("(the step's inputs)", "generation")) as made:
            if HISTORY in given:
                outputs[HISTORY] = ops.concatenate([given.pop(HISTORY), tokens], 1)
            if not decoder.has_cache:
                tokens, past = outputs[HISTORY], 0
                if decoder.fixed_width:
                    tokens = ops.pad(tokens, [0, (0, decoder.fixed_width - total)])
            derived = self._derived(tokens, past, total, inputs.get(GAPS))
            made += derived.values()
        results, updates = import_graph(body, store, trace, given | derived)
        with trace.node(Label(LOGITS, "generation")) as made:
            logits = results[decoder.logits.name]
            assert isinstance(logits, Value)
            if logits.ndim == 3:
                is_filled = decoder.fixed_width and not decoder.has_cache
                logits = narrow(logits, 1, (total if is_filled else logits.shape[1]) - 1, 1)
            made.append(ops.flatten(logits, 1).astype(np.float32))
        with trace.node(Label(LIKELIEST, "generation")) as picked:
            picked.append(likeliest(made[0]))
        for cache in decoder.caches:
            if isinstance(present := results.get(cache.output), Value):
                outputs[cache.port.name] = present
                if cache.axis is not None and present.shape[cache.axis] != total:
                    raise UnsupportedError(
                        f"the cache {cache.output!r} drops tokens, so positions would be lost"
                    )
        return trace.finish({LOGITS: made[0], LIKELIEST: picked[0], **outputs}, updates)

    def _derived(
        self, tokens: Value, past: Size, total: Size, gaps: Value | None
    ) -> dict[str, Value]:
        """All the graph's inputs but the cache."""
        decoder, (batch, width) = self.decoder, tokens.shape
        slots, places = ops.arange(past + width), ops.arange(past, past + width)
        mask, positions, derived = constant(True), places, {}
        if gaps is not None:
            positions = ops.maximum(places - gaps, 0)
            if decoder.padding == "mask":
                mask = slots >= gaps
            else:
                derived[HIDING] = ((slots < gaps).astype(np.float32) * _HIDDEN)[:, None, None]
                derived[PLACES] = positions
                derived[WIDTHS] = ops.broadcast(as_value(width), (batch,))
        elif decoder.fixed_width and not decoder.has_cache:
            mask = slots < total
        values = {
            decoder.tokens.name: (tokens, tokens.shape),
            MASK: (mask, (batch, past + width)),
            POSITIONS: (positions, (batch, width)),
            "cache_position": (places, (width,)),
            "token_type_ids": (constant(0), (batch, width)),
            BRANCH: (constant(not self.is_first), ()),
            **dict.fromkeys(LOGITS_TO_KEEP, (constant(1), ())),
        }
        for name, port in decoder.inputs.items():
            value, shape = values[name]
            # Positions may have a leading axis of three, and a flag one of one.
            leading = port.shape[: len(port.shape) - len(shape)] if port.shape else ()
            shape = (*(n if isinstance(n, int) else 1 for n in leading), *shape)
            derived[name] = ops.broadcast(value.astype(port.dtype), shape)
        return derived
