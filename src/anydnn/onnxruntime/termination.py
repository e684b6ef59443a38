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


def _raise_in(thread: int) -> None:
    """It replaces one that has not arrived yet. In the caller's own thread it arrives at once."""
    exception = ctypes.py_object(_Terminated)
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), exception)


class Termination:
    def __init__(self) -> None:
        self.is_set = False
        self._running: dict[int, bool] = {}
        """For each thread, whether it has been told to end."""
        self._lock = threading.RLock()  # A signal's handler may set it.

    def set(self, is_set: bool) -> None:
        with self._lock:
            self.is_set = is_set
            untold = [x for x, is_told in self._running.items() if is_set and not is_told]
            for thread in sorted(untold, key=threading.get_ident().__eq__):  # Its own comes last.
                self._running[thread] = True
                _raise_in(thread)

    def watch(self, run: Callable[[], _Result]) -> _Result:
        thread = threading.get_ident()
        try:
            try:
                with self._lock:
                    self._running[thread] = False
                if not self.is_set:
                    return run()
            finally:
                with self._lock:
                    # It must arrive here. Withdrawing it would hang Python 3.11's tracers for good.
                    if self._running.pop(thread, False):
                        _raise_in(thread)
        except _Terminated:
            pass
        # Programs look for these words.
        raise Fail("Exiting due to terminate flag being set to true.")
