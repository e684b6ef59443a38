"""Inputs and outputs that are not ordinary tensors, as ordinary tensors.

A narrow type crosses in the type that carries it. A sequence or an optional comes in as its
elements end to end, with a vector of their shapes that the program is specialised on; it goes out
as one tensor for each element, with their count.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np
from onnx import ValueInfoProto

from anydnn.errors import InputError, UnsupportedError
from anydnn.graph import movement
from anydnn.graph.leaves import constant
from anydnn.graph.node import Value
from anydnn.graph.topology import Port
from anydnn.graph.trace import Trace
from anydnn.onnx.items import Item, carrier_of, numbers_of, typed_as
from anydnn.onnx.tensors import NOT_A_TENSOR, tensor_port
from anydnn.tensor import dtype as dtypes

_ABSENT = -1


@dataclass(frozen=True)
class Crossing:
    """One input or output of a model."""

    element: Port
    is_sequence: bool
    is_optional: bool

    @staticmethod
    def of(declaration: ValueInfoProto) -> Crossing:
        declared = declaration.type
        if is_optional := declared.HasField("optional_type"):
            declared = declared.optional_type.elem_type
        if is_sequence := declared.HasField("sequence_type"):
            declared = declared.sequence_type.elem_type
        return Crossing(tensor_port(declaration.name, declared), is_sequence, is_optional)

    @property
    def name(self) -> str:
        return self.element.name

    @property
    def is_tensor(self) -> bool:
        return not (self.is_sequence or self.is_optional)

    @property
    def port(self) -> Port:
        """As the model declares it."""
        return self.element if self.is_tensor else Port(self.name, NOT_A_TENSOR, None)

    @property
    def _layout(self) -> str:
        return f"{self.name} (layout)"

    def carriers(self) -> list[Port]:
        """The inputs that a program has for this one."""
        if self.element.dtype == NOT_A_TENSOR:
            raise UnsupportedError(f"the input {self.name!r} is not declared as made of tensors")
        carrier = carrier_of(self.element.dtype)
        if self.is_tensor:
            return [replace(self.element, dtype=carrier)]
        return [Port(self.name, carrier, (None,)), Port(self._layout, dtypes.int64, (None,))]

    def encode(self, given: Any) -> dict[str, Any]:
        dtype = self.element.dtype
        if self.is_tensor:
            is_ordinary = dtype in dtypes.ALL
            return {
                self.name: given
                if is_ordinary
                else np.asarray(given, dtype).astype(carrier_of(dtype))
            }
        if self.is_sequence and not (
            isinstance(given, Sequence) or (given is None and self.is_optional)
        ):
            raise InputError(
                f"the input {self.name!r} must be a list of arrays, not {type(given).__name__}"
            )
        arrays = [
            np.asarray(x) for x in ([] if given is None else given if self.is_sequence else [given])
        ]
        layout = [
            _ABSENT if given is None else len(arrays),
            *(n for x in arrays for n in (x.ndim, *x.shape)),
        ]
        joined = np.concatenate(arrays, None) if arrays else np.zeros(0, carrier_of(dtype))
        return {self.name: joined, self._layout: np.array(layout, np.int64)}

    def unpack(self, inputs: Mapping[str, Value], trace: Trace) -> Item:
        if self.is_tensor:
            return typed_as(inputs[self.name], self.element.dtype)
        layout = iter(trace.read_array(inputs[self._layout]).tolist())
        length, start, elements = next(layout), 0, []
        for _ in range(length):
            shape = list(islice(layout, next(layout)))
            elements.append(
                movement.narrow(inputs[self.name], 0, start, math.prod(shape)).reshape(shape)
            )
            start += math.prod(shape)
        return None if length == _ABSENT else elements if self.is_sequence else elements[0]

    def pack(self, item: Item) -> dict[str, Value]:
        if item is None:
            return {self._layout: constant(_ABSENT)}
        if not isinstance(item, list):
            return {self.name: numbers_of(item)}
        return {self._layout: constant(len(item))} | {
            f"{self.name} ({n})": x for n, x in enumerate(item)
        }

    def decode(self, results: Mapping[str, Any]) -> Any:
        if self.name not in results:
            length = int(np.asarray(results[self._layout]))
            return (
                None
                if length == _ABSENT
                else [results[f"{self.name} ({n})"] for n in range(length)]
            )
        is_narrow = self.element.dtype not in (*dtypes.ALL, NOT_A_TENSOR)
        return (
            np.asarray(results[self.name]).astype(self.element.dtype)
            if is_narrow
            else results[self.name]
        )
