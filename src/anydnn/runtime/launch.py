"""A kernel with its arguments and work size bound, so that running it again is one C call."""

from __future__ import annotations

import ctypes
import math
import sys
from collections.abc import Callable, Iterable, Sequence
from copy import copy
from ctypes import byref, c_size_t, c_uint32, c_void_p
from functools import partial
from itertools import chain, starmap
from operator import call, length_hint

from anydnn.errors import DeviceError
from anydnn.expr.signature import OFFSET_UNIT
from anydnn.program.packing import Lane
from anydnn.runtime import api
from anydnn.runtime.binary import Module, releasing
from anydnn.runtime.memory import Memory

_KERNEL_WORK_GROUP_SIZE = 0x11B0
_KERNEL_NUM_ARGS = 0x1191
_NO_EVENTS = (0, None, None)
_POINTER_BYTES = ctypes.sizeof(c_void_p)

Effects = Iterable[Callable[[], None]]
"""What the host notes if and only if some launches were queued. Each must be written in C, as a
partial of `setattr` is, since an exception can come between any two steps of Python's."""


class Launch:
    """It does not keep its memories alive, and only one thread may use it at a time.

    It sets only what differs from its notes. After an exception those may be wrong: call `forget`.
    """

    __slots__ = (
        "_api",
        "_arguments",
        "_bound",
        "_kernel",
        "_offsets",
        "_release",
        "max_group_size",
        "name",
        "threads",
    )

    def __init__(self, module: Module, name: str) -> None:
        self.name = name
        self._api = api.library()
        handle = api.create(
            self._api.clCreateKernel, module.handle, name.encode(), action=f"creating {name}"
        )
        self._kernel, self._release = c_void_p(handle), releasing(self._api.clReleaseKernel, handle)
        self._bound: dict[int | Lane, int] = {}
        self._offsets: dict[int, ctypes.Array[c_uint32]] = {}
        """The contents of the arguments that hold any, by position."""
        self._arguments: tuple[object, ...] = ()
        self.threads = c_size_t()
        """After `set_work`, its value may be changed to any multiple of the group's size but 0."""

        limit = c_size_t()
        query = self._kernel, module.device_handle, _KERNEL_WORK_GROUP_SIZE
        status = self._api.clGetKernelWorkGroupInfo(*query, _POINTER_BYTES, byref(limit), None)
        api.check(status, f"querying {name}")
        self.max_group_size = limit.value

    def forget(self) -> None:
        self._bound = {}

    def set_memory(self, position: int, memory: Memory) -> None:
        assert not memory.offset, "a part of a memory must be bound with its offset"
        bind([([(self, position, None)], memory, 0)])

    def set_integer(self, position: int, value: int, nbytes: int) -> None:
        if self._bound.get(position) != value:
            try:
                contents = int(value).to_bytes(nbytes, sys.byteorder, signed=bool(value < 0))
            except OverflowError:
                raise DeviceError(
                    f"argument {position} of {self.name} has {nbytes} bytes, too few for {value}"
                ) from None
            api.refuse_if_forked()
            if status := self._api.clSetKernelArg(self._kernel, position, nbytes, contents):
                raise self._failure(status, position)
            self._bound[position] = value

    def set_work(self, groups: int, group_size: int) -> None:
        """A launch with no groups is skipped."""
        self.threads.value = groups * group_size
        sizes = byref(self.threads), byref(c_size_t(group_size))
        self._arguments = (self._kernel, 1, None, *sizes, *_NO_EVENTS) if groups else ()

    def set_grid(self, global_size: Sequence[int], local_size: Sequence[int] | None) -> None:
        """Up to three dimensions. With no `local_size` the driver chooses one."""
        sizes = c_size_t * len(global_size)
        grid = len(global_size), None, sizes(*global_size), local_size and sizes(*local_size)
        self.threads.value = math.prod(global_size)
        self._arguments = (self._kernel, *grid, *_NO_EVENTS)

    def pieces(self, group_size: int, most_groups: int) -> list[Launch]:
        """Launches that together do its present work, for a kernel that may be cut."""
        threads, step, pair = self.threads.value, most_groups * group_size, c_size_t * 2
        pieces = []
        for first in range(0, threads, step):
            pieces.append(piece := copy(self))
            offsets, sizes = pair(first, threads // group_size), pair(min(step, threads - first), 1)
            piece._arguments = self._kernel, 2, offsets, sizes, pair(group_size, 1), *_NO_EVENTS
        return pieces

    @property
    def call(self) -> tuple[object, ...]:
        """What clEnqueueNDRangeKernel takes after the queue, or nothing if it has no work."""
        return self._arguments

    @property
    def argument_count(self) -> int:
        count = c_uint32()
        status = self._api.clGetKernelInfo(self._kernel, _KERNEL_NUM_ARGS, 4, byref(count), None)
        api.check(status, f"querying {self.name}")
        return count.value

    def _failure(self, status: int, position: int) -> Exception:
        return api.failure(status, f"setting argument {position} of {self.name}")

    def __repr__(self) -> str:
        return f"{self.name} on {self.threads.value:,} threads"


Use = tuple[Launch, int, Lane | None]
"""Where a launch takes a buffer: the position of its memory, and of its offset if it has one."""


def bind(places: Iterable[tuple[Sequence[Use], Memory, int]]) -> None:
    """Gives each buffer's uses a memory and an offset in it. Hundreds take one call of Python's."""
    api.refuse_if_forked()
    for uses, memory, offset in places:
        units = (memory.offset + offset) // OFFSET_UNIT
        for launch, position, lane in uses:
            notes, kernel, set_argument = launch._bound, launch._kernel, launch._api.clSetKernelArg
            # Drivers reuse the handles of released buffers, so the serial number identifies them.
            if notes.get(position) != memory.serial:
                handle = memory.handle.to_bytes(_POINTER_BYTES, sys.byteorder)
                if status := set_argument(kernel, position, _POINTER_BYTES, handle):
                    raise launch._failure(status, position)
                notes[position] = memory.serial
            if lane and notes.get(lane) != units:
                position, number, width = lane
                words = launch._offsets.setdefault(position, (c_uint32 * width)())
                words[number] = units
                if status := set_argument(kernel, position, 4 * width, bytes(words)):
                    raise launch._failure(status, position)
                notes[lane] = units


def bind_unpacked(launch: Launch, homes: Iterable[tuple[Memory, int]]) -> None:
    """For a kernel as its template wrote it, which takes each memory and then its offset."""
    bind(([(launch, 2 * n, Lane(2 * n + 1))], *home) for n, home in enumerate(homes))


def enqueue(
    queue: c_void_p,
    launches: Sequence[Launch],
    effects: Effects = (),
    events: Sequence[c_void_p] = (),
) -> None:
    """No Python runs between the calls, so Ctrl-C cannot leave half the variables updated.

    `events`, one for each launch, receive their handles. Asking makes a launch cost far more.
    """
    if events:
        pairs = zip(launches, events, strict=True)
        calls = [(*x._arguments[:-1], byref(event)) for x, event in pairs if x._arguments]
    else:
        calls = [launch._arguments for launch in launches if launch._arguments]
    waiting = iter(calls)
    statuses = starmap(partial(api.library().clEnqueueNDRangeKernel, queue), waiting)
    if status := next(filter(None, chain(statuses, map(call, effects))), 0):
        active = [launch for launch in launches if launch._arguments]
        raise api.failure(status, f"launching {active[-1 - length_hint(waiting)]}")
