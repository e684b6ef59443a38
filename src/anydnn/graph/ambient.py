"""Context variables that an exception cannot leave set.

No `with` block is safe from one that strikes as it begins or ends. So each way in from the user's
code runs in a copy of the context, which is dropped afterwards with whatever was left in it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from functools import wraps
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


def isolated(function: Callable[P, T]) -> Callable[P, T]:
    @wraps(function)
    def in_a_copy(*args: P.args, **kwargs: P.kwargs) -> T:
        return copy_context().run(function, *args, **kwargs)

    return in_a_copy


@contextmanager
def setting(variable: ContextVar[T], value: T) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        try:  # noqa: SIM105  This runs for each node, and `suppress` costs three calls.
            variable.reset(token)
        except ValueError:  # The collector is ending a block that was left open in a dropped copy.
            pass
