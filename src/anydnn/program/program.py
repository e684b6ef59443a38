"""A Program: kernels, their order and their memory, as plain data."""

from __future__ import annotations

from collections.abc import Mapping

from anydnn.expr.index import Index
from anydnn.expr.scalar import Buffer
from anydnn.expr.size import Guard
from anydnn.program.description import NodeDescription
from anydnn.program.growth import Growth
from anydnn.program.memory import Arena
from anydnn.program.recipe import Recipe
from anydnn.program.steps import Kernel, Step, kernels_in
from anydnn.records import record
from anydnn.tensor.layout import Layout


@record
class Stage:
    """Steps whose sizes are all known when they start. Every stage but the last ends in a Read."""

    guards: tuple[Guard, ...]
    arenas: tuple[Arena, ...]
    steps: tuple[Step, ...]


@record
class Program:
    stages: tuple[Stage, ...]
    inputs: Mapping[str, Buffer]
    outputs: Mapping[str, tuple[Buffer, Layout]]
    variables: Mapping[str, Buffer]
    weights: Mapping[Buffer, tuple[Recipe, Layout]]
    counters: Buffer | None
    fault_word: Buffer
    faults: tuple[str, ...]
    """The message for each value of the fault word, from 1."""
    nodes: tuple[NodeDescription, ...]
    planned_for: Mapping[str, int]
    """The values that its symbols had then."""
    nbytes: Mapping[Buffer, Index]
    contents: Mapping[Buffer, str]
    """The id of the node whose result each buffer holds."""
    factors: Buffer | None = None
    """A weight that no kernel reads: the factors folded into others. None may be outsized."""
    growths: tuple[Growth, ...] = ()

    @property
    def launches(self) -> list[Kernel]:
        return [kernel for stage in self.stages for kernel in kernels_in(stage.steps)]

    @property
    def kernels(self) -> list[Kernel]:
        return [kernel for launch in self.launches for kernel in launch.unchained]

    @property
    def bare_buffers(self) -> set[Buffer]:
        """Those that a custom kernel takes, with no offset."""
        return {buffer for k in self.launches if not k.takes_offsets for buffer in k.buffers}
