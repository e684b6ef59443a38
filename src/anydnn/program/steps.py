"""What a program does, in order: launches, choices, waits, loops and branches."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import field
from math import inf
from typing import NamedTuple, TypeAlias

from anydnn.expr.index import Index
from anydnn.expr.scalar import Buffer
from anydnn.expr.signature import SizeArgument
from anydnn.expr.size import Guard
from anydnn.program.source import Source, UserSource
from anydnn.records import record
from anydnn.tensor.dtype import DType

COUNTERS = 4096
"""The int32 zeros through which the groups of one launch may count each other."""

MOST_STEPS = 2**31 - 1
"""Kernels take a step's number as an int."""

Step: TypeAlias = "Kernel | Choose | Read | Repeat | Branch"


@record
class Work:
    """What is kept of a problem once its kernels are written. They all share one."""

    family: str
    points: Index
    operations: Index
    verdicts: Mapping[str, str]
    """Why each template of the family was chosen or passed over."""
    operand_types: tuple[DType, ...]
    """Those that it multiplies."""
    weights: Buffer | None
    """A product's prepared factor."""


@record
class Kernel:
    """One launch. Its arguments are each buffer's memory and offset, and then the sizes."""

    source: Source
    buffers: tuple[Buffer, ...]
    written: frozenset[Buffer]
    sizes: tuple[SizeArgument, ...]
    size_bytes: int
    groups: Index
    group_size: int
    nodes: tuple[str, ...] = ()
    """The ids of the user's nodes that it computes."""
    work: Work | None = field(default=None, compare=False)
    parts: tuple[Kernel, ...] = ()
    """Those that it runs in turn, if it is a chain."""

    @property
    def unchained(self) -> tuple[Kernel, ...]:
        return self.parts or (self,)

    @property
    def takes_offsets(self) -> bool:
        return not isinstance(self.source, UserSource)


@record
class Choose:
    """Takes the first way whose limit the size does not exceed, or else the last. Nothing waits."""

    size: Index
    limits: tuple[int, ...]
    ways: tuple[tuple[Step, ...], ...]


@record
class Read:
    """The host waits for integers. Each gives a symbol its value, or must be the number given."""

    buffer: Buffer
    meanings: tuple[str | int, ...]


@record
class CarriedSizes:
    """Symbols that a loop gives new values after each step. The last ones stay."""

    symbols: tuple[str, ...]
    first: tuple[Index, ...]
    following: tuple[Index, ...]
    guards: tuple[Guard, ...]
    """The loop ends before a step for which one of these fails."""
    buffers: tuple[Buffer, ...]
    """Those whose sizes follow them. They lie in no arena, and keep their contents as they grow."""


@record
class Repeat:
    count: Index
    counter: str
    """The symbol that holds the step's number."""
    body: tuple[Step, ...]
    until: Buffer | None
    """A bool that the host reads before each step."""
    sizes: CarriedSizes | None = None
    """Only a loop that lies in no other, nor in a branch, has any."""
    stride: Index = 1
    """The most steps that the body takes at once. It may follow the carried sizes."""
    taken: Buffer | None = None
    """An int32 in which such a body says how many it took, if its sizes depend on that."""

    @property
    def allowed(self) -> str:
        """The symbol that holds how many steps the body may take this time."""
        return f"{self.counter} allowed"


@record
class Branch:
    predicate: Buffer
    if_true: tuple[Step, ...]
    if_false: tuple[Step, ...]


class Range(NamedTuple):
    size: Index
    above: float
    up_to: float


def bodies_of(step: Step) -> Sequence[Sequence[Step]]:
    """A loop's body, or a branch's two."""
    if isinstance(step, Branch):
        return step.if_true, step.if_false
    return [step.body] if isinstance(step, Repeat) else []


def ranged_kernels(steps: Sequence[Step], *ranges: Range) -> Iterator[tuple[Kernel, set[Range]]]:
    """Every kernel, with the ranges of sizes in which it is chosen."""
    for step in steps:
        if isinstance(step, Kernel):
            yield step, set(ranges)
        elif isinstance(step, Choose):
            for way, *ends in zip(
                step.ways, [-inf, *step.limits], [*step.limits, inf], strict=True
            ):
                yield from ranged_kernels(way, *ranges, Range(step.size, *ends))
        for body in bodies_of(step):
            yield from ranged_kernels(body, *ranges)


def kernels_in(steps: Sequence[Step]) -> Iterator[Kernel]:
    return (kernel for kernel, _ in ranged_kernels(steps))
