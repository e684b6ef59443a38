"""The digest of a parsed graph: all that `import_graph` reads, but for the weights' elements."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

import onnx
from google.protobuf.message import Message

from anydnn.network.keys import NoKeyError, digest_of, parts_of
from anydnn.network.store import WeightStore
from anydnn.onnx.importing import randomness
from anydnn.onnx.reading.parsing import Body, Step
from anydnn.onnx.registry import CONVERTERS, Converter
from anydnn.tensor.dtype import Array


def key_of(body: Body, store: WeightStore, *others: object) -> str:
    """Like importing, it gives the store a random state if the graph may draw from one."""
    variables = set(store.names)

    def tensor(name: str, array: Array) -> object:
        if name in variables:
            return "variable", store.layout(name)
        return ("named", array.dtype, array.shape) if name in store.constants else array

    def step(x: Step) -> Step:
        if x.operator != "Constant" or (name := x.outputs[0]) not in store.constants:
            return x
        return replace(x, attributes={**x.attributes, "value": tensor(name, x.attributes["value"])})

    initializers: Any = {name: tensor(name, array) for name, array in body.initializers.items()}
    outline = replace(body, steps=list(map(step, body.steps)), initializers=initializers)
    return digest_of([onnx.__version__, outline, *others], partial(_parts, store))


def _parts(store: WeightStore, thing: Any) -> object:
    if isinstance(thing, Converter):
        if "stream" in thing.parameters:
            randomness.add_state(store)
        return thing.operator, thing.function, thing.forwards_to, thing.moves
    if isinstance(thing, onnx.defs.OpSchema):
        if thing.domain and not thing.domain.startswith("ai.onnx"):
            raise NoKeyError(f"the schema of {thing.name} is not the standard's")
        return thing.domain, thing.name, thing.since_version, CONVERTERS  # Its body may use any.
    if isinstance(thing, Message):
        return thing.SerializeToString(deterministic=True)
    return parts_of(thing)
