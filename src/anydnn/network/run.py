"""One run of a program: what it is given, and what it leaves."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from anydnn.program import Kernel
from anydnn.runtime import DeviceArray, Memory
from anydnn.runtime.faults import Doubt
from anydnn.runtime.rooms import Extent
from anydnn.tensor.dtype import Array

Receipt = list[Mapping[str, Any]]
"""A run adds its outputs to it in the instant in which it updates its variables."""
Timings = list[tuple[Kernel, float]]


class UnservedError(Exception):
    """The sizes at hand break one of the program's assumptions, which the message states."""


@dataclass
class Run:
    """One run's state, and then its record."""

    values: dict[str, int]
    inputs: Mapping[str, Memory | Extent]
    doubts: tuple[Doubt, ...] = ()
    """Those of its inputs, and then its own too."""
    timings: Timings | None = None
    is_awaited: bool = False
    """Whether its caller reads the results before doing anything else."""
    receipt: Receipt | None = None
    claims: Sequence[Extent] = ()
    """The places of its growing outputs, if a lease holds them. Those then get no arrays."""
    made: dict[int, Memory] = field(default_factory=dict)
    """That of its outputs, and of what grows in its loops, by their buffers' ids."""
    outputs: dict[str, DeviceArray] = field(default_factory=dict)
    launches: int = 0
    operations: int = 0
    has_looped: bool = False
    numbers: list[Array] = field(default_factory=list)
    """What the host has read in mid-run."""
