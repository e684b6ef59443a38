"""Protobuf's framing, by which a file's weights go round the library, which would copy them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple

from google.protobuf.message import DecodeError
from onnx import GraphProto, ModelProto, TensorProto

GRAPH, INITIALIZER = ModelProto.GRAPH_FIELD_NUMBER, GraphProto.INITIALIZER_FIELD_NUMBER
RAW_DATA = TensorProto.RAW_DATA_FIELD_NUMBER

# A packed list of floats has the bytes that raw data would.
_DATA = {RAW_DATA: None, TensorProto.FLOAT_DATA_FIELD_NUMBER: TensorProto.FLOAT}
_EXTERNAL_DATA = TensorProto.EXTERNAL_DATA_FIELD_NUMBER
_VARINT, _DELIMITED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}
_LONGEST_HEAD = 20
_WINDOW = 1 << 14

Read = Callable[[int, int], bytes]
"""Takes an offset and a length."""


class Field(NamedTuple):
    number: int
    start: int
    contents: int
    """Where they start, after the tag and the length. For a number, that is its end."""
    end: int


def head(number: int, length: int) -> bytes:
    """What precedes the contents of a message or a string."""
    encoded = bytearray()
    for n in (number << 3 | _DELIMITED, length):
        while n >= 0x80:
            encoded.append(n & 0x7F | 0x80)
            n >>= 7
        encoded.append(n)
    return bytes(encoded)


def _varint(data: bytes, at: int) -> tuple[int, int]:
    number = 0
    for place, byte in enumerate(data[at : at + 10]):
        number |= (byte & 0x7F) << 7 * place
        if byte < 0x80:
            return number, at + place + 1
    raise DecodeError("a number does not end")


def fields(read: Read, start: int, end: int) -> Iterator[Field]:
    """Of the message between these offsets. It reads little of their contents."""
    window, base = b"", start
    while start < end:
        if start + _LONGEST_HEAD > base + len(window):
            window, base = read(start, min(_WINDOW, end - start)), start
        tag, at = _varint(window, start - base)
        length = 0
        if tag & 7 == _DELIMITED:
            length, at = _varint(window, at)
        elif tag & 7 == _VARINT:
            _, at = _varint(window, at)
        elif tag & 7 in _FIXED_BYTES:
            at += _FIXED_BYTES[tag & 7]
        else:
            raise DecodeError("a field is of no type that ONNX uses")
        if base + at + length > end:
            raise DecodeError("a field is longer than its message")
        yield Field(tag >> 3, start, base + at, start := base + at + length)


def around(message: bytes, number: int) -> tuple[bytes, bytes]:
    """A serialised message in two, parted where a field that it lacks belongs."""
    own = fields(lambda at, length: message[at : at + length], 0, len(message))
    place = next((field.start for field in own if field.number > number), len(message))
    return message[:place], message[place:]


def with_weights_left(read: Read, size: int, location: str, least: int) -> bytes:
    """A model in which each initializer of `least` bytes or more is external data at `location`."""

    def changed(start: int, end: int, number: int, change: Callable[[Field], bytes]) -> bytes:
        parts = []
        for field in fields(read, start, end):
            if field.number == number and field.end - field.contents >= least:
                contents = change(field)
                parts += [read(start, field.start - start), head(number, len(contents)), contents]
                start = field.end
        return b"".join([*parts, read(start, end - start)])

    def tensor(whole: Field) -> bytes:
        large = [x for x in fields(read, whole.contents, whole.end) if x.end - x.contents >= least]
        if len(large) == 1 and (data := large[0]).number in _DATA:
            rest = read(whole.contents, data.start - whole.contents)
            proto = TensorProto.FromString(rest + read(data.end, whole.end - data.end))
            others = {field.number for field, _ in proto.ListFields()} & {*_DATA, _EXTERNAL_DATA}
            is_plain = not others and proto.data_location == TensorProto.DEFAULT
            if is_plain and _DATA[data.number] in (None, proto.data_type):
                proto.data_location = TensorProto.EXTERNAL
                place = {"offset": data.contents, "length": data.end - data.contents}
                for key, value in {"location": location, **place}.items():
                    proto.external_data.add(key=key, value=str(value))
                return proto.SerializeToString()
        return read(whole.contents, whole.end - whole.contents)

    return changed(0, size, GRAPH, lambda x: changed(x.contents, x.end, INITIALIZER, tensor))
