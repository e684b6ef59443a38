"""Weak collections and finalisers that run no Python when an object is freed.

Python handles a signal between any two bytecodes, and drops what a finaliser raises. So a Ctrl-C
is lost if it lands in a `__del__`, or in one of the callbacks of `weakref`'s collections.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Hashable, Iterator
from functools import partial
from itertools import count
from operator import call
from typing import Any, Generic, TypeVar
from weakref import ref

T = TypeVar("T")

_waiting: dict[object, Callable[[], object]] = {}


class Finaliser:
    """When it is freed with its holder, it goes through a lazy `map` of functions written in C.

    Python looks for `__del__` on the class. There it is a slot, which gives this instance's own.
    """

    __slots__ = ("__del__",)

    def __init__(self, calls: Iterator[object]) -> None:
        self.__del__: Callable[[], object] = partial(deque, calls, 0)


def finaliser(function: Callable[..., object], *arguments: Any) -> Finaliser:
    """For one call. It keeps what it closes alive, which a collection might else finalise first."""
    _waiting[key := object()] = partial(function, *arguments)
    return Finaliser(map(call, map(_waiting.pop, [key])))


class WeakValues(Generic[T]):
    """A dictionary that keeps no value alive. Dead entries go whenever their number has doubled."""

    def __init__(self) -> None:
        self._entries: dict[Hashable, ref[T]] = {}
        self._serials, self._limit = count(), 0

    def __setitem__(self, key: Hashable, value: T) -> None:
        if len(self._entries) > self._limit:
            for old, entry in self._entries.copy().items():
                if entry() is None:
                    self._entries.pop(old, None)
            self._limit = 2 * len(self._entries)
        self._entries[key] = ref(value)

    def add(self, value: T) -> None:
        """For one that is never looked up."""
        self[next(self._serials)] = value

    def get(self, key: Hashable) -> T | None:
        entry = self._entries.get(key)
        return entry() if entry else None

    def items(self) -> list[tuple[Any, T]]:
        entries = self._entries.copy().items()
        return [(key, value) for key, entry in entries if (value := entry()) is not None]

    def values(self) -> list[T]:
        return [value for _, value in self.items()]

    def __len__(self) -> int:
        return len(self.items())
