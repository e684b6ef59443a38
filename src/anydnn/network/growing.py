"""Gives each output that extends an input its memory: the input's own, or a copy with more room."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import reduce

from anydnn.errors import OutOfMemoryError
from anydnn.expr.evaluation import compile_sizes
from anydnn.expr.index import maximum
from anydnn.expr.size import count, indices_of
from anydnn.graph.node import with_axis
from anydnn.network.sizing import SizedLayouts
from anydnn.program import Program
from anydnn.program.growth import NARROW_INDEX_LIMIT, Growth
from anydnn.runtime import Device, Memory
from anydnn.runtime.locks import holding
from anydnn.runtime.rooms import Extent, Room, extended_in_place
from anydnn.tensor.layout import Layout

# Each copy gains this share of its length, so that little memory is spare and a step is copied
# about eight times in all. A short one gains some bytes besides.
_SPARE_SHARE, _SPARE_BYTES = 8, 1 << 16


class Growing:
    """One of a program's growths, on a device."""

    def __init__(self, growth: Growth, program: Program, device: Device) -> None:
        self._growth, self._device = growth, device
        outputs = [program.outputs[name] for name in growth.sources]
        self.names, self.buffers = list(growth.sources), [buffer.id for buffer, _ in outputs]
        self._layouts = SizedLayouts([replace(layout, padding=()) for _, layout in outputs])
        across = (count(with_axis(x.shape, growth.axis)) for _, x in outputs)
        widest = reduce(maximum, dict.fromkeys(indices_of([1, *across])))
        self._sizes = compile_sizes([growth.kept, growth.length, widest])
        self._itemsize = max(layout.dtype.itemsize for _, layout in outputs)
        self.serials: list[int] | None = None
        """Of the memories that the kernels were given."""

    def extend(
        self, inputs: Mapping[str, Memory | Extent], values: dict[str, int], is_awaited: bool
    ) -> tuple[list[Layout], list[Extent]]:
        """The outputs, whose new steps are yet to be written. It adds the capacity to `values`."""
        growth, (kept, length, widest) = self._growth, self._sizes(values)
        least = length + -length % growth.unit
        allowed = range(least, max(least, (NARROW_INDEX_LIMIT - 1) // widest) + 1, growth.unit)
        layouts, _ = self._layouts(values)
        places = list(map(inputs.__getitem__, growth.sources.values()))
        arguments = places, growth.axis, length, allowed
        extents = holding(self._device.lock, extended_in_place, *arguments)
        if missing := [n for n, extent in enumerate(extents) if not extent]:
            shared = next(filter(None, extents), None)
            lacking = [layouts[n] for n in missing]
            if shared or is_awaited:  # What goes to the host needs nothing to spare.
                choices = [shared.room.capacity if shared else least]
            else:
                choices = self._choices(allowed, widest * self._itemsize)
            for n, room in zip(missing, self._rooms(lacking, choices), strict=True):
                room.fill(places[n], kept, kept)
                extents[n] = room.extent(length)
        found = list(filter(None, extents))
        values[growth.capacity] = found[0].room.capacity // growth.unit
        return layouts, found

    def _choices(self, allowed: range, step_bytes: int) -> list[int]:
        """For new rooms, the better first."""
        least = allowed.start
        roomy = least + least // _SPARE_SHARE + _SPARE_BYTES // step_bytes
        most = min(roomy, self._device.target.max_buffer_bytes // step_bytes)
        return [max(min(most // allowed.step * allowed.step, allowed[-1]), least), least]

    def _rooms(self, layouts: Sequence[Layout], capacities: Sequence[int]) -> list[Room]:
        def rooms(capacity: int) -> list[Room]:
            return [Room.of(self._device, x, self._growth.axis, capacity) for x in layouts]

        for capacity in capacities[:-1]:
            with suppress(OutOfMemoryError):
                return rooms(capacity)
        return rooms(capacities[-1])
