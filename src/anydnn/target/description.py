"""What a device can do, and what it costs."""

from __future__ import annotations

from dataclasses import KW_ONLY, replace
from typing import Literal

from anydnn.records import record
from anydnn.target.instructions import TF32, MatrixInstruction, tensor_cores, turing_cores

Kind = Literal["gpu", "cpu", "reference"]

TILES, SUBGROUPS = "tiles", "subgroups"
"""The trials that are not of a matrix instruction."""

_BYTES_FOR_A_BUFFER, _BYTES_FOR_SIZES = 16, 256
_FEW_REGISTERS, _AMPLE_REGISTERS = 100, 200
# The table of sizes, the fault word, and a template's scratch.
_UNCOUNTED_BUFFERS = 4
# A quarter of a second at 500 MHz and a fifth of the peak. Windows allows two seconds.
_OPERATIONS_OF_A_LANE = 5 * 10**7


@record
class Target:
    """The defaults describe a modest OpenCL 1.2 GPU."""

    name: str = "generic"
    kind: Kind = "gpu"
    compute_units: int = 16
    """Cores that each run whole groups. A driver may count smaller parts."""
    max_group_size: int = 256
    local_bytes: int = 32 * 1024
    """What a kernel may declare statically, which can exceed what the driver reports."""
    max_buffer_bytes: int = 128 * 2**20
    max_argument_bytes: int = 1024
    vector_width: int = 1
    """Floats in one SIMD register of a CPU."""
    float64: bool = False
    _: KW_ONLY
    family: str = ""
    """A key of `families.EXAMPLES`, if it is of such a kind. It decides nothing."""
    lanes_per_unit: int = 128
    """A GPU's multiply-adds in float32, in a cycle of one compute unit."""
    registers_per_item: int = 128
    """Words of 32 bits that a GPU's thread can hold without spilling."""
    registers_per_unit: int = 65536
    local_bytes_per_item: int | None = None
    """If set, a group that takes more for each thread leaves a compute unit over half empty."""
    max_buffers: int | None = None
    """For one kernel, if there is a limit besides `max_argument_bytes`."""
    sure_group_size: int = 0
    """Groups up to this size launch, whatever limit a built kernel reports."""
    launch_cycles: int = 4000
    """What a launch costs, in the cycles that templates estimate."""
    has_watchdog: bool = False
    """Whether the system may reset it during a long launch, as it does a display's GPU."""
    prefetches: bool = False
    """Whether a CPU's driver is known to take `__builtin_prefetch`."""
    header: str | None = None
    """The file that gives kernels the instructions for what follows."""
    attributes: str = ""
    """What each kernel is declared with."""
    subgroup_width: int = 0
    """The most threads that can trade registers, or 0. A CPU's kernels need no subgroups."""
    has_maximum: bool = False
    """Whether the header defines `greater`, one instruction that passes a NaN on."""
    has_rough_functions: bool = False
    """Whether it has a power of two and a reciprocal that are one instruction, and nearly exact."""
    groups_see_writes: bool = False
    """Whether a group can wait for another, and read what it wrote. OpenCL 1.2 promises neither."""
    matrix_instructions: tuple[MatrixInstruction, ...] = ()
    copy_engine: bool = False
    """Whether a kernel may describe matrices to an engine that fetches them."""
    nvidia_sm: int = 0
    """NVIDIA's compute capability, such as 90, or 0. It names the card, and decides nothing."""
    untried: tuple[str, ...] = ()
    """The trials that must be held on the device, each before what it tries is first used."""
    paces: tuple[tuple[str, float], ...] = ()
    """The factors by which trials have corrected the estimates of some tiles."""

    @property
    def buffers_per_kernel(self) -> int:
        fitting = (self.max_argument_bytes - _BYTES_FOR_SIZES) // _BYTES_FOR_A_BUFFER
        return min(fitting, self.max_buffers - _UNCOUNTED_BUFFERS) if self.max_buffers else fitting

    @property
    def operations_per_launch(self) -> int:
        """The most that a watchdog is sure to allow."""
        return self.compute_units * self.lanes_per_unit * _OPERATIONS_OF_A_LANE

    @property
    def saves_registers(self) -> bool:
        """Whether loops should stay loops: compilers move an unrolled one's loads to its start."""
        return self.registers_per_item < _AMPLE_REGISTERS

    @property
    def has_few_registers(self) -> bool:
        return self.registers_per_item < _FEW_REGISTERS

    @property
    def has_tensor_cores(self) -> bool:
        """Matrix instructions with templates of their own, for attention and a few rows too."""
        return any(x.file is None for x in self.matrix_instructions)

    @property
    def multiplies_tf32(self) -> bool:
        return any(TF32 in x.operand_types for x in self.matrix_instructions)

    @property
    def tuning_table(self) -> str | None:
        """Its file among the kernels, if one ships. Cards of one kind and size share it."""
        name = f"nvidia/tables/sm{self.nvidia_sm}-{self.compute_units}.json"
        return name if self.nvidia_sm else None

    def matrix_instruction(self, name: str, *operand_types: str) -> MatrixInstruction | None:
        named = (x for x in self.matrix_instructions if x.name == name)
        return next((x for x in named if set(operand_types) <= set(x.operand_types)), None)

    def instruction_for(self, *operand_types: str) -> MatrixInstruction | None:
        """One that is wrapped in a file, for a template that takes any such."""
        usable = (x for x in self.matrix_instructions if x.file)
        return next((x for x in usable if set(operand_types) <= set(x.operand_types)), None)

    def holds_locally(self, nbytes: int, threads: int) -> bool:
        """Whether a group can have so much local memory, and its compute unit still be busy."""
        return nbytes <= min(self.local_bytes, (self.local_bytes_per_item or nbytes) * threads)

    def without(self, trial: str) -> Target:
        """As it is once this has failed."""
        if trial == SUBGROUPS:
            return replace(self, header=None, subgroup_width=0)
        others = tuple(x for x in self.matrix_instructions if x.title != trial)
        return replace(self, matrix_instructions=others)

    def portable(self) -> Target:
        """The same device, seen as a plain OpenCL C 1.2 GPU."""
        return replace(
            self,
            kind="gpu",
            max_group_size=min(self.max_group_size, 256),
            local_bytes=min(self.local_bytes, 32 * 1024),
            vector_width=1,
            prefetches=False,
            header=None,
            attributes="",
            subgroup_width=0,
            has_maximum=False,
            has_rough_functions=False,
            groups_see_writes=False,
            matrix_instructions=(),
            copy_engine=False,
            nvidia_sm=0,
            untried=tuple(x for x in self.untried if x == TILES),
        )

    def as_intel(self) -> Target:
        """With cl_intel_subgroups, the one extension for subgroups that OpenCL C 1.2 can use."""
        return replace(self, header="intel/subgroups.cl", subgroup_width=32)

    def as_nvidia(self, sm: int, copy_engine: bool = False) -> Target:
        # The driver reports a limit of 256 for every kernel, and launches larger groups too.
        card = replace(self, nvidia_sm=sm, registers_per_item=255, sure_group_size=1024)
        if sm < 80:
            return replace(card, matrix_instructions=tuple(turing_cores() if sm >= 75 else ()))
        return replace(
            card,
            header="nvidia/instructions.cl",
            subgroup_width=32,
            has_maximum=True,
            has_rough_functions=True,
            groups_see_writes=True,
            matrix_instructions=tuple(tensor_cores(sm)),
            copy_engine=copy_engine,
        )
