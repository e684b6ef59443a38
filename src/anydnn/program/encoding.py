"""A Program, or parts of one, as MessagePack and back. The format may change at any time.

The bytes hold plain values, and then records that each make one object from earlier ones. Layers
share their sources, sizes and layouts, so each is written, and later made, only once. Reading makes
nothing but the kinds that are listed here.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import fields
from itertools import chain
from operator import attrgetter
from typing import Any, NamedTuple

import msgspec
import numpy as np

from anydnn.errors import UnsupportedError
from anydnn.expr.floats import Calculated
from anydnn.expr.index import Maximum, Minimum, Polynomial, Quotient, Remainder, Symbol
from anydnn.expr.scalar import Buffer
from anydnn.expr.signature import SizeArgument
from anydnn.expr.size import Guard, Scope, SymbolicSize
from anydnn.program.description import NodeDescription
from anydnn.program.growth import Growth
from anydnn.program.memory import Tenant
from anydnn.program.program import Program, Stage
from anydnn.program.recipe import Operation, Recipe
from anydnn.program.source import Source, UserSource
from anydnn.program.steps import Branch, CarriedSizes, Choose, Kernel, Read, Repeat, Work
from anydnn.tensor import dtype as dtypes
from anydnn.tensor.layout import Format, Layout

_Plain = None | bool | int | float | str | bytes


class _Kind(NamedTuple):
    split: Callable[[Any], Iterable[Any]]
    join: Callable[..., Any]


def _of_dataclass(kind: Any) -> _Kind:
    # A recipe's key is slower to work out than the recipe is to read.
    names = [part.name for part in fields(kind)] + ["key"] * (kind is Recipe)

    def join(*parts: Any) -> Any:
        """A frozen class's own `__init__` takes a call for each field."""
        made = object.__new__(kind)
        vars(made).update(zip(names, parts, strict=True))
        return made

    return _Kind(lambda x: [getattr(x, name) for name in names], join)


def _of_collection(kind: Any) -> _Kind:
    return _Kind(iter, lambda *parts: kind(parts))


_DATACLASSES = (
    *(Program, Stage, Guard, Tenant, Recipe, Operation, NodeDescription, Layout, Format, Growth),
    *(Kernel, Work, Source, UserSource, Buffer, SizeArgument, Choose, Read, Repeat, Branch),
    CarriedSizes,
)
_KINDS: dict[type, _Kind] = {
    **{kind: _of_dataclass(kind) for kind in _DATACLASSES},
    **{kind: _of_collection(kind) for kind in (tuple, list, frozenset)},
    **{
        kind: _Kind(attrgetter("left", "right"), kind)
        for kind in (Quotient, Remainder, Minimum, Maximum)
    },
    **{type(dtype): _Kind(lambda x: [x.name], dtypes.as_dtype) for dtype in dtypes.ALL},
    dict: _Kind(
        lambda x: chain.from_iterable(x.items()),
        lambda *parts: dict(zip(parts[::2], parts[1::2], strict=True)),
    ),
    int: _Kind(lambda x: [str(x)], int),  # for those beyond MessagePack's 64 bits
    Symbol: _Kind(attrgetter("name", "lowest"), Symbol),
    Calculated: _Kind(attrgetter("function", "dtype", "left", "right"), Calculated),
    Polynomial: _Kind(lambda x: [x.terms], Polynomial),
    SymbolicSize: _Kind(attrgetter("expression", "scope"), SymbolicSize),
    Scope: _Kind(lambda x: [x.values], Scope),
}
_NUMBERS = {kind: number for number, kind in enumerate(_KINDS)}


class _Tables(msgspec.Struct, array_like=True):
    plain: list[Any]
    records: list[tuple[int, ...]]
    """A kind, and its parts: records by their places, and plain values by theirs, inverted."""


def to_bytes(whole: Program | tuple[Any, ...]) -> bytes:
    plain: dict[tuple[type, _Plain], int] = {}
    records: dict[tuple[int, ...], int] = {}
    seen: dict[int, tuple[int, object]] = {}  # It keeps each object, whose id is then its own.
    values: list[_Plain] = []

    def place(x: Any) -> int:
        if found := seen.get(id(x)):
            return found[0]
        if isinstance(x, np.generic):
            x = x.item()
        if isinstance(x, _Plain) and not (isinstance(x, int) and x.bit_length() > 63):
            key = type(x), x.hex() if isinstance(x, float) else x  # 0.0 equals -0.0
            if (number := plain.get(key)) is None:
                number = plain[key] = ~len(values)
                values.append(x)
        else:
            kind = type(dtypes.as_dtype(x.name) if isinstance(x, np.dtype) else x)
            record = _NUMBERS[kind], *map(place, _KINDS[kind].split(x))
            number = records.setdefault(record, len(records))
        seen[id(x)] = number, x
        return number

    place(whole)
    return msgspec.msgpack.encode(_Tables(values, list(records)))


def from_bytes(contents: bytes) -> Any:
    """Raises ValueError for what `to_bytes` cannot have written. A checksum is the keeper's job."""
    joins = [kind.join for kind in _KINDS.values()]
    try:
        tables = msgspec.msgpack.decode(contents, type=_Tables)
        made = [None] * len(tables.records) + tables.plain[::-1]
        for number, (kind, *parts) in enumerate(tables.records):
            made[number] = joins[kind](*map(made.__getitem__, parts))
        return made[len(tables.records) - 1]
    except (msgspec.DecodeError, AttributeError, LookupError, TypeError, UnsupportedError) as error:
        raise ValueError(f"these bytes hold no program: {error}") from None
