"""A kernel with its arguments and work size bound, so that running it again is one C call."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Callable, Iterable, Sequence
from ctypes import byref, c_size_t, c_uint32, c_void_p
from functools import partial
from itertools import chain, starmap
from operator import call, length_hint

from anydnn.errors import DeviceError
from anydnn.runtime import api
from anydnn.runtime.binary import Module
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

    __slots__ = ("_api", "_arguments", "_bound", "_kernel", "_work", "max_group_size", "name")

    def __init__(self, module: Module, name: str) -> None:
        self.name = name
        self._api = api.library()
        handle = api.create(
            self._api.clCreateKernel, module.handle, name.encode(), action=f"creating {name}"
        )
        self._kernel = c_void_p(handle)
        self._bound: dict[int, int] = {}
        self._work: tuple[object, object] | None = None
        self._arguments: tuple[object, ...] = ()

        limit = c_size_t()
        query = self._kernel, module.device_handle, _KERNEL_WORK_GROUP_SIZE
        status = self._api.clGetKernelWorkGroupInfo(*query, _POINTER_BYTES, byref(limit), None)
        api.check(status, f"querying {name}")
        self.max_group_size = limit.value

    def forget(self) -> None:
        self._bound, self._work = {}, None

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
        if hasattr(self, "_kernel") and not api.forked:
            self._api.clReleaseKernel(self._kernel)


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
