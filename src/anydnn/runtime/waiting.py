"""Waiting for a driver so that Ctrl-C still acts, which it cannot during a call into C."""

from __future__ import annotations

import _thread
import sys
import threading
import time
from collections.abc import Callable
from functools import cache, partial
from queue import SimpleQueue
from typing import Any, Generic, TypeVar

from anydnn.freeing import Finaliser, finaliser

T = TypeVar("T")

_SHORT_SECONDS = 0.25
_MOST_GROWTH = 4
_SHORT_TURN_SECONDS = 0.0003


class Background(Generic[T]):
    """A call on a thread of its own, which holds up neither an interrupted caller nor the exit.

    Threads and futures wait on conditions, which an exception in the wrong place leaves locked.
    """

    def __init__(self, function: Callable[..., T], *arguments: Any) -> None:
        self._error: BaseException | None = None
        self._running = threading.Lock()
        self._running.acquire()
        self._start(partial(self._work, function, arguments))

    def _start(self, work: Callable[[], None]) -> None:
        _thread.start_new_thread(work, ())

    def _work(self, function: Callable[..., T], arguments: tuple[Any, ...]) -> None:
        try:
            self._result = function(*arguments)
        except BaseException as error:
            self._error = error
        self._running.release()

    @property
    def is_done(self) -> bool:
        """Until its result has been asked for."""
        return not self._running.locked()

    def result(self) -> T:
        """Waits for it. This can be asked only once."""
        # On Windows, before Python 3.14, Ctrl-C cannot end the wait for a lock.
        while not self._running.acquire(timeout=_SHORT_SECONDS):
            pass
        if self._error:
            raise self._error
        return self._result


class InLine(Background[T]):
    """All of these run in turn on one thread, which lasts as long as the process."""

    def _start(self, work: Callable[[], None]) -> None:
        _line().put(work)


@cache
def _line() -> SimpleQueue[Callable[[], None]]:
    line: SimpleQueue[Callable[[], None]] = SimpleQueue()

    def serve() -> None:
        while True:
            line.get()()

    _thread.start_new_thread(serve, ())
    return line


def finalising_in_line(work: Callable[[], None]) -> Finaliser:
    """For a finaliser that needs Python. No signal is handled on that thread."""
    return finaliser(_line().put, work)


def in_short_turns(function: Callable[..., T], *arguments: Any) -> T:
    """For a thread that makes many calls into C. After each, it would else wait 5 ms for a thread
    that runs Python to hand over the interpreter."""
    usual = sys.getswitchinterval()
    sys.setswitchinterval(min(usual, _SHORT_TURN_SECONDS))
    short = sys.getswitchinterval()
    try:
        return function(*arguments)
    finally:
        if sys.getswitchinterval() == short != usual:
            sys.setswitchinterval(usual)


def interruptibly(function: Callable[..., T], *arguments: Any) -> T:
    """On Ctrl-C the caller leaves at once. The call goes on, so it may borrow no host memory."""
    if threading.get_ident() == threading.main_thread().ident:
        return Background(function, *arguments).result()
    return function(*arguments)


class Backlog:
    """Counts the arithmetic in a queue, to tell the waits that are worth a thread."""

    def __init__(self) -> None:
        self.queued = 0
        self.short = 0.0
        """So many operations are expected to take little time."""
        self.naps = False
        """Whether to wait by sleeping: Intel's CPU runtime puts waiting threads to work."""
        self._finished = 0
        self._busy_since = 0.0

    def add(self, operations: int) -> None:
        if self.queued == self._finished:
            self._busy_since = time.monotonic()
        self.queued += operations

    @property
    def is_busy(self) -> bool:
        return self.queued > self._finished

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
