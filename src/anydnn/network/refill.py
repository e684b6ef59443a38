"""Prepared weights, and what prepares them again without leaving the device."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from anydnn.errors import UnsupportedError
from anydnn.expr.scalar import Buffer
from anydnn.expr.size import Scope
from anydnn.program import Program, Recipe, arena_offsets
from anydnn.runtime import Device, Memory
from anydnn.runtime.launch import bind
from anydnn.tensor.dtype import Array
from anydnn.tensor.layout import Layout

Places: TypeAlias = "Mapping[str, Layout | Recipe | None]"
"""For each variable: how the device holds it, how it follows from others, or None for the host."""


@dataclass(eq=False)
class Prepared:
    """A folded, cast and packed copy. It lives as long as a program uses it."""

    recipe: Recipe
    layout: Layout
    memory: Memory
    constants: Mapping[str, Array]
    versions: tuple[int, ...] | None = None
    refill: Refill | None = None
    needs_the_host: bool = False
    """Whether the device has been found unable to prepare it."""


class Refill:
    """A program whose outputs are prepared weights, while its sources keep their places."""

    def __init__(
        self,
        program: Program,
        device: Device,
        places: Places,
        weights: Mapping[Buffer, Prepared],
        outputs: Sequence[Memory],
    ) -> None:
        self.program, self.device, self.places, self.weights = program, device, places, weights
        self._fixed = {buffer: copy.memory for buffer, copy in weights.items()}
        self._fixed |= {b: x for (b, _), x in zip(program.outputs.values(), outputs, strict=True)}
        device.build(kernel.source for kernel in program.launches)
        self._launches = {device.kernel(kernel.source): kernel for kernel in program.launches}
        if program.faults or any(
            x.max_group_size < k.group_size for x, k in self._launches.items()
        ):
            raise UnsupportedError("its kernels check indices, or their groups are too large")

    def queue(self, variables: Mapping[Buffer, Memory]) -> None:
        (stage,), size = self.program.stages, Scope().present
        homes = {buffer: (memory, 0) for buffer, memory in {**variables, **self._fixed}.items()}
        for arena in stage.arenas:
            offsets, nbytes = arena_offsets(arena, [size(tenant.nbytes) for tenant in arena])
            memory = self.device.allocate(nbytes)
            homes |= {x.buffer: (memory, at) for x, at in zip(arena, offsets, strict=True)}
        for launch, kernel in self._launches.items():
            launch.forget()
            launch.set_work(size(kernel.groups), kernel.group_size)
            bind(([(launch, 2 * n, 2 * n + 1)], *homes[b]) for n, b in enumerate(kernel.buffers))
        self.device.replay(list(self._launches))
