"""Memory with room along one axis, which arrays of different lengths share.

No array ever sees a change: one is extended in place only while no longer one is alive. Those
that have been dropped do not count, since the queue is in order and their readers came first.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from operator import attrgetter, call
from threading import RLock
from types import SimpleNamespace
from typing import Protocol
from weakref import ref

from anydnn.runtime.locks import holding
from anydnn.runtime.memory import Memory
from anydnn.tensor.layout import Layout


class _Keeper(Protocol):
    lock: RLock

    def allocate(self, nbytes: int) -> Memory: ...

    def copy_lines(
        self,
        source: Memory,
        pitch: int,
        destination: Memory,
        to_pitch: int,
        nbytes: int,
        lines: int,
    ) -> None: ...


@dataclass(eq=False)
class Room:
    """A row-major tensor's lines along an axis, each with places for `capacity` steps."""

    device: _Keeper
    axis: int
    lines: int
    step_bytes: int
    capacity: int
    memory: Memory = field(init=False)
    extents: list[ref[Extent]] = field(default_factory=list)
    """From the shortest to the longest. Some may have been dropped."""

    def __post_init__(self) -> None:
        self.memory = self.device.allocate(self.lines * self.capacity * self.step_bytes)

    @staticmethod
    def of(device: _Keeper, layout: Layout, axis: int, capacity: int) -> Room:
        """For tensors like this one, which is plain."""
        shape = list(map(int, layout.shape))
        step_bytes = math.prod(shape[axis + 1 :]) * layout.dtype.itemsize
        return Room(device, axis, math.prod(shape[:axis]), step_bytes, capacity)

    def fill(self, source: Memory | Extent, length: int, count: int) -> None:
        """Copies the first `count` steps of a tensor of this length."""
        if isinstance(source, Extent):
            if source.room.axis == self.axis and not source.apart:
                length, source = source.room.capacity, source.room.memory
            else:
                source = source.packed()
        pitch, own, nbytes = (n * self.step_bytes for n in (length, self.capacity, count))
        self.device.copy_lines(source, pitch, self.memory, own, nbytes, self.lines)

    def extent(self, length: int) -> Extent:
        """Of steps that it holds already, or that no one else can know of yet."""
        extent = Extent(room=self, length=length)
        holding(self.device.lock, self._enter, extent)
        return extent

    def _enter(self, extent: Extent) -> None:
        alive = filter(None, map(call, self.extents))
        self.extents = list(map(ref, sorted([*alive, extent], key=attrgetter("length"))))


class Extent(SimpleNamespace):
    """The first steps of a room, which stay as they are while this lives."""

    room: Room
    length: int
    apart: Memory | None = None
    """A copy of them, once someone has asked for memory of their own. It then stands for them."""

    def packed(self) -> Memory:
        """The steps with no gaps between their lines, to be read at once."""
        room = self.room
        if self.apart or room.capacity == self.length or room.lines == 1:
            return self.apart or room.memory
        return self._copy()

    def own_memory(self) -> Memory:
        self.apart = self.apart or self._copy()
        return self.apart

    @property
    def start(self) -> tuple[int, int]:
        """As a Memory's, for a kernel that reads it."""
        return self.own_memory().start

    def _copy(self) -> Memory:
        room = self.room
        tight = Room(room.device, room.axis, room.lines, room.step_bytes, self.length)
        tight.fill(self, self.length, self.length)
        return tight.memory


def extended_in_place(
    places: Sequence[Memory | Extent], axis: int, length: int, capacities: range
) -> list[Extent | None]:
    """Longer extents for those that allow it, in rooms of one capacity. It needs the device's lock.

    Whoever gets one must queue the writing of its new steps before anyone else sees it.
    """
    extents: list[Extent | None] = []
    capacity = None
    for place in places:
        extents.append(None)
        if type(place) is not Extent or place.apart or (room := place.room).axis != axis:
            continue
        if capacity is None and room.capacity in capacities:
            capacity = room.capacity
        known = room.extents
        while (longest := known[-1]()) is None:
            known.pop()
        if room.capacity == capacity and longest.length == place.length:
            if len(known) > 1 and known[-2]() is None:
                del known[-2]
            extents[-1] = longer = Extent(room=room, length=length)
            known.append(ref(longer))
    return extents
