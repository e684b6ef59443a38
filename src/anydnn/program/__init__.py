"""A compiled program as a value. It needs neither the compiler, the graph nor a device."""

from anydnn.program.memory import Arena, Tenant, arena_offsets
from anydnn.program.source import Source, UserSource, translation_unit
from anydnn.program.steps import (
    COUNTERS,
    Branch,
    Choose,
    Kernel,
    Read,
    Repeat,
    Step,
    Work,
    kernels_in,
)

__all__ = [
    "COUNTERS",
    "Arena",
    "Branch",
    "Choose",
    "Kernel",
    "Read",
    "Repeat",
    "Source",
    "Step",
    "Tenant",
    "UserSource",
    "Work",
    "arena_offsets",
    "kernels_in",
    "translation_unit",
]
