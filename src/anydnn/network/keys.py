"""Digests of what planning reads. Whatever cannot be vouched for has none, and is planned anew."""

from __future__ import annotations

import hashlib
import os
import sys
from collections.abc import Callable, Mapping
from io import FileIO
from pathlib import Path
from types import FunctionType
from typing import Any

import msgspec
import numpy as np

from anydnn.graph.node import Value
from anydnn.graph.primitive import Primitive
from anydnn.graph.trace import Graph, Trace
from anydnn.records import record
from anydnn.tensor.lazy import LazyArray

_PACKAGE = Path(__file__).parents[1]


class NoKeyError(Exception):
    """Something has a say in the graph that no digest covers, such as a user's own function."""


@record
class Keyed:
    """Builds a graph, and can say without doing so which graph that would be."""

    build: Callable[[Trace, Mapping[str, Value]], Graph]
    key: Callable[[], str]
    """Covers all that `build` reads, but for its inputs and what it notes in `weights_read`."""
    borrows: bool = True
    """Whether a program that was planned for other sizes may serve. If not, the cache has no say
    in which kernels a call meets, and so in the bits of its result."""
    varies: bool = False
    """Whether even the first program leaves every named dimension symbolic."""
    has_hints: bool = False
    """Whether its inputs' shapes are a file's, which a call may contradict: see `hints`."""

    def __call__(self, trace: Trace, inputs: Mapping[str, Value]) -> Graph:
        return self.build(trace, inputs)


def source_digest() -> str:
    """Of anydnn's files as they are now, and of the versions of what it folds numbers with."""
    digest = hashlib.sha256(f"{sys.version} {np.__version__} {msgspec.__version__}".encode())
    for folder, inner, names in os.walk(_PACKAGE):
        inner[:] = sorted({*inner} - {"__pycache__"})
        for name in sorted(names):
            if name.endswith((".py", ".pyc", ".cl", ".json")):
                with FileIO(f"{folder}{os.sep}{name}") as file:  # A Path would double the time.
                    contents = file.readall()
                digest.update(b"%b %d %b" % (os.fsencode(name), len(contents), contents))
    return digest.hexdigest()


SOURCE = source_digest()
"""As this process imported it."""


def is_own(thing: FunctionType | type) -> bool:
    """Whether `source_digest` covers its code."""
    if isinstance(thing, type):
        return thing.__module__.startswith("anydnn.")
    return thing.__code__.co_filename.startswith(f"{_PACKAGE}{os.sep}")


def parts_of(thing: Any) -> object:
    """What stands for an array, a type, or a function of anydnn's."""
    if isinstance(thing, np.ndarray | np.generic | LazyArray):
        array = np.asarray(thing)
        if array.dtype == object:
            return array.shape, array.tolist()
        contents = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        return array.dtype, array.shape, hashlib.sha256(contents.data).digest()
    if isinstance(thing, np.dtype):
        return thing.type.__name__, thing.str
    if isinstance(thing, Primitive):
        return thing.name, thing.body, thing.gradient
    if isinstance(thing, type) and is_own(thing):
        return thing.__module__, thing.__qualname__
    if isinstance(thing, FunctionType) and is_own(thing):
        place = thing.__module__, thing.__qualname__, thing.__code__.co_firstlineno
        cells = [cell.cell_contents for cell in thing.__closure__ or ()]
        return place, cells, thing.__defaults__, thing.__kwdefaults__
    raise NoKeyError(f"{thing!r} has a say in it")


def digest_of(whole: object, parts: Callable[[Any], object] = parts_of) -> str:
    """Of plain data and dataclasses. `parts` gives what stands for anything else."""
    seen: dict[int, tuple[msgspec.msgpack.Ext, object]] = {}

    def stand_in(thing: object) -> msgspec.msgpack.Ext:
        if id(thing) not in seen:
            seen[id(thing)] = msgspec.msgpack.Ext(0, digest(parts(thing))), thing
        return seen[id(thing)][0]

    def digest(thing: object) -> bytes:
        return hashlib.sha256(msgspec.msgpack.encode(thing, enc_hook=stand_in)).digest()

    try:
        return digest(whole).hex()
    except (OverflowError, RecursionError, TypeError, UnicodeError) as error:
        raise NoKeyError(str(error)) from None
