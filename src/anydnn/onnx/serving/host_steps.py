"""Which of a model's nodes run on the host: those that need a string's characters, or a map."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from onnx import ModelProto, shape_inference

from anydnn.onnx.importing.converters.strings import cast_strings
from anydnn.onnx.importing.items import STRING
from anydnn.onnx.reading.parsing import Body, Step
from anydnn.onnx.reading.tensors import code_of, dtype_of
from anydnn.onnx.registry import CONVERTERS, ON_HOST, Converter
from anydnn.onnx.serving.editing import declaration
from anydnn.tensor.dtype import DType

_CAST, _IDENTITY = Converter(cast_strings), Converter(lambda x: x)


def _is(step: Step, *operators: str) -> bool:
    return step.operator in operators and isinstance(step.definition, Converter)


def casts_to_strings(step: Step) -> bool:
    return step.definition is CONVERTERS["", "Cast"] and step.attributes["to"] == code_of(STRING)


def _types_in(body: Body, skeleton: bytes) -> dict[str, DType]:
    """Those that the standard's inference finds."""
    proto = ModelProto.FromString(skeleton)
    declared = {port.name for port in proto.graph.input}
    proto.graph.input.extend(
        declaration(name, array.dtype, array.shape)
        for name, array in body.initializers.items()
        if name not in declared
    )
    with suppress(shape_inference.InferenceError, ValueError):
        proto = shape_inference.infer_shapes(proto)
    ports = (*proto.graph.input, *proto.graph.value_info, *proto.graph.output)
    return {x.name: dtype_of(code) for x in ports if (code := x.type.tensor_type.elem_type)}


def host_steps(body: Body, skeleton: bytes, maps: Sequence[str]) -> list[Step]:
    """In order, each with a converter that computes on the host. `maps` are inputs."""
    has_casts = any(_is(step, "Cast", "CastLike") for step in body.steps)
    types = _types_in(body, skeleton) if has_casts else {}
    steps, only_on_host = [], set(maps)
    for step in body.steps:
        if _is(step, *ON_HOST):
            steps.append(step)
            only_on_host.update(step.outputs if step.operator == "ZipMap" else ())
        elif _is(step, "Identity") and step.inputs[0] in only_on_host:
            steps.append(replace(step, definition=_IDENTITY))
            only_on_host.update(step.outputs)
        elif _is(step, "Cast", "CastLike"):
            to, source = step.attributes.get("to"), step.inputs[0]
            dtype = types.get(step.inputs[-1]) if to is None else dtype_of(to)
            is_text = source in types and types[source] == STRING
            if dtype is not None and is_text != (dtype == STRING):
                cast = replace(step, inputs=[source], attributes={"dtype": dtype}, definition=_CAST)
                steps.append(cast)
    return steps


def trailing(body: Body, steps: Sequence[Step]) -> set[str]:
    """The outputs of those host steps on which no device's work depends."""
    on_host = {name for step in steps for name in step.outputs}
    needed: set[str] = set()
    for step in reversed(body.steps):
        if on_host.isdisjoint(step.outputs) or not needed.isdisjoint(step.outputs):
            needed.update(step.needs, step.outputs)
    return on_host - needed
