"""Runs a model that has strings, or decodes images.

Devices move and compare strings as digests. An operator that needs their characters runs on the
host, before the program, and so does whatever leads up to it.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from anydnn.errors import Error
from anydnn.graph.topology import Port
from anydnn.network.options import Options
from anydnn.network.programs import Build
from anydnn.network.runner import Runner
from anydnn.network.store import WeightStore
from anydnn.onnx.importing.items import STRING, as_strings, digest_of
from anydnn.onnx.reading.parsing import Body, Step, between
from anydnn.onnx.registry import ON_HOST, Converter
from anydnn.onnx.serving.boundary import Crossing, interface

_Crossings = tuple[Crossing, ...]


def _is_on_host(step: Step) -> bool:
    return step.operator in ON_HOST and isinstance(step.definition, Converter)


def needs_host(body: Body, crossings: Sequence[Crossing]) -> bool:
    return (
        any(crossing.element.dtype == STRING for crossing in crossings)
        or any(array.dtype == object for array in body.initializers.values())
        or any(map(_is_on_host, body.steps))
    )


def _strings_in(item: Any) -> Iterator[str]:
    if isinstance(item, str):
        yield item
    elif isinstance(item, np.ndarray) and item.dtype == object:
        yield from item.flat
    elif isinstance(item, Body):
        parts = [[step.definition, *step.attributes.values()] for step in item.steps]
        yield from _strings_in([*item.initializers.values(), *parts])
    elif isinstance(item, list):
        for part in item:
            yield from _strings_in(part)


def define_part(
    body: Body, weights: WeightStore, ends: tuple[_Crossings, _Crossings]
) -> tuple[list[Port], Build]:
    entries, exits = ends
    given = [entry.name for entry in entries if entry.name not in body.initializers]
    part = between(body.steps, given, [exit.name for exit in exits])
    return interface(replace(part, initializers=body.initializers), weights, entries, exits)


class HostPart:
    """`runner` is the model's own, and computes whatever follows the host's operators."""

    def __init__(self, body: Body, runner: Runner) -> None:
        self._body, self._runner = body, runner
        self._constants = {digest_of(text): text for text in ("", *_strings_in(body))}
        define = partial(define_part, body, runner.store)
        self._on_host = Runner(define, runner.store, Options(device="reference"))

    def run(
        self, entries: _Crossings, exits: _Crossings, feed: Mapping[str, Any]
    ) -> dict[str, Any]:
        feed, host_nodes = dict(feed), 0
        for step in filter(_is_on_host, self._body.steps):
            takes, gives = ON_HOST[step.operator]
            operands = tuple(Crossing(Port(name, takes, None)) for name in step.inputs)
            arrays = self._run_part(self._on_host, entries, operands, feed)
            assert isinstance(step.definition, Converter)
            try:
                inputs = [arrays[name] for name in step.inputs]
                results = step.definition(inputs, step.attributes, step.opset, len(step.outputs))
            except Error as error:
                raise type(error)(f"{step}: {error}") from None
            named = zip(step.outputs, gives, results, strict=False)
            for name, dtype, result in named:
                entries += (Crossing(Port(name, dtype, None)),)
                feed[name] = result
            host_nodes += 1 + self._on_host.stats.host_nodes
        self._runner.stats.host_nodes = 0
        outputs = self._run_part(self._runner, entries, exits, feed)
        self._runner.stats.host_nodes += host_nodes
        return outputs

    def _run_part(
        self, runner: Runner, entries: _Crossings, exits: _Crossings, feed: Mapping[str, Any]
    ) -> dict[str, Any]:
        encoded, texts = dict(feed), dict(self._constants)
        for entry in entries:
            encoded |= entry.encode(feed)
            if entry.element.dtype == STRING and entry.name in feed:
                texts |= {digest_of(x): x for x in as_strings(entry.name, feed[entry.name]).flat}
        results = runner.run(encoded, (entries, exits))
        if runner.options.outputs is not None:
            return results
        return {exit.name: exit.decode(results, texts) for exit in exits}
