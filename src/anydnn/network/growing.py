"""Gives each output that extends an input its memory: the input's own, or a copy with more room."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from math import prod

from anydnn.errors import OutOfMemoryError
from anydnn.expr.evaluation import compile_sizes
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
        self._lengths = compile_sizes([growth.kept, growth.length])
        self.serials: list[int] | None = None
        """Of the memories that the kernels were given."""

    def extend(
        self, inputs: Mapping[str, Memory | Extent], values: dict[str, int], is_awaited: bool
    ) -> tuple[list[Layout], list[Extent]]:
        """The outputs, whose new steps are yet to be written. It adds the capacity to `values`."""
        growth, (kept, length) = self._growth, self._lengths(values)
        layouts, _ = self._layouts(values)
        places = list(map(inputs.__getitem__, growth.sources.values()))
        arguments = places, growth.axis, length, growth.unit
        extents = holding(self._device.lock, extended_in_place, *arguments)
        if missing := [n for n, extent in enumerate(extents) if not extent]:
            shared = next(filter(None, extents), None)
            lacking = [layouts[n] for n in missing]
            choices = [shared.room.capacity] if shared else self._capacities(lacking, is_awaited)
            for n, room in zip(missing, self._rooms(lacking, choices), strict=True):
                room.fill(places[n], kept, kept)
                extents[n] = room.extent(length)
        found = list(filter(None, extents))
        values[growth.capacity] = found[0].room.capacity // growth.unit
        return layouts, found

    def _capacities(self, layouts: Sequence[Layout], is_awaited: bool) -> list[int]:
        """The better comes first. What goes to the host needs nothing to spare."""
        axis, unit = self._growth.axis, self._growth.unit
        length = int(layouts[0].shape[axis])
        widest = max(int(prod((*x.shape[:axis], *x.shape[axis + 1 :]))) for x in layouts) or 1
        nbytes = widest * max(x.dtype.itemsize for x in layouts)
        most = min(
            (NARROW_INDEX_LIMIT - 1) // widest, self._device.target.max_buffer_bytes // nbytes
        )
        roomy = min(length + length // _SPARE_SHARE + _SPARE_BYTES // nbytes, most) // unit * unit
        least = -(-length // unit) * unit
        return [least] if is_awaited or roomy <= least else [roomy, least]

    def _rooms(self, layouts: Sequence[Layout], capacities: Sequence[int]) -> list[Room]:
        def rooms(capacity: int) -> list[Room]:
            return [Room.of(self._device, x, self._growth.axis, capacity) for x in layouts]

        for capacity in capacities[:-1]:
            with suppress(OutOfMemoryError):
                return rooms(capacity)
        return rooms(capacities[-1])
