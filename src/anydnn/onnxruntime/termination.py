"""Ends runs from another thread, as Ctrl-C would: they survive an exception at any bytecode."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Callable
from typing import TypeVar

from anydnn.onnxruntime.exceptions import Fail

_Result = TypeVar("_Result")


class _Terminated(BaseException):
    pass


def _raise_in(thread: int, kind: type[BaseException] | None) -> None:
    """None withdraws an exception that has not arrived yet."""
    exception = kind and ctypes.py_object(kind)
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), exception)


class Termination:
    def __init__(self) -> None:
        self.is_set = False
        self._running: set[int] = set()
        self._lock = threading.RLock()  # A signal's handler may set it.

    def set(self, is_set: bool) -> None:
        with self._lock:
            self.is_set = is_set
            # Its own thread comes last, since the exception arrives there at once.
            for thread in sorted(self._running, key=threading.get_ident().__eq__) if is_set else ():
                self._running.remove(thread)
                _raise_in(thread, _Terminated)

    def watch(self, run: Callable[[], _Result]) -> _Result:
        thread = threading.get_ident()
        try:
            try:
                with self._lock:
                    self._running.add(thread)
                if not self.is_set:
                    return run()
            finally:
                with self._lock:
                    if thread in self._running:
                        self._running.remove(thread)
                    else:
                        _raise_in(thread, None)
        except _Terminated:
            pass
        # Programs look for these words.
        raise Fail("Exiting due to terminate flag being set to true.")
