"""What every device offers, and the arrays that live on one."""

from __future__ import annotations

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from anydnn.errors import InputError
from anydnn.freeing import WeakValues
from anydnn.program import Source
from anydnn.runtime.event import Event
from anydnn.runtime.faults import Doubt, FaultWord, settle, unreported
from anydnn.runtime.launch import Effects, Launch
from anydnn.runtime.memory import Memory, Pool
from anydnn.runtime.rooms import Extent, Room
from anydnn.runtime.script import Script
from anydnn.runtime.waiting import Backlog
from anydnn.target import Target
from anydnn.tensor.dtype import Array, DType
from anydnn.tensor.layout import LINE_MULTIPLE, Format, Layout, PaddingLike

Peek = Callable[[], list[bytearray] | None]
"""Waits for some memories' bytes, and for no later work. None if they must be read after all."""


class _ByThread(threading.local):
    def __init__(self) -> None:
        self.words: WeakValues[FaultWord] = WeakValues()


class Device(ABC):
    """Work runs in the order in which it was asked for. Offsets and sizes are in bytes."""

    def __init__(self, target: Target, driver: str, pool: Pool) -> None:
        self.name = target.name
        self.kind = target.kind
        self.driver = driver
        self.target = target
        self.identity: str | None = None
        """By which another process finds it. None if it runs no kernels."""
        self._pool, self.lock = pool, pool.lock
        self.backlog = Backlog()
        self._by_thread = _ByThread()

    def __repr__(self) -> str:
        return f"Device({self.name!r}, kind={self.kind!r}, driver={self.driver!r})"

    @property
    def total_bytes(self) -> int:
        """The size of its memory."""
        return self._pool.total_bytes

    @property
    def allocated_bytes(self) -> int:
        """The size of all the memories that are alive."""
        return self._pool.allocated_bytes

    def allocate(self, nbytes: int) -> Memory:
        """Memory with undefined contents, which is freed when nothing refers to it."""
        return self.allocate_many([int(nbytes)])[0]

    def allocate_many(self, sizes: Sequence[int]) -> list[Memory]:
        """A memory for each size."""
        return self._pool.allocate(sizes)

    def wrap(
        self,
        buffer: Any,
        shape: Sequence[int],
        dtype: DTypeLike = "float32",
        *,
        format: str | Format | None = None,
        padding: PaddingLike = None,
    ) -> DeviceArray:
        """A pyopencl Buffer of this device's context as a device array, with no copy."""
        layout = Layout.parse(dtype, tuple(map(int, shape)), format, padding)
        return DeviceArray(self, layout, self._borrow(buffer, int(layout.nbytes)))

    def _borrow(self, buffer: Any, nbytes: int) -> Memory:
        raise InputError(f"{self!r} has no OpenCL context, so it can use no buffer")

    def write(self, memory: Memory, array: Array, offset: int = 0) -> None:
        """The caller may change `array` as soon as this returns."""
        array = np.asarray(array, order="C")
        memory.check_range(offset, array.nbytes)
        if array.nbytes:
            self._write(memory.handle, memory.offset + offset, array)

    def post(self, memory: Memory, array: Array) -> None:
        """Writes a few bytes after all earlier work, and never waits for that work."""
        self.write(memory, array)

    def read(self, memory: Memory, out: Array, offset: int = 0) -> None:
        """Fills `out`, after all earlier work."""
        if not (out.flags.c_contiguous and out.flags.writeable):
            raise ValueError("the array to read into must be contiguous and writeable")
        memory.check_range(offset, out.nbytes)
        if out.nbytes:
            self._read(memory.handle, memory.offset + offset, out)
        else:
            self._wait()

    def peek(self, memories: Sequence[Memory]) -> Peek:
        """Queues the reading of a few small memories, after all earlier work."""
        return lambda: None

    def copy(
        self,
        source: Memory,
        destination: Memory,
        nbytes: int,
        source_offset: int = 0,
        destination_offset: int = 0,
    ) -> None:
        """Queues a copy within the device."""
        source.check_range(source_offset, nbytes)
        destination.check_range(destination_offset, nbytes)
        if nbytes:
            start, to = source.offset + source_offset, destination.offset + destination_offset
            self._copy(source.handle, destination.handle, start, to, nbytes)

    def copy_lines(
        self,
        source: Memory,
        pitch: int,
        destination: Memory,
        to_pitch: int,
        nbytes: int,
        lines: int,
    ) -> None:
        """Queues a copy of the first bytes of each line. A pitch is from one line to the next."""
        if lines == 1 or pitch == to_pitch == nbytes:
            self.copy(source, destination, lines * nbytes)
        elif lines and nbytes:
            source.check_range((lines - 1) * pitch, nbytes)
            destination.check_range((lines - 1) * to_pitch, nbytes)
            self._copy_lines(source, pitch, destination, to_pitch, nbytes, lines)

    def _copy_lines(
        self,
        source: Memory,
        pitch: int,
        destination: Memory,
        to_pitch: int,
        nbytes: int,
        lines: int,
    ) -> None:
        for line in range(lines):
            self.copy(source, destination, nbytes, line * pitch, line * to_pitch)

    def zero(self, memory: Memory) -> None:
        """Queues the filling of a memory with zeros."""
        if memory.nbytes:
            self._zero(memory.handle, memory.offset, memory.nbytes)

    def synchronize(self) -> None:
        """Waits for all the work asked for so far. It raises a fault that this thread caused."""
        self._wait()
        settle(unreported(self._by_thread.words.values()))

    def fault_word(self, messages: Sequence[str]) -> FaultWord:
        """A new one, for the calling thread."""
        self.zero(memory := self.allocate(4))
        self._by_thread.words.add(word := FaultWord(memory, self, messages))
        return word

    def script(self, *, is_tiny: bool) -> Script:
        """An empty one. It is tiny if its work will be too small to share out among cores."""
        raise InputError(f"{self!r} runs no kernels")

    def with_threads(self, threads: int | None) -> Device:
        """A part of a CPU, with at most so many cores. Any other device stays whole."""
        return self

    def mark(self) -> Event:
        """An event for the end of all the work asked for so far."""
        return Event(None)

    def wait_for(self, events: Iterable[Event]) -> None:
        """Later work starts only after these."""
        for event in events:
            event.wait()

    @abstractmethod
    def flush(self) -> None:
        """Makes sure that the work asked for starts, without waiting for it."""

    def anticipate(self, occasion: str) -> None:  # noqa: B027
        """May start loading the kernels that the last process needed after saying the same."""

    def expecting_builds(self) -> AbstractContextManager[None]:
        """Around planning that will probably end in a build of many kernels."""
        return nullcontext()

    @abstractmethod
    def build(self, sources: Iterable[Source]) -> int:
        """Makes kernels available, and returns how many of them no cache held."""

    @abstractmethod
    def kernel(self, source: Source) -> Launch:
        """A new kernel object, with no argument set."""

    @abstractmethod
    def replay(self, launches: Sequence[Launch], effects: Effects = ()) -> None:
        """Queues all the launches or none, with their present arguments, and does not wait."""

    @abstractmethod
    def time(self, launches: Sequence[Launch], effects: Effects = ()) -> list[float]:
        """Runs the launches, and returns the seconds that the device spent on each."""

    @abstractmethod
    def _write(self, handle: int, offset: int, array: Array) -> None: ...

    @abstractmethod
    def _read(self, handle: int, offset: int, array: Array) -> None: ...

    @abstractmethod
    def _copy(self, source: int, destination: int, start: int, to: int, nbytes: int) -> None: ...

    @abstractmethod
    def _zero(self, handle: int, offset: int, nbytes: int) -> None: ...

    @abstractmethod
    def _wait(self) -> None: ...


@dataclass(frozen=True, eq=False, slots=True)
class DeviceArray:
    """The kernels that fill it may still be running."""

    device: Device
    layout: Layout
    place: Memory | Extent
    doubts: tuple[Doubt, ...] = ()
    """Of the runs that it comes from. If one met a bad index, reading it raises."""

    @property
    def shape(self) -> tuple[int, ...]:
        """In logical order, whatever the format."""
        return tuple(map(int, self.layout.shape))

    @property
    def dtype(self) -> DType:
        """The type of its elements."""
        return self.layout.dtype

    @property
    def memory(self) -> Memory:
        """It holds the array as `layout` says. One that shares a room is copied out for this."""
        return self.place.own_memory() if isinstance(self.place, Extent) else self.place

    @property
    def buffer(self) -> Any:
        """Its memory as a pyopencl Buffer. Only an array that has room to grow is copied, once."""
        return self.memory.lend()

    def prefix(self, length: int, axis: int) -> DeviceArray:
        """Its first `length` entries along an axis. A cache that has grown there is not copied."""
        axis, length = self._checked(axis, length)
        if length > self.shape[axis]:
            raise InputError(f"axis {axis} of {self.shape} has no prefix of length {length}")
        place = self.place
        if isinstance(place, Extent) and place.room.axis == axis and not place.apart:
            return self._within(place.room, length)
        return self._moved(axis, length, self.shape[axis])

    def with_room(self, length: int, axis: int) -> DeviceArray:
        """A copy that runs can extend in place along an axis, up to this length."""
        axis, length = self._checked(axis, length)
        return self._moved(axis, self.shape[axis], max(length, self.shape[axis]))

    def _checked(self, axis: int, length: int) -> tuple[int, int]:
        rank = len(self.layout.shape)
        if not isinstance(axis, Integral) or not -rank <= axis < rank:
            raise InputError(f"axis {axis!r} does not exist in an array of the shape {self.shape}")
        if not isinstance(length, Integral) or length < 0:
            raise InputError(f"a length must be a whole number from 0, not {length!r}")
        if not self.layout.is_plain:
            raise InputError("only a row-major array with no padding can be cut or given room")
        return int(axis) % rank, int(length)

    def _moved(self, axis: int, length: int, capacity: int) -> DeviceArray:
        capacity += -capacity % LINE_MULTIPLE if axis == len(self.shape) - 1 else 0
        room = Room.of(self.device, self.layout, axis, capacity)
        room.fill(self.place, self.shape[axis], length)
        return self._within(room, length)

    def _within(self, room: Room, length: int) -> DeviceArray:
        shape = (*self.shape[: room.axis], length, *self.shape[room.axis + 1 :])
        layout = Layout.plain(self.dtype, shape)
        return DeviceArray(self.device, layout, room.extent(length), self.doubts)

    def numpy(self) -> Array:
        """Waits for the contents, and returns a copy of them in logical order."""
        contents = np.empty([int(size) for size in self.layout.physical_shape], self.dtype)
        place = self.place
        self.device.read(place.packed() if isinstance(place, Extent) else place, contents)
        settle(self.doubts)
        return self.layout.unpack(contents)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("a device array cannot become a NumPy array without a copy")
        return np.asarray(self.numpy(), dtype)

    def __repr__(self) -> str:
        return f"DeviceArray(shape={self.shape}, dtype={self.dtype}, device={self.device.name!r})"
