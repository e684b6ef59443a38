"""A Program: kernels, their order and their memory, as plain data."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from anydnn.compiler.markers import Weight
from anydnn.expr.index import Index
from anydnn.expr.scalar import Buffer
from anydnn.expr.size import Guard
from anydnn.graph.node import Label
from anydnn.kernels.accessors import Kernel
from anydnn.kernels.problems import Problem
from anydnn.kernels.selector import Override
from anydnn.kernels.template import Site
from anydnn.tensor.layout import Layout

Step: TypeAlias = "Kernel | Read | Repeat | Branch"


@dataclass(frozen=True)
class Read:
    """The host waits for integers. Each gives a symbol its value, or must be the number given."""

    buffer: Buffer
    meanings: tuple[str | int, ...]


@dataclass(frozen=True)
class Repeat:
    count: Index
    counter: str
    """The symbol that holds the step's number."""
    body: tuple[Step, ...]
    until: Buffer | None
    """A bool that the host reads before each step."""


@dataclass(frozen=True)
class Branch:
    predicate: Buffer
    if_true: tuple[Step, ...]
    if_false: tuple[Step, ...]


def kernels_in(steps: Sequence[Step]) -> Iterator[Kernel]:
    for step in steps:
        if isinstance(step, Kernel):
            yield step
        elif isinstance(step, Repeat):
            yield from kernels_in(step.body)
        elif isinstance(step, Branch):
            yield from kernels_in([*step.if_true, *step.if_false])


@dataclass(frozen=True)
class Tenant:
    buffer: Buffer
    nbytes: Index
    above: tuple[int, ...]
    """The earlier tenants that it rests on. It starts where the last of them ends."""


Arena: TypeAlias = "tuple[Tenant, ...]"


@dataclass(frozen=True)
class Stage:
    """Steps whose sizes are all known when they start. Every stage but the last ends in a Read."""

    guards: tuple[Guard, ...]
    arenas: tuple[Arena, ...]
    steps: tuple[Step, ...]


@dataclass(frozen=True)
class Implementation:
    """What became of one of the user's nodes."""

    name: str
    layouts: tuple[Layout, ...] = ()
    """Those of the kernel's results that reach memory."""
    verdicts: Mapping[str, str] | None = None


@dataclass(frozen=True)
class Task:
    """A choice of kernel that the tuner could improve on."""

    problem: Problem
    site: Site
    override: Override | None
    nbytes: Mapping[Buffer, Index]


@dataclass(frozen=True)
class Program:
    stages: tuple[Stage, ...]
    inputs: Mapping[str, Buffer]
    outputs: Mapping[str, tuple[Buffer, Layout]]
    variables: Mapping[str, Buffer]
    weights: Mapping[Buffer, tuple[Weight, Layout]]
    counters: Buffer | None
    fault_word: Buffer
    faults: tuple[str, ...]
    """The message for each value of the fault word, from 1."""
    implementations: Mapping[Label, Implementation]
    tasks: Mapping[str, Task]
    nbytes: Mapping[Buffer, Index]
    contents: Mapping[Buffer, str]
    """The id of the node whose result each buffer holds."""

    @property
    def launches(self) -> list[Kernel]:
        return [kernel for stage in self.stages for kernel in kernels_in(stage.steps)]

    @property
    def kernels(self) -> list[Kernel]:
        return [kernel for launch in self.launches for kernel in launch.unchained]
