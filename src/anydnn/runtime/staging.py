"""Uploads through pinned host memory, which a GPU reads several times faster, and on its own."""

from __future__ import annotations

import ctypes

import numpy as np
import pyopencl as cl

from anydnn.runtime import api
from anydnn.runtime.event import Event


class StagingRing:
    """Fills its segments in turn, and waits only on coming round to one still being read.

    Only one thread may use it at a time.
    """

    def __init__(
        self, queue: cl.CommandQueue, segment_bytes: int = 8 * 2**20, segments: int = 8
    ) -> None:
        self._queue = queue
        self._segment_bytes = segment_bytes
        self._drained: list[Event | None] = [None] * segments
        self._segment = 0
        self._used = 0
        size = segment_bytes * segments
        with api.translated("pinning host memory"):
            self._buffer = cl.Buffer(queue.context, cl.mem_flags.ALLOC_HOST_PTR, size)
            self._mapping, _ = cl.enqueue_map_buffer(
                queue, self._buffer, cl.map_flags.WRITE, 0, (size,), np.dtype(np.uint8)
            )
        self._address: int = self._mapping.ctypes.data

    def upload(self, handle: int, offset: int, address: int, nbytes: int) -> None:
        write, queue = api.library().clEnqueueWriteBuffer, self._queue.int_ptr
        for start in range(0, nbytes, self._segment_bytes):
            size = min(self._segment_bytes, nbytes - start)
            staged = self._reserve(size)
            ctypes.memmove(staged, address + start, size)
            status = write(queue, handle, False, offset + start, size, staged, 0, None, None)
            api.check(status, "uploading")

    def _reserve(self, nbytes: int) -> int:
        if self._used + nbytes > self._segment_bytes:
            following = (self._segment + 1) % len(self._drained)
            with api.translated("uploading"):
                self._drained[self._segment] = Event(cl.enqueue_marker(self._queue))
                self._queue.flush()
                if (event := self._drained[following]) and not event.done:
                    event.wait()
            vars(self).update(_segment=following, _used=0)  # Both or neither.
        address = self._address + self._segment * self._segment_bytes + self._used
        self._used += -(-nbytes // 256) * 256  # Copy engines are fastest from aligned addresses.
        return address
