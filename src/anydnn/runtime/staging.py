"""Transfers through pinned host memory, which a GPU reaches several times faster, and unaided."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import pyopencl as cl

from anydnn.runtime import api
from anydnn.runtime.copying import Copier
from anydnn.runtime.device import Peek
from anydnn.runtime.event import Event
from anydnn.runtime.memory import Memory
from anydnn.runtime.streaming import stream
from anydnn.runtime.waiting import Backlog
from anydnn.tensor.dtype import Array

LARGE_BYTES = 2**20
"""From this size on, a transfer is worth several threads."""
_LONGEST_READ = 2**22


def _bytes_of(array: Array) -> Array:
    return array.reshape(-1).view(np.uint8)


def _pinned(queue: cl.CommandQueue, nbytes: int, use: Any) -> tuple[cl.Buffer, Array]:
    with api.translated("pinning host memory"):
        buffer = cl.Buffer(queue.context, cl.mem_flags.ALLOC_HOST_PTR, nbytes)
        return buffer, cl.enqueue_map_buffer(queue, buffer, use, 0, (nbytes,), np.dtype("u1"))[0]


class StagingRing:
    """Fills its segments in turn, and waits only on coming round to one still being read.

    Only one thread may use it at a time.
    """

    def __init__(self, queue: cl.CommandQueue, segment_bytes: int, segments: int) -> None:
        self._queue = queue
        self._segment_bytes = segment_bytes
        self._drained: list[Event | None] = [None] * segments
        self._segment = 0
        self._used = 0
        use = cl.map_flags.READ | cl.map_flags.WRITE
        self._buffer, self._mapping = _pinned(queue, segment_bytes * segments, use)
        self._address: int = self._mapping.ctypes.data
        self._copier = Copier()

    def upload(self, handle: int, offset: int, array: Array) -> None:
        """The array is contiguous. Each piece travels while later ones are being filled."""
        self._copier.finish()
        for start in range(0, array.nbytes, self._segment_bytes):
            size = min(self._segment_bytes, array.nbytes - start)
            at, to = self._reserve(size), offset + start
            if size < LARGE_BYTES:
                ctypes.memmove(self._address + at, array.ctypes.data + start, size)
                self._send(at, handle, to, size)
                continue
            source = _bytes_of(array)[start : start + size]
            for piece in self._copier.start(self._mapping[at:], source, stream):
                self._send(at + piece.start, handle, to + piece.start, piece.nbytes)
                api.check(api.library().clFlush(self._queue.int_ptr), "uploading")

    def _send(self, at: int, handle: int, offset: int, nbytes: int) -> None:
        transfer = handle, False, offset, nbytes, self._address + at, 0, None, None
        api.check(api.library().clEnqueueWriteBuffer(self._queue.int_ptr, *transfer), "uploading")

    def download(self, handle: int, offset: int, array: Array) -> int:
        """Each part travels while earlier ones are being emptied. It gives the driver's status."""
        read, queue = api.library().clEnqueueReadBuffer, self._queue.int_ptr
        part = max(min(self._segment_bytes // 4, _LONGEST_READ), 1)
        for number, start in enumerate(range(0, array.nbytes, part)):
            # Before any place in the ring comes round again.
            if number % (self._segment_bytes // part) == 0:
                self._copier.finish()
            at = self._reserve(size := min(part, array.nbytes - start))
            if status := read(
                queue, handle, True, offset + start, size, self._address + at, 0, None, None
            ):
                return int(status)
            self._copier.start(_bytes_of(array)[start:], self._mapping[at : at + size], np.copyto)
        self._copier.finish()
        return 0

    def _reserve(self, nbytes: int) -> int:
        """Where in the ring there is room."""
        if self._used + nbytes > self._segment_bytes:
            following = (self._segment + 1) % len(self._drained)
            with api.translated("uploading"):
                self._drained[self._segment] = Event(cl.enqueue_marker(self._queue))
                self._queue.flush()
                if (event := self._drained[following]) and not event.done:
                    event.wait()
            vars(self).update(_segment=following, _used=0)  # Both or neither.
        place = self._segment * self._segment_bytes + self._used
        self._used += -(-nbytes // 256) * 256  # Copy engines are fastest from aligned addresses.
        return place


class Inbox:
    """Where small reads arrive. A driver may wait for the queue to read into any other memory.

    Its slots are filled in turn, whether or not anyone has come for the last contents. Only one
    thread may ask at a time, and any may wait.
    """

    def __init__(self, queue: cl.CommandQueue, slot_bytes: int = 4096, slots: int = 64) -> None:
        self._queue, self._slot_bytes, self._slots = queue.int_ptr, slot_bytes, slots
        use = cl.map_flags.READ | cl.map_flags.WRITE
        self._buffer, self._mapping = _pinned(queue, slot_bytes * slots, use)
        self._address, self._bytes = self._mapping.ctypes.data, self._mapping.data
        self._asked = 0

    def ask(self, memories: Sequence[Memory], backlog: Backlog) -> Peek:
        first, sizes = self._asked % self._slots * self._slot_bytes, [x.nbytes for x in memories]
        if sum(sizes) > self._slot_bytes or not all(sizes):
            return lambda: None
        self._asked += 1
        bounds, handle = list(accumulate(sizes, initial=first)), ctypes.c_void_p()
        for memory, start in zip(memories, bounds, strict=False):
            transfer = memory.handle, False, memory.offset, memory.nbytes, self._address + start
            event = ctypes.byref(handle) if start == bounds[-2] else None
            status = api.library().clEnqueueReadBuffer(self._queue, *transfer, 0, None, event)
            api.check(status, "asking for a result")
        last = cl.Event.from_int_ptr(handle.value or 0, retain=False)
        return partial(self._take, Event(last, backlog, backlog.queued), bounds, self._asked)

    def _take(self, event: Event, bounds: Sequence[int], turn: int) -> list[bytearray] | None:
        event.wait()
        contents = [bytearray(self._bytes[start:end]) for start, end in pairwise(bounds)]
        return contents if self._asked - turn < self._slots else None
