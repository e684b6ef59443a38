"""Runs a model that has strings or maps, or decodes images.

Devices move and compare strings as digests. An operator that needs their characters, or a map,
runs on the host: after the program if it can, and otherwise before, with whatever leads up to it.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from numbers import Integral
from typing import Any

import numpy as np
from onnx import TypeProto, ValueInfoProto

from anydnn.errors import Error, InputError, ModelError
from anydnn.graph.topology import Port
from anydnn.network.feed import converted
from anydnn.network.options import Options
from anydnn.network.programs import Build
from anydnn.network.runner import Runner
from anydnn.network.store import WeightStore
from anydnn.onnx.importing.items import STRING, UNUSED, MapOf, as_strings, digest_of
from anydnn.onnx.reading.parsing import Body, Step, between
from anydnn.onnx.reading.tensors import NOT_A_TENSOR, dtype_of
from anydnn.onnx.registry import ON_HOST, Converter
from anydnn.onnx.serving.boundary import Crossing, interface
from anydnn.onnx.serving.host_steps import casts_to_strings, host_steps, trailing
from anydnn.runtime import DeviceArray

_Crossings = tuple[Crossing, ...]


def maps_among(inputs: Iterable[ValueInfoProto]) -> dict[str, TypeProto.Map]:
    return {x.name: x.type.map_type for x in inputs if x.type.HasField("map_type")}


def needs_host(body: Body, crossings: Sequence[Crossing]) -> bool:
    def has_strings(step: Step) -> bool:
        is_listed = any(name.endswith("_strings") for name in step.attributes)
        return is_listed or casts_to_strings(step) or any(map(_is_text, step.attributes.values()))

    return (
        any(crossing.element.dtype == STRING for crossing in crossings)
        or any(map(_is_text, body.initializers.values()))
        or any(step.operator in ON_HOST or has_strings(step) for step in body.steps)
    )


def _is_text(item: Any) -> bool:
    return isinstance(item, np.ndarray) and item.dtype == object


def _strings_in(item: Any) -> Iterator[str]:
    if isinstance(item, str):
        yield item
    elif _is_text(item):
        yield from item.flat
    elif isinstance(item, list) and item and isinstance(item[0], str):
        yield from item
    elif isinstance(item, Body):
        parts = (x for step in item.steps for x in (step.definition, *step.attributes.values()))
        for part in (*item.initializers.values(), *parts):
            yield from _strings_in(part)


def _as_map(name: str, given: Any, declared: TypeProto.Map) -> MapOf:
    """Like onnxruntime, it takes a dict, alone or in a list."""
    if isinstance(given, list | np.ndarray) and np.size(given) == 1:
        given = np.asarray(given, object).item()
    is_named = dtype_of(declared.key_type) == STRING
    kind, words = (str, "strings") if is_named else (Integral, "integers")
    if not isinstance(given, Mapping) or not all(isinstance(key, kind) for key in given):
        raise InputError(f"the input {name!r} must be one dict whose keys are {words}")
    dtype, values = dtype_of(declared.value_type.tensor_type.elem_type), list(given.values())
    what = f"the input {name!r}"
    array = as_strings(name, values) if dtype == STRING else converted(what, values, dtype)
    if array.ndim != 1:
        raise InputError(f"{what} must have a single value for each key")
    return MapOf(list(given), array)


def _computed(step: Step, known: Mapping[str, Any]) -> dict[str, Any]:
    assert isinstance(step.definition, Converter)
    given = (known[name] for name in step.inputs)
    inputs: list[Any] = [x.numpy() if isinstance(x, DeviceArray) else x for x in given]
    takes_a_map = step.operator in ("CastMap", "DictVectorizer")
    kind = object if step.operator == "Identity" else MapOf if takes_a_map else np.ndarray
    try:
        if not all(isinstance(x, kind) for x in inputs):
            raise ModelError(f"its input must be a {'map' if takes_a_map else 'tensor'}")
        results = step.definition(inputs, step.attributes, step.opset, len(step.outputs))
    except Error as error:
        raise type(error)(f"{step}: {error}") from None
    return dict(zip(step.outputs, results, strict=False))


def _undeclared(names: Iterable[str]) -> _Crossings:
    return tuple(Crossing(Port(name, NOT_A_TENSOR, None)) for name in dict.fromkeys(names))


def define_part(
    body: Body, weights: WeightStore, ends: tuple[_Crossings, _Crossings]
) -> tuple[list[Port], Build]:
    entries, exits = ends
    given = [entry.name for entry in entries if entry.name not in body.initializers]
    part = between(body.steps, given, [exit.name for exit in exits])
    return interface(replace(part, initializers=body.initializers), weights, entries, exits)


class HostPart:
    """`runner` is the model's own, and computes all but the host's operators and their sources."""

    def __init__(
        self, body: Body, skeleton: bytes, maps: Mapping[str, TypeProto.Map], runner: Runner
    ) -> None:
        self._runner, self._maps = runner, maps
        steps = host_steps(body, skeleton, list(maps))
        self._later = trailing(body, steps)
        self._before = [step for step in steps if not self._later.issuperset(step.outputs)]
        self._after = [step for step in steps if self._later.issuperset(step.outputs)]
        self._constants = {digest_of(text): text for text in {"", UNUSED, *_strings_in(body)}}
        define = partial(define_part, body, runner.store)
        self._on_host = Runner(define, runner.store, Options(device="reference"))

    def run(
        self, entries: _Crossings, exits: _Crossings, feed: Mapping[str, Any]
    ) -> dict[str, Any]:
        feed, host_nodes = dict(feed), len(self._before) + len(self._after)
        entries = tuple(entry for entry in entries if entry.name not in self._maps)
        known: dict[str, Any] = {
            name: _as_map(name, feed.pop(name, None), kind) for name, kind in self._maps.items()
        }
        for step in self._before:
            if operands := _undeclared(name for name in step.inputs if name not in known):
                known |= self._run_part(self._on_host, entries, operands, feed)
                host_nodes += self._on_host.stats.host_nodes
            known |= _computed(step, known)
            for name in step.outputs:
                if isinstance(x := known[name], np.ndarray):
                    entries += (Crossing(Port(name, STRING if _is_text(x) else x.dtype, None)),)
                    feed[name] = x
        wanted = {exit.name: exit for exit in exits}
        operands = _undeclared(name for step in self._after for name in step.inputs)
        wanted |= {x.name: x for x in operands if x.name not in wanted and x.name not in known}
        own = tuple(exit for name, exit in wanted.items() if name not in self._later)
        self._runner.stats.host_nodes = 0
        outputs = self._run_part(self._runner, entries, own, feed)
        self._runner.stats.host_nodes += host_nodes
        if self._runner.options.outputs is not None:
            return outputs
        known |= outputs
        for step in self._after:
            known |= _computed(step, known)
        return {exit.name: known[exit.name] for exit in exits}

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
