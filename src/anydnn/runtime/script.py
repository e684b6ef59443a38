"""Commands that are made ready once, and then played with no step of Python's between them."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from contextlib import suppress
from ctypes import c_void_p
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from anydnn.runtime import api
from anydnn.runtime.launch import Launch
from anydnn.runtime.locks import holding
from anydnn.runtime.memory import Memory, Pool, size_class
from anydnn.tensor.dtype import Array

if TYPE_CHECKING:
    import pyopencl as cl

_NO_EVENTS = (0, None, None)
_ALIGNMENT = 128
_THREAD_LOCAL_EXEC_ENABLE_INTEL: Any = 1 << 31


class Script:
    """It ends by waiting, so the device uses its arrays only while it plays.

    On a queue of its own, it also starts by waiting, for the one that it is `behind`.
    """

    def __init__(
        self,
        queue: cl.CommandQueue,
        behind: cl.CommandQueue,
        pool: Pool,
        is_free: Callable[[], bool],
    ) -> None:
        self._queue, self._pool, self._is_free = queue, pool, is_free
        self._api, self._handle = api.library(), c_void_p(queue.int_ptr)
        self._finish = partial(self._api.clFinish, self._handle)
        self._opening: list[Callable[[], int]] = []
        if behind is not queue:
            self._opening.append(partial(self._api.clFinish, c_void_p(behind.int_ptr)))
        self._commands: list[Callable[[], int]] = []
        self._closing: list[Callable[[], int]] = [self._finish]
        self._shares_memory = shares_memory(queue.device)
        self._kept: list[object] = [behind]

    def exchange(self, nbytes: int, *, sends: bool, receives: bool) -> tuple[Memory, Array]:
        """A memory, and the host's bytes for it. Where they can be the same, nothing is copied."""
        import pyopencl as cl

        if self._shares_memory:
            context, flags = self._queue.context, cl.mem_flags.USE_HOST_PTR
            with api.translated("allocating"):
                array: Array = cl.fsvm_empty(
                    context, size_class(nbytes), np.dtype(np.uint8), alignment=_ALIGNMENT
                )
                buffer = cl.Buffer(context, flags, hostbuf=array)
            memory = self._pool.borrow(buffer, buffer.int_ptr, nbytes)
        else:
            (memory,), array = self._pool.allocate([nbytes]), np.empty(nbytes, np.uint8)
            transfer = self._handle, memory.handle, False, 0, nbytes, array.ctypes.data, *_NO_EVENTS
            if sends:
                self._opening.append(partial(self._api.clEnqueueWriteBuffer, *transfer))
            if receives:
                self._closing.insert(0, partial(self._api.clEnqueueReadBuffer, *transfer))
        self._kept += memory, array
        return memory, array[:nbytes]

    def launch(self, launches: Sequence[Launch]) -> None:
        """With whatever arguments and sizes they have when it plays."""
        enqueue = self._api.clEnqueueNDRangeKernel
        self._commands += [partial(enqueue, self._handle, *x.call) for x in launches if x.call]
        self._kept += launches

    def expect(self, memory: Memory, offset: int, contents: bytes) -> None:
        """Waits, and stops the script unless the memory holds these."""
        found = bytearray(len(contents))
        place = memory.offset + offset, len(found), np.frombuffer(found, np.uint8).ctypes.data
        transfer = self._handle, memory.handle, True, *place, *_NO_EVENTS
        self._commands.append(partial(self._api.clEnqueueReadBuffer, *transfer))
        self._commands.append(partial(operator.ne, found, contents))
        self._kept.append(memory)

    def play(self) -> bool:
        """Whether it played to its end. It does not begin behind work that may take long."""
        return holding(self._pool.lock, self._play)

    def _play(self) -> bool:
        if not self._is_free():
            return False
        if any(map(operator.call, self._opening + self._commands + self._closing)):
            self._finish()
            return False
        return True


def immediate_queue(queue: cl.CommandQueue) -> cl.CommandQueue:
    """One whose commands the calling thread carries out, or else the same.

    Handing small kernels to a driver's thread can take longer than they do, if its core is far off.
    """
    import pyopencl as cl

    if "cl_intel_exec_by_local_thread" in queue.device.extensions.split():
        with suppress(cl.Error):
            return cl.CommandQueue(queue.context, queue.device, _THREAD_LOCAL_EXEC_ENABLE_INTEL)
    return queue


def shares_memory(device: cl.Device) -> bool:
    """A GPU that could would read the host's memory over the bus, at every use."""
    import pyopencl as cl

    with suppress(cl.Error, AttributeError):  # The question came with OpenCL 2.0.
        if device.type & cl.device_type.CPU:
            return bool(device.svm_capabilities & cl.device_svm_capabilities.FINE_GRAIN_BUFFER)
    return False
