"""Holding a lock so that no exception, wherever it strikes, leaves it held."""

from __future__ import annotations

from collections.abc import Callable
from threading import RLock
from typing import Any, TypeVar

T = TypeVar("T")


def holding(lock: RLock, function: Callable[..., T], *arguments: Any) -> T:
    """`with` alone keeps the lock if an exception comes between the block's end and the release."""
    if lock._is_owned():  # type: ignore[attr-defined]
        return function(*arguments)
    try:
        with lock:
            return function(*arguments)
    except BaseException:
        try:  # noqa: SIM105  A second Ctrl-C could act in any call that came before the release.
            lock.release()
        except RuntimeError:
            pass
        raise
