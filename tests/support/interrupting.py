"""Interrupts a call at a chosen point, as Ctrl-C, a timeout or a debugger might.

The points are every bytecode of anydnn's own code, and the start of every other function. Imports
and logging are left alone: they keep locks of their own, which are not ours to mend.
"""

import contextlib
import random
import sys
from itertools import count
from pathlib import Path

import anydnn

_EVERY_BYTECODE = (str(Path(anydnn.__file__).parent), contextlib.__file__)
_LEFT_ALONE = ("importlib", "logging")


class Interruption:
    """Raises `error` at the point of this number, counting from 0. With None it only counts.

    `again` raises a second one, at that call or return from C after the first. Those are the
    places where Python runs a signal's handler. `within` keeps to the files whose path holds it.
    """

    def __init__(self, point=None, error=KeyboardInterrupt, again=None, within=""):
        self._point, self._error, self._again, self._within = point, error, again, within
        self._skipping = None
        self.points = 0
        self.where = None
        """The file and line at which it raised."""

    def run(self, call):
        """Whether the call ended by the exception. One that it did not raise is passed on."""
        before = sys.gettrace(), sys.getprofile()
        try:
            try:
                sys.settrace(self._enter)
                call()
            finally:
                sys.setprofile(before[1])
                sys.settrace(before[0])
        except BaseException as error:
            # anydnn reports the host's lack of memory as it does the device's.
            also = (anydnn.OutOfMemoryError,) * (self._error is MemoryError)
            if self.where is None or not isinstance(error, (self._error, *also)):
                raise
            return True
        return False

    def _enter(self, frame, event, argument):
        if self._skipping:
            return None
        if frame.f_globals.get("__name__", "").startswith(_LEFT_ALONE):
            self._skipping = frame
            return self._skip
        self._reach(frame)
        if frame.f_code.co_filename.startswith(_EVERY_BYTECODE):
            frame.f_trace_lines, frame.f_trace_opcodes = False, True
            frame.f_trace = self._step  # Python 3.12 needs it before it reports any bytecode.
            return self._step
        return None

    def _skip(self, frame, event, argument):
        if event == "return":
            self._skipping = None
        return self._skip

    def _step(self, frame, event, argument):
        if event == "opcode":
            self._reach(frame)
        return self._step

    def _reach(self, frame):
        if self._within not in frame.f_code.co_filename:
            return
        self.points += 1
        if self.points - 1 == self._point:
            self.where = f"{frame.f_code.co_filename}:{frame.f_lineno}"
            if self._again is not None:
                sys.setprofile(self._second)
            raise self._error

    def _second(self, frame, event, argument):
        if event in ("call", "c_return") and frame.f_code.co_filename != __file__:
            self._again -= 1
            if self._again < 0:
                raise self._error


def points_in(call, within=""):
    """Makes the call, and counts the points at which it could be interrupted."""
    counting = Interruption(within=within)
    counting.run(call)
    return counting.points


def interrupt(call, seed, most=6000, error=KeyboardInterrupt):
    """Interrupts at one of the first `most` points. Gives where, or None if the call ended first.

    A small model's run has a few thousand points, and its compilation up to a million.
    """
    interruption = Interruption(random.Random(seed).randrange(most), error)
    interruption.run(call)
    return interruption.where


def at_every_point(call, stride=1, **options):
    """Makes the call again and again, each time interrupted later, and yields where."""
    for point in count(stride // 2, stride):
        interruption = Interruption(point, **options)
        interruption.run(call)
        if interruption.where is None:
            return
        yield interruption.where
