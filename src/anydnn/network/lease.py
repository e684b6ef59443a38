"""A decoder's step again and again, with no work of Python's for each of its caches.

A lease takes all the spare places of the caches' rooms at once, as a longest array would. Its runs
fill those places in turn, and an array is made for a length only if someone asks for it.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from anydnn.graph.node import with_axis
from anydnn.network.executable import Executable
from anydnn.network.feed import dimensions
from anydnn.network.programs import Family
from anydnn.network.run import Run
from anydnn.runtime import DeviceArray
from anydnn.runtime.faults import Doubt
from anydnn.runtime.locks import holding
from anydnn.runtime.rooms import Extent, extended_in_place
from anydnn.tensor.layout import Layout

Arrays = Mapping[str, DeviceArray]


@dataclass(eq=False)
class Lease:
    executable: Executable
    dimension: str
    """The caches' length."""
    sizes: dict[str, int]
    """For the next run."""
    forms: dict[str, str]
    """Of the other inputs."""
    layouts: dict[str, Layout]
    claims: Sequence[Extent]
    doubts: tuple[Doubt, ...]
    weights_version: int

    @staticmethod
    def after(family: Family, inputs: Arrays, outputs: Arrays) -> Lease | None:
        """For runs like this one, if its caches go by one name as inputs and as outputs."""
        program, *others = family.programs.values()
        if others or not (executable := program and program.executable):
            return None
        growth, *more = executable.program.growths or [None]
        if more or not growth or any(x != y for x, y in growth.sources.items()):
            return None
        ports = {port.name: port.shape or () for port in family.inputs}
        caches = {name: outputs[name] for name in growth.sources}
        rest = {name: x.layout.form for name, x in inputs.items() if name not in caches}
        dimension, first = ports[name := next(iter(caches))][growth.axis], caches[name]
        is_apart = not any(dimension in ports[name] for name in rest)
        is_apart &= caches.keys().isdisjoint(executable.program.inputs)
        if not (is_apart and isinstance(dimension, str) and isinstance(first.place, Extent)):
            return None
        capacity, places = first.place.room.capacity, [x.place for x in caches.values()]
        whole = places, growth.axis, capacity, range(capacity, capacity + 1)
        claims = list(filter(None, holding(first.device.lock, extended_in_place, *whole)))
        if len(claims) < len(caches):
            return None
        sizes = dimensions(family.inputs, {**inputs, **caches})
        sizes[growth.capacity] = capacity // growth.unit
        layouts = {name: x.layout for name, x in caches.items()}
        version = executable.store.version
        return Lease(executable, dimension, sizes, rest, layouts, claims, first.doubts, version)

    def run(self, inputs: Arrays, length: int, added: int) -> Run | None:
        """From caches of this length. None if that takes more than another run of the program."""
        is_alike = {name: x.layout.form for name, x in inputs.items()} == self.forms
        is_next = length == self.sizes[self.dimension] and length + added <= self.claims[0].length
        if not (is_alike and is_next and self.executable.store.version == self.weights_version):
            return None
        doubts = (*self.doubts, *[doubt for x in inputs.values() for doubt in x.doubts])
        places = {name: x.place for name, x in inputs.items()}
        run = Run(dict(self.sizes), places, doubts, claims=self.claims)
        self.sizes[self.dimension] += added  # First, so that no place is ever written twice.
        if self.executable.run(run):
            return None
        self.doubts = run.doubts
        return run

    def caches(self, length: int) -> dict[str, DeviceArray]:
        """At a length that its runs have reached."""
        arrays, device = {}, self.executable.device
        for (name, layout), claim in zip(self.layouts.items(), self.claims, strict=True):
            own = Layout.plain(layout.dtype, with_axis(layout.shape, claim.room.axis, length))
            arrays[name] = DeviceArray(device, own, claim.room.extent(length), self.doubts)
        return arrays
