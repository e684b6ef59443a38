"""Waiting for a driver so that Ctrl-C still acts, which it cannot during a call into C."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")

_SHORT_SECONDS = 0.5


def in_background(function: Callable[..., T], *arguments: Any) -> Future[T]:
    """Unlike an executor's, this thread holds up neither an interrupted caller nor the exit."""
    future: Future[T] = Future()

    def work() -> None:
        try:
            future.set_result(function(*arguments))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=work, name="anydnn", daemon=True).start()
    return future


def interruptibly(function: Callable[..., T], *arguments: Any) -> T:
    """On Ctrl-C the caller leaves at once, and the call goes on without it."""
    if threading.current_thread() is threading.main_thread():
        return in_background(function, *arguments).result()
    return function(*arguments)


class Backlog:
    """Counts a queue's launches, to tell the waits that are worth a thread from the short ones."""

    def __init__(self) -> None:
        self.queued = 0
        self.short = 0
        """So many launches were seen to take little time."""
        self._finished = 0

    def is_long(self, position: int) -> bool:
        return position - self._finished > self.short

    def wait(self, position: int, function: Callable[..., T], *arguments: Any) -> T:
        """Calls a function that returns once the first `position` launches have run.

        It may outlive an interrupted caller, so it must touch no host memory if the wait is long.
        """
        count, start = position - self._finished, time.monotonic()
        result = interruptibly(function, *arguments) if count > self.short else function(*arguments)
        self.short = max(self.short, count) if time.monotonic() - start < _SHORT_SECONDS else 0
        self._finished = max(self._finished, position)
        return result
