"""Inputs and outputs that are not ordinary tensors, as ordinary tensors.

A narrow type crosses in the type that carries it. A sequence or an optional comes in as its
elements end to end, with a vector of their shapes; it goes out as one tensor for each element, with
their count. A program is specialised on that vector, unless a sequence's sizes have changed: it is
then `Ragged`, and goes out as it came in.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
from onnx import ValueInfoProto

from anydnn.errors import InputError, ModelError, UnsupportedError
from anydnn.graph import movement
from anydnn.graph.leaves import constant
from anydnn.graph.node import Label, Value, labelled
from anydnn.graph.topology import Port
from anydnn.graph.trace import Graph, Trace
from anydnn.network.feed import converted
from anydnn.network.keys import Keyed
from anydnn.network.programs import Build
from anydnn.network.store import WeightStore
from anydnn.onnx.importing.importer import import_graph
from anydnn.onnx.importing.items import (
    STRING,
    Item,
    as_strings,
    carrier_of,
    digests_of,
    numbers_of,
    typed_as,
)
from anydnn.onnx.importing.keys import key_of
from anydnn.onnx.importing.ragged import Ragged
from anydnn.onnx.reading.parsing import Body
from anydnn.onnx.reading.tensors import NOT_A_TENSOR, tensor_port
from anydnn.records import record
from anydnn.tensor import dtype as dtypes
from anydnn.tensor.dtype import Array

_ABSENT = _DIFFERENT = -1
_MOST_AXES = 8
_SUMMARY = 2 + _MOST_AXES


def _summary(shapes: Sequence[tuple[int, ...]]) -> list[int]:
    """A sequence's length, minus one more than its rank, and the size of each axis.

    Reading sizes specialises a program on the negative ones alone.
    """
    if len({len(shape) for shape in shapes}) != 1 or len(shapes[0]) > _MOST_AXES:
        return [0] * _SUMMARY
    common = [
        sizes[0] if len(set(sizes)) == 1 else _DIFFERENT for sizes in zip(*shapes, strict=True)
    ]
    return [len(shapes), -1 - len(common), *common, *[0] * (_MOST_AXES - len(common))]


@record
class Crossing:
    """One input or output of a model."""

    element: Port
    is_sequence: bool = False
    is_optional: bool = False

    @staticmethod
    def of(declaration: ValueInfoProto) -> Crossing:
        declared = declaration.type
        if is_optional := declared.HasField("optional_type"):
            declared = declared.optional_type.elem_type
        if is_sequence := declared.HasField("sequence_type"):
            declared = declared.sequence_type.elem_type
        element = tensor_port(declaration.name, declared)
        if element.dtype == STRING and (is_sequence or is_optional):
            raise UnsupportedError(f"{element.name!r}: strings can only be in plain tensors")
        return Crossing(element, is_sequence, is_optional)

    @property
    def name(self) -> str:
        return self.element.name

    @property
    def is_tensor(self) -> bool:
        return not (self.is_sequence or self.is_optional)

    @property
    def is_plain(self) -> bool:
        """Whether it crosses as it is."""
        return self.is_tensor and self.element.dtype in dtypes.ALL

    @property
    def port(self) -> Port:
        """As the model declares it."""
        return self.element if self.is_tensor else Port(self.name, NOT_A_TENSOR, None)

    @property
    def _layout(self) -> str:
        return f"{self.name} (layout)"

    @property
    def _joined(self) -> str:
        return f"{self.name} (joined)"

    @property
    def _digests(self) -> str:
        return f"{self.name} (digests)"

    def carriers(self) -> list[Port]:
        """The inputs that a program has for this one."""
        if self.element.dtype == NOT_A_TENSOR:
            raise UnsupportedError(f"the input {self.name!r} is not declared as made of tensors")
        carrier = carrier_of(self.element.dtype)
        if self.is_tensor:
            return [replace(self.element, dtype=carrier)]
        return [Port(self.name, carrier, (None,)), Port(self._layout, dtypes.int64, (None,))]

    def encode(self, feed: Mapping[str, Any]) -> dict[str, Any]:
        if self.name not in feed and not self.is_optional:
            return {}
        given, dtype = feed.get(self.name), self.element.dtype
        if dtype == STRING:
            return {self.name: digests_of(as_strings(self.name, given))}
        if self.is_tensor:
            return {self.name: given if dtype in dtypes.ALL else self._carried(given)}
        if given is None and self.is_optional:
            arrays = []
        elif not self.is_sequence:
            arrays = [self._carried(given)]
        elif isinstance(given, Sequence):
            arrays = [self._carried(x) for x in given]
        else:
            raise InputError(
                f"the input {self.name!r} must be a list of arrays, not {type(given).__name__}"
            )
        layout = [
            _ABSENT if given is None else len(arrays),
            *(n for x in arrays for n in (x.ndim, *x.shape)),
            *_summary([x.shape for x in arrays]),
        ]
        joined = np.concatenate(arrays, None) if arrays else np.zeros(0, carrier_of(dtype))
        return {self.name: joined, self._layout: np.array(layout, np.int64)}

    def _carried(self, given: Any) -> Array:
        what, dtype = f"the input {self.name!r}", self.element.dtype
        if dtype in dtypes.ALL:
            return converted(what, given, dtype)
        if getattr(given, "dtype", None) == dtype:
            return np.asarray(given).astype(carrier_of(dtype))
        try:
            wide = converted(what, given, carrier_of(dtype))
        except InputError as error:
            raise InputError(str(error).replace(f"be {carrier_of(dtype)}", f"be {dtype}")) from None
        narrowed = wide.astype(dtype).astype(wide.dtype)
        is_float = dtypes.is_float(wide.dtype)
        lost = np.isfinite(narrowed) < np.isfinite(wide) if is_float else narrowed != wide
        if lost.any():
            raise InputError(f"{what} must be {dtype}, which cannot hold its value {wide[lost][0]}")
        return narrowed

    def unpack(self, inputs: Mapping[str, Value], trace: Trace) -> Item:
        if self.is_tensor:
            return typed_as(inputs[self.name], self.element.dtype)
        if self.is_sequence and (ragged := self._ragged(inputs, trace)):
            return ragged
        layout = iter(trace.read_array(inputs[self._layout]).tolist())
        length, start, elements = next(layout), 0, []
        for _ in range(length):
            shape = list(islice(layout, next(layout)))
            size = math.prod(shape)
            elements.append(movement.narrow(inputs[self.name], 0, start, size).reshape(shape))
            start += size
        return None if length == _ABSENT else elements if self.is_sequence else elements[0]

    def _ragged(self, inputs: Mapping[str, Value], trace: Trace) -> Ragged | None:
        joined, layout = inputs[self.name], inputs[self._layout]
        if isinstance(joined.size + layout.size, int):
            return None
        length, marker, *sizes = trace.read_sizes(
            movement.narrow(layout, 0, layout.size - _SUMMARY, _SUMMARY)
        )
        if marker >= 0:
            return None
        rank = -1 - int(marker)
        declared = [*(self.element.shape or ()), *[None] * rank]
        common = (
            None if size < 0 else fixed if isinstance(fixed, int) and size == fixed else size
            for size, fixed in zip(sizes[:rank], declared, strict=False)
        )
        table = movement.narrow(layout, 0, 1, length * (1 + rank)).reshape(length, 1 + rank)
        return Ragged(joined, table[:, 1:], tuple(common))

    def pack(self, item: Item) -> dict[str, Value]:
        if item is None:
            return {self._layout: constant(_ABSENT)}
        if isinstance(item, Ragged):
            return {self._joined: item.joined, self._layout: item.shapes}
        if not isinstance(item, list):
            return {self._digests if item.dtype == STRING else self.name: numbers_of(item)}
        return {self._layout: constant(len(item))} | {
            f"{self.name} ({n})": x for n, x in enumerate(item)
        }

    def decode(self, results: Mapping[str, Any], texts: Mapping[int, str] = {}) -> Any:
        """`texts` has the string for each digest."""
        if self._digests in results:
            if not texts:
                raise ModelError(f"the output {self.name!r} holds strings, but is not so declared")
            digests = np.asarray(results[self._digests])
            return np.array([texts[x] for x in digests.flat], object).reshape(digests.shape)
        if self._joined in results:
            shapes = np.asarray(results[self._layout])
            parts = np.split(np.asarray(results[self._joined]), np.cumsum(shapes.prod(1)))
            return [part.reshape(shape) for part, shape in zip(parts, shapes, strict=False)]
        if self.name not in results:
            length = int(np.asarray(results[self._layout]))
            elements = [results[f"{self.name} ({n})"] for n in range(length)]
            return None if length == _ABSENT else elements
        if self.element.dtype in (*dtypes.ALL, NOT_A_TENSOR, STRING):
            return results[self.name]
        return np.asarray(results[self.name]).astype(self.element.dtype)


def interface(
    body: Body, weights: WeightStore, entries: Sequence[Crossing], exits: Sequence[Crossing]
) -> tuple[list[Port], Build]:
    """What a Runner needs: the inputs of the programs, and what builds the graph from them."""

    def build(trace: Trace, inputs: Mapping[str, Value]) -> Graph:
        items = {}
        for entry in entries:
            with labelled(Label(entry.name, "input_layout")):
                items[entry.name] = entry.unpack(inputs, trace)
        results, updates = import_graph(body, weights, trace, items)
        outputs = {name: x for exit in exits for name, x in exit.pack(results[exit.name]).items()}
        return trace.finish(outputs, updates)

    ports = [port for entry in entries for port in entry.carriers()]
    return ports, Keyed(build, partial(key_of, body, weights, entries, exits), has_hints=True)
