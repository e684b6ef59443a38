"""A compiled program as a value. It needs neither the compiler, the graph nor a device."""

from anydnn.program.description import NodeDescription
from anydnn.program.encoding import from_bytes, to_bytes
from anydnn.program.memory import Arena, Tenant, arena_offsets
from anydnn.program.program import Program, Stage
from anydnn.program.recipe import Recipe
from anydnn.program.source import Source, UserSource, translation_unit
from anydnn.program.steps import (
    COUNTERS,
    MOST_STEPS,
    Branch,
    CarriedSizes,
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
    "MOST_STEPS",
    "Arena",
    "Branch",
    "CarriedSizes",
    "Choose",
    "Kernel",
    "NodeDescription",
    "Program",
    "Read",
    "Recipe",
    "Repeat",
    "Source",
    "Stage",
    "Step",
    "Tenant",
    "UserSource",
    "Work",
    "arena_offsets",
    "from_bytes",
    "kernels_in",
    "to_bytes",
    "translation_unit",
]
