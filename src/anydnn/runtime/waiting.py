"""Waiting for a driver so that Ctrl-C still acts, which it cannot during a call into C."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")

_SHORT_SECONDS = 0.25
_MOST_GROWTH = 4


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
    """On Ctrl-C the caller leaves at once. The call goes on, so it may borrow no host memory."""
    if threading.current_thread() is threading.main_thread():
        return in_background(function, *arguments).result()
    return function(*arguments)


class Backlog:
    """Counts the arithmetic in a queue, to tell the waits that are worth a thread."""

    def __init__(self) -> None:
        self.queued = 0
        self.short = 0.0
        """So many operations are expected to take little time."""
        self._finished = 0
        self._busy_since = 0.0

    def add(self, operations: int) -> None:
        if self.queued == self._finished:
            self._busy_since = time.monotonic()
        self.queued += operations

    def is_long(self, position: int) -> bool:
        return position - self._finished > self.short

    def wait(self, position: int, finish: Callable[[], T]) -> T:
        """`finish` returns once the first `position` operations are done."""
        result = interruptibly(finish) if self.is_long(position) else finish()
        self.reach(position)
        return result

    def reach(self, position: int) -> None:
        """Learns from the time that the first `position` operations took at most."""
        if (count := position - self._finished) > 0:
            now = time.monotonic()
            seconds, self._finished, self._busy_since = now - self._busy_since, position, now
            growth = _SHORT_SECONDS / max(seconds, _SHORT_SECONDS / _MOST_GROWTH)
            self.short = max(self.short, count * growth) if growth >= 1 else 0
