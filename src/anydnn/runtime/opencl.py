"""A device behind an OpenCL driver: one context and one in-order queue, opened at first use."""

from __future__ import annotations

import atexit
import math
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from ctypes import c_size_t, c_void_p
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import pyopencl as cl

from anydnn.errors import DeviceError, InputError, OutOfMemoryError
from anydnn.program import Source
from anydnn.runtime import api
from anydnn.runtime.build import Builder
from anydnn.runtime.device import Device, Peek
from anydnn.runtime.drivers import Listing, Tier, listing_of
from anydnn.runtime.event import Event
from anydnn.runtime.launch import Effects, Launch, enqueue
from anydnn.runtime.locks import holding
from anydnn.runtime.memory import Memory, Pool
from anydnn.runtime.probe import probe
from anydnn.runtime.script import Script, immediate_queue
from anydnn.runtime.staging import LARGE_BYTES, Inbox, StagingRing
from anydnn.runtime.waiting import interruptibly
from anydnn.target import Target
from anydnn.tensor.dtype import Array

_NO_EVENTS = (0, None, None)
_VECTOR_ALIGNMENT = 128


class _Session:
    """What opening a device creates."""

    def __init__(self, listing: Listing, queue: cl.CommandQueue | None = None) -> None:
        listing.avoid_known_faults()
        with api.translated(f"opening {listing.name}"):
            self.context = queue.context if queue else cl.Context([listing.device])
            self.queue = queue or cl.CommandQueue(self.context, listing.device)
        self._device = listing.device
        self.queue_handle = c_void_p(self.queue.int_ptr)
        self.builder = Builder(listing, self.context)
        atexit.register(self._drain)

    @cached_property
    def staging(self) -> StagingRing:
        """For the thread whose turn it is. A second ring would be freed while still being read."""
        # A device with little memory gets less of it pinned.
        return StagingRing(self.queue, min(64 * 2**20, self.queue.device.global_mem_size // 128), 2)

    @cached_property
    def small_staging(self) -> StagingRing:
        """For what is posted. Going round the large ring would make all of it resident."""
        return StagingRing(self.queue, 2**18, 8)

    @cached_property
    def inbox(self) -> Inbox:
        return Inbox(self.queue)

    def post(self, handle: int, offset: int, array: Array) -> None:
        self.small_staging.upload(handle, offset, array)

    def upload(self, handle: int, offset: int, array: Array) -> None:
        self.staging.upload(handle, offset, array)

    def download(self, handle: int, offset: int, array: Array) -> int:
        return self.staging.download(handle, offset, array)

    @cached_property
    def immediate_queue(self) -> cl.CommandQueue:
        return immediate_queue(self.queue)

    @cached_property
    def profiling_queue(self) -> cl.CommandQueue:
        properties = cl.command_queue_properties.PROFILING_ENABLE
        return cl.CommandQueue(self.context, self._device, properties)

    def _drain(self) -> None:
        """Drivers can crash if the process unloads them while they work."""
        # After a Ctrl-C that nothing caught, Python ends by that signal, and unloads nothing.
        is_interrupted = isinstance(getattr(sys, "last_value", None), KeyboardInterrupt)
        if not api.forked and (hasattr(sys, "ps1") or not is_interrupted):
            self.builder.wait()
            self.builder.workers.dismiss_all()
            api.library().clFinish(self.queue_handle)


class OpenCLDevice(Device):
    def __init__(
        self, listing: Listing, target: Target, queue: cl.CommandQueue | None = None
    ) -> None:
        total = listing.device.global_mem_size
        pool = Pool(
            self._new_buffers,
            total_bytes=total,
            max_block_bytes=target.max_buffer_bytes,
            max_spare_bytes=min(total // 16, 2**28 if listing.is_cpu else 2**31),
        )
        super().__init__(target, listing.driver, pool)
        self._listing, self.identity = listing, listing.identity
        self._api = api.library()
        self._opened = _Session(listing, queue) if queue else None
        self._latest_mark = Event(None)
        self._parts: dict[int, Device] = {}
        self._timing: cl.CommandQueue | None = None
        """The queue of timed launches, while it may hold some. All other work waits for them."""
        # Queues should be thread-safe, but NVIDIA's driver 580 crashes if threads call one at once.
        # Allocating calls the queue too, so the pool's lock serves for both.
        self._turn = pool.lock

    @property
    def _session(self) -> _Session:
        if api.forked or self._opened is None or self._timing:
            api.refuse_if_forked()
            if queue := self._timing:
                self._end_timing(queue)
            return holding(self._turn, self._open)
        return self._opened

    def _open(self) -> _Session:
        self._opened = self._opened or _Session(self._listing)
        return self._opened

    @property
    def queue(self) -> cl.CommandQueue:
        """pyopencl's own object. Work that is added to it runs in order with anydnn's."""
        return self._session.queue

    def script(self, *, is_tiny: bool) -> Script:
        queue = self._session.immediate_queue if is_tiny else self.queue
        return Script(queue, self.queue, self._pool, self._is_free)

    def _is_free(self) -> bool:
        if api.forked or self._timing or self.backlog.is_long(self.backlog.queued):
            return False
        return self._latest_mark.opencl is None or self._latest_mark.done

    def with_threads(self, threads: int | None) -> Device:
        if threads is None or self.kind != "cpu" or threads >= self.target.compute_units:
            return self
        return holding(self._turn, self._part, int(threads))

    def _part(self, threads: int) -> Device:
        if threads not in self._parts:
            api.refuse_if_forked()
            with api.translated(f"limiting {self.name} to {threads} of its cores"):
                equally: Any = [cl.device_partition_property.EQUALLY, threads]
                part = self._listing.device.create_sub_devices(equally)[0]
            target = replace(self.target, compute_units=threads)
            device = OpenCLDevice(replace(self._listing, device=part), target)
            device.backlog.naps = self._listing.tier == Tier.INTEL_CPU_DRIVER
            self._parts[threads] = device
        return self._parts[threads]

    def mark(self) -> Event:
        return holding(self._turn, self._mark)

    def _mark(self) -> Event:
        with api.translated("queueing an event"):
            marker = cl.enqueue_marker(self.queue)
        self._latest_mark = Event(marker, self.backlog, self.backlog.queued)
        self.flush()
        return self._latest_mark

    def wait_for(self, events: Iterable[Event]) -> None:
        context = self._session.context
        waiting: list[Any] = [event.opencl for event in events if event.opencl and not event.done]
        super().wait_for(Event(event) for event in waiting if event.context != context)
        if own := [event for event in waiting if event.context == context]:
            holding(self._turn, self._hold_up, own)

    def _hold_up(self, events: list[cl.Event]) -> None:
        with api.translated("queueing a dependency"):
            # Setting them up waits for the queue, which is to stop.
            _ = self._session.staging, self._session.small_staging
            self._latest_mark = Event(cl.enqueue_barrier(self.queue, events))

    def allocate_many(self, sizes: Sequence[int]) -> list[Memory]:
        api.refuse_if_forked()
        return self._pool.allocate(sizes)

    def post(self, memory: Memory, array: Array) -> None:
        memory.check_range(0, array.nbytes)
        holding(self._turn, self._session.post, memory.handle, memory.offset, array)

    def peek(self, memories: Sequence[Memory]) -> Peek:
        return holding(self._turn, self._peek, memories)

    def _peek(self, memories: Sequence[Memory]) -> Peek:
        arrived = self._session.inbox.ask(memories, self.backlog)
        self.flush()
        return arrived

    def flush(self) -> None:
        status = holding(self._turn, self._api.clFlush, self._session.queue_handle)
        api.check(status, "submitting work")

    def anticipate(self, occasion: str) -> None:
        self._session.builder.anticipate(occasion)

    def expecting_builds(self) -> AbstractContextManager[None]:
        return self._session.builder.expecting_many()

    def build(self, sources: Iterable[Source]) -> int:
        return interruptibly(self._session.builder.build, list(sources))

    def kernel(self, source: Source) -> Launch:
        self.backlog.short = 0  # Some drivers finish compiling a kernel at its first launch.
        return self._session.builder.kernel(source)

    def replay(self, launches: Sequence[Launch], effects: Effects = ()) -> None:
        holding(self._turn, enqueue, self._session.queue_handle, launches, effects)

    def time(self, launches: Sequence[Launch], effects: Effects = ()) -> list[float]:
        self._wait()
        with api.translated("timing kernels"):
            queue, handles = self._session.profiling_queue, [c_void_p() for _ in launches]
            self._timing = queue
            enqueue(c_void_p(queue.int_ptr), launches, effects, handles)
            events = [x.value and cl.Event.from_int_ptr(x.value, retain=False) for x in handles]
            self._end_timing(queue)
            return [(e.profile.end - e.profile.start) * 1e-9 if e else 0.0 for e in events]

    def _end_timing(self, queue: cl.CommandQueue) -> None:
        interruptibly(queue.finish)
        self._timing = None

    def _borrow(self, buffer: Any, nbytes: int) -> Memory:
        if not isinstance(buffer, cl.MemoryObjectHolder) or buffer.context != self.queue.context:
            raise InputError(
                f"expected a pyopencl Buffer of this device's context, got {buffer!r}; "
                "`anydnn.adopt(queue)` gives a device on your own"
            )
        if buffer.size < nbytes:
            raise InputError(
                f"the array needs {nbytes:,} bytes, but the buffer has {buffer.size:,}"
            )
        if buffer.flags & cl.mem_flags.USE_HOST_PTR:
            address = buffer.get_host_array((1,), np.dtype(np.uint8)).ctypes.data
            if address % _VECTOR_ALIGNMENT:
                raise InputError(
                    f"host memory must start on a multiple of {_VECTOR_ALIGNMENT} bytes"
                )
        return self._pool.borrow(buffer, buffer.int_ptr, nbytes)

    def _new_buffers(self, sizes: Sequence[int]) -> list[tuple[object, int]]:
        session = self._session
        try:
            with api.translated("allocating"):
                buffers = [cl.Buffer(session.context, cl.mem_flags.READ_WRITE, n) for n in sizes]
                # Drivers allocate at first use, so use them while a failure can still be explained.
                flags = cl.mem_migration_flags.CONTENT_UNDEFINED
                cl.enqueue_migrate_mem_objects(session.queue, buffers, flags)
        except DeviceError as error:
            if getattr(error.__cause__, "code", 0) == cl.status_code.OUT_OF_RESOURCES:
                raise OutOfMemoryError(str(error)) from error
            raise
        return [(buffer, buffer.int_ptr) for buffer in buffers]

    def _write(self, handle: int, offset: int, array: Array) -> None:
        session = self._session
        # A direct write waits for the queue, which is what marking it is meant to avoid.
        if self.kind == "gpu" or not self._latest_mark.done:
            holding(self._turn, session.upload, handle, offset, array)
        else:
            write = self._directly(self._api.clEnqueueWriteBuffer, handle, offset, array)
            api.check(self._blocking(write), "uploading")

    def _read(self, handle: int, offset: int, array: Array) -> None:
        if self.kind == "gpu" and array.nbytes >= LARGE_BYTES:
            read = partial(self._session.download, handle, offset, array)
        else:
            read = self._directly(self._api.clEnqueueReadBuffer, handle, offset, array)
        api.check(self._blocking(read), "waiting for a result")

    def _directly(
        self, call: Callable[..., int], handle: int, offset: int, array: Array
    ) -> partial[int]:
        span = offset, array.nbytes, array.ctypes.data
        return partial(call, self._session.queue_handle, handle, True, *span, *_NO_EVENTS)

    def _blocking(self, transfer: Callable[[], int]) -> int:
        """It holds up Ctrl-C and other threads, so a wait that may be long comes first."""
        position, is_awaited = self.backlog.queued, self.backlog.naps and self.backlog.is_busy
        if is_awaited or self.backlog.is_long(position) or not self._latest_mark.done:
            self._wait()
        status = holding(self._turn, transfer)
        self.backlog.reach(position)
        return status

    def _copy(self, source: int, destination: int, start: int, to: int, nbytes: int) -> None:
        transfer = self._session.queue_handle, source, destination, start, to, nbytes
        status = holding(self._turn, self._api.clEnqueueCopyBuffer, *transfer, *_NO_EVENTS)
        api.check(status, "copying")

    def _copy_lines(
        self,
        source: Memory,
        pitch: int,
        destination: Memory,
        to_pitch: int,
        nbytes: int,
        lines: int,
    ) -> None:
        point, ((first, start), (second, to)) = c_size_t * 3, map(_in_whole, (source, destination))
        box = point(start), point(to), point(nbytes, lines, 1)
        transfer = first, second, *box, pitch, 0, to_pitch, 0, *_NO_EVENTS
        copy, queue = self._api.clEnqueueCopyBufferRect, self._session.queue_handle
        api.check(holding(self._turn, copy, queue, *transfer), "copying")

    def _zero(self, handle: int, offset: int, nbytes: int) -> None:
        pattern = bytes(math.gcd(offset, nbytes, 16))  # Some drivers fill one pattern at a time.
        fill = self._session.queue_handle, handle, pattern, len(pattern), offset, nbytes
        api.check(holding(self._turn, self._api.clEnqueueFillBuffer, *fill, *_NO_EVENTS), "zeroing")

    def _wait(self) -> None:
        if self.backlog.naps:
            self.mark().wait()
        finish = partial(self._api.clFinish, self._session.queue_handle)
        api.check(self.backlog.wait(self.backlog.queued, finish), "waiting for kernels")


def _in_whole(memory: Memory) -> tuple[int, int]:
    """A handle and an offset. PoCL 3 crashes if it copies a rectangle of a sub-buffer."""
    buffer: Any = memory.owner
    if whole := buffer.associated_memobject:
        return whole.int_ptr, buffer.offset + memory.offset
    return memory.handle, memory.offset


def on_queue(queue: Any) -> OpenCLDevice:
    if not isinstance(queue, cl.CommandQueue):
        raise InputError(f"expected a pyopencl CommandQueue, got a {type(queue).__name__}")
    if queue.properties & cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE:
        raise InputError("the queue must be in order; make another on the same context")
    api.library()
    listing = listing_of(queue.device.platform, queue.device)
    return OpenCLDevice(listing, probe(listing), queue)
