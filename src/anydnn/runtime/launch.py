"""A kernel with its arguments and work size bound, so that running it again is one C call."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Iterable, Sequence
from ctypes import byref, c_size_t, c_uint32, c_void_p
from functools import partial
from itertools import starmap
from operator import length_hint
from typing import TYPE_CHECKING

from anydnn.errors import DeviceError
from anydnn.runtime import api

if TYPE_CHECKING:
    from anydnn.runtime.binary import Executable
    from anydnn.runtime.memory import Memory

_KERNEL_WORK_GROUP_SIZE = 0x11B0
_KERNEL_NUM_ARGS = 0x1191
_NO_EVENTS = (0, None, None)
_POINTER_BYTES = ctypes.sizeof(c_void_p)


class Launch:
    """It does not keep its memories alive, and only one thread may use it at a time."""

    __slots__ = ("_api", "_arguments", "_bound", "_kernel", "_work", "max_group_size", "name")

    def __init__(self, executable: Executable, name: str) -> None:
        self.name = name
        self._api = api.library()
        self._kernel = c_void_p()  # For `__del__`, should the next call fail.
        self._kernel.value = api.create(
            self._api.clCreateKernel, executable.handle, name.encode(), action=f"creating {name}"
        )
        self._bound: dict[int, int] = {}
        self._work: tuple[object, object] = (0, 0)
        self._arguments: tuple[object, ...] = ()

        limit = c_size_t()
        query = self._kernel, executable.device_handle, _KERNEL_WORK_GROUP_SIZE
        status = self._api.clGetKernelWorkGroupInfo(*query, _POINTER_BYTES, byref(limit), None)
        api.check(status, f"querying {name}")
        self.max_group_size = limit.value

    def set_memory(self, position: int, memory: Memory) -> None:
        # Drivers reuse the handles of released buffers, so it is the serial number that identifies.
        if self._bound.get(position) != memory.serial:
            self._set(position, memory.handle.to_bytes(_POINTER_BYTES, sys.byteorder))
            self._bound[position] = memory.serial

    def set_integer(self, position: int, value: int, nbytes: int) -> None:
        if self._bound.get(position) != value:
            try:
                contents = int(value).to_bytes(nbytes, sys.byteorder, signed=bool(value < 0))
            except OverflowError:
                raise DeviceError(
                    f"argument {position} of {self.name} has {nbytes} bytes, too few for {value}"
                ) from None
            self._set(position, contents)
            self._bound[position] = value

    def set_work(self, groups: int, group_size: int) -> None:
        """A launch with no groups is skipped."""
        if self._work != (groups, group_size):
            self._work = (groups, group_size)
            sizes = byref(c_size_t(groups * group_size)), byref(c_size_t(group_size))
            self._arguments = (self._kernel, 1, None, *sizes, *_NO_EVENTS) if groups else ()

    def set_grid(self, global_size: Sequence[int], local_size: Sequence[int] | None) -> None:
        """Up to three dimensions. With no `local_size` the driver chooses one."""
        sizes = c_size_t * len(global_size)
        grid = len(global_size), None, sizes(*global_size), local_size and sizes(*local_size)
        self._work = (global_size, local_size)
        self._arguments = (self._kernel, *grid, *_NO_EVENTS)

    @property
    def argument_count(self) -> int:
        count = c_uint32()
        status = self._api.clGetKernelInfo(self._kernel, _KERNEL_NUM_ARGS, 4, byref(count), None)
        api.check(status, f"querying {self.name}")
        return count.value

    def _set(self, position: int, contents: bytes) -> None:
        api.refuse_if_forked()
        if status := self._api.clSetKernelArg(self._kernel, position, len(contents), contents):
            raise api.failure(status, f"setting argument {position} of {self.name}")

    def __repr__(self) -> str:
        return f"{self.name} with the work sizes {self._work}"

    def __del__(self) -> None:
        if self._kernel and not api.forked:
            self._api.clReleaseKernel(self._kernel)


def enqueue(queue: c_void_p, launches: Iterable[Launch]) -> None:
    """No Python runs between the calls, so Ctrl-C cannot leave half the variables updated."""
    active = [launch for launch in launches if launch._arguments]
    waiting = iter([launch._arguments for launch in active])
    statuses = starmap(partial(api.library().clEnqueueNDRangeKernel, queue), waiting)
    if status := next(filter(None, statuses), 0):
        raise api.failure(status, f"launching {active[-1 - length_hint(waiting)]}")


def enqueue_with_event(queue: c_void_p, launch: Launch) -> int | None:
    """Gives the event's handle. Asking for one makes a launch cost far more."""
    event = c_void_p()
    if launch._arguments:
        call = api.library().clEnqueueNDRangeKernel
        api.check(call(queue, *launch._arguments[:-1], byref(event)), f"launching {launch}")
    return event.value
