"""Sequences and optionals. They exist only while the graph is built: as lists, and as None.

A sequence from an input whose shapes change is `Ragged`, until an operator needs it as a list.
"""

from __future__ import annotations

from typing import Any

from anydnn import ops
from anydnn.errors import InputError
from anydnn.expr.size import Size, present
from anydnn.graph.compute import check_index
from anydnn.graph.leaves import constant
from anydnn.graph.node import Value, normalize_axis
from anydnn.onnx.importing.converters.control import mapped_on_device
from anydnn.onnx.importing.converters.shapes import split_into
from anydnn.onnx.importing.folding import contents, from_sizes
from anydnn.onnx.importing.items import AnySequence, Item, Subgraph
from anydnn.onnx.importing.parameters import as_sizes
from anydnn.onnx.importing.ragged import Ragged
from anydnn.onnx.reading import limits
from anydnn.onnx.registry import converts
from anydnn.tensor import dtype as dtypes


def _length(sequence: AnySequence) -> Size:
    return sequence.length if isinstance(sequence, Ragged) else len(sequence)


def _listed(sequence: AnySequence) -> list[Value]:
    return sequence.elements() if isinstance(sequence, Ragged) else sequence


def _position(position: Size, sequence: AnySequence, may_be_end: bool = False) -> Size:
    length = _length(sequence)
    if not -length <= position < length + may_be_end:
        raise InputError(
            f"the position {present(position)} is outside a sequence of {present(length)}"
        )
    return position + length if position < 0 else position


def _replaced(sequence: AnySequence, at: Size, removed: int, added: list[Value]) -> AnySequence:
    if isinstance(sequence, Ragged) and all(x.ndim == len(sequence.common) for x in added):
        return sequence.replaced(at, removed, added)
    elements = _listed(sequence)
    return [*elements[: int(at)], *added, *elements[int(at) + removed :]]


@converts("SequenceEmpty")
def sequence_empty(*, dtype: int = 1) -> list[Value]:
    return []


@converts("SequenceConstruct")
def sequence_construct(*tensors: Value) -> list[Value]:
    return list(tensors)


@converts("SequenceLength")
def sequence_length(sequence: AnySequence) -> Value:
    return from_sizes([_length(sequence)]).reshape(())


@converts("SequenceAt")
def sequence_at(sequence: AnySequence, position: Value) -> Value:
    is_known = contents(position) is not None
    if isinstance(sequence, list):
        if is_known or len({x.ndim for x in sequence}) != 1:
            return sequence[int(_position(as_sizes(position)[0], sequence))]
        sequence = Ragged.of_list(sequence)
    if is_known:
        return sequence.at(from_sizes([_position(as_sizes(position)[0], sequence)]).reshape(()))
    return sequence.at(check_index(position.reshape(()).astype(dtypes.int64), sequence.length))


@converts("SequenceInsert")
def sequence_insert(sequence: AnySequence, x: Value, position: Size | None = None) -> AnySequence:
    at = _length(sequence) if position is None else _position(position, sequence, may_be_end=True)
    return _replaced(sequence, at, 0, [x])


@converts("SequenceErase")
def sequence_erase(sequence: AnySequence, position: Size = -1) -> AnySequence:
    return _replaced(sequence, _position(position, sequence), 1, [])


@converts("ConcatFromSequence")
def concat_from_sequence(sequence: AnySequence, *, axis: int, new_axis: int = 0) -> Value:
    if isinstance(sequence, Ragged) and sequence.length > 0:
        if new_axis and sequence.is_uniform:
            return ops.moveaxis(sequence.stacked(), 0, axis)
        rank = len(sequence.common)
        if not new_axis and (y := sequence.concatenated(normalize_axis(axis, rank))) is not None:
            return y
    return (ops.stack if new_axis else ops.concatenate)(_listed(sequence), axis)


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
    sequence: AnySequence, *others: Item, body: Subgraph, outputs: int
) -> tuple[Any, ...]:
    if isinstance(sequence, Ragged) and (rows := mapped_on_device(body, sequence, others)):
        return tuple(map(Ragged.of_rows, rows))
    sequence = _listed(sequence)
    columns = (_listed(x) if isinstance(x, list | Ragged) else [x] * len(sequence) for x in others)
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
