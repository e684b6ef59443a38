"""Sequences and optionals. They exist only while the graph is built: as lists, and as None."""

from __future__ import annotations

from typing import Any

from anydnn import ops
from anydnn.errors import InputError
from anydnn.graph.leaves import constant
from anydnn.graph.node import Value, normalize_axis
from anydnn.onnx.importing.converters.shapes import split_into
from anydnn.onnx.importing.items import Item, Subgraph
from anydnn.onnx.importing.parameters import as_sizes
from anydnn.onnx.reading import limits
from anydnn.onnx.registry import converts
from anydnn.tensor import dtype as dtypes


def _position(position: int, sequence: list[Value], may_be_end: bool = False) -> int:
    if not -len(sequence) <= position < len(sequence) + may_be_end:
        raise InputError(f"the position {position} is outside a sequence of {len(sequence)}")
    return position + len(sequence) if position < 0 else position


@converts("SequenceEmpty")
def sequence_empty(*, dtype: int = 1) -> list[Value]:
    return []


@converts("SequenceConstruct")
def sequence_construct(*tensors: Value) -> list[Value]:
    return list(tensors)


@converts("SequenceLength")
def sequence_length(sequence: list[Value]) -> Value:
    return constant(len(sequence), dtypes.int64)


@converts("SequenceAt")
def sequence_at(sequence: list[Value], position: int) -> Value:
    return sequence[_position(position, sequence)]


@converts("SequenceInsert")
def sequence_insert(sequence: list[Value], x: Value, position: int | None = None) -> list[Value]:
    at = len(sequence) if position is None else _position(position, sequence, may_be_end=True)
    return [*sequence[:at], x, *sequence[at:]]


@converts("SequenceErase")
def sequence_erase(sequence: list[Value], position: int = -1) -> list[Value]:
    at = _position(position, sequence)
    return [*sequence[:at], *sequence[at + 1 :]]


@converts("ConcatFromSequence")
def concat_from_sequence(sequence: list[Value], *, axis: int, new_axis: int = 0) -> Value:
    return (ops.stack if new_axis else ops.concatenate)(sequence, axis)


@converts("SplitToSequence")
def split_to_sequence(
    x: Value, split: Value | None = None, *, axis: int = 0, keepdims: int = 1
) -> list[Value]:
    axis = normalize_axis(axis, x.ndim)
    if split is not None and split.ndim:
        return split_into(x, as_sizes(split), axis)
    size, length = x.shape[axis], 1 if split is None else as_sizes(split)[0]
    limits.check(size // length, limits.LIST_LENGTH, "the length of a sequence")
    parts = split_into(x, [length] * (size // length) + [size % length] * bool(size % length), axis)
    return parts if keepdims or split is not None else [ops.squeeze(part, axis) for part in parts]


@converts("SequenceMap")
def sequence_map(
    sequence: list[Value], *others: Item, body: Subgraph, outputs: int
) -> tuple[Any, ...]:
    columns = (item if isinstance(item, list) else [item] * len(sequence) for item in others)
    results = [body(*row) for row in zip(sequence, *columns, strict=True)]
    return tuple([result[output] for result in results] for output in range(outputs))


@converts("Optional")
def optional(item: Item = None, *, type: object = None) -> Item:
    return item


@converts("OptionalHasElement")
def optional_has_element(item: Item = None) -> Value:
    return constant(item is not None)


@converts("OptionalGetElement")
def optional_get_element(item: Item = None) -> Item:
    if item is None:
        raise InputError("the optional is empty")
    return item
