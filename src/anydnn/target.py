"""A device's description as plain data: all that the compiler knows about where code will run."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass, replace
from typing import Literal, NamedTuple

Kind = Literal["gpu", "cpu", "reference"]

_BYTES_FOR_A_BUFFER, _BYTES_FOR_SIZES = 16, 256


class Fragment(NamedTuple):
    """Which lane holds which element of a matrix. Each bit of a lane's number, and of an element's
    number within its lane, moves by a step of (rows, columns). The lowest bit comes first."""

    lane_steps: tuple[tuple[int, int], ...]
    element_steps: tuple[tuple[int, int], ...]


class MatrixInstruction(NamedTuple):
    """Some threads together add the product of a, m x k, and b, k x n, to their totals."""

    name: str
    shape: tuple[int, int, int]
    """m, n and k."""
    operand_types: tuple[str, ...]
    """Each operand may have any of these."""
    total_type: str
    totals: Fragment
    a: Fragment | None = None
    """None for an operand that it reads from local memory."""
    b: Fragment | None = None


@dataclass(frozen=True)
class Target:
    """The defaults describe a modest OpenCL 1.2 GPU."""

    name: str = "generic"
    kind: Kind = "gpu"
    compute_units: int = 16
    max_group_size: int = 256
    local_bytes: int = 32 * 1024
    """What a kernel may declare statically, which can exceed what the driver reports."""
    max_buffer_bytes: int = 128 * 2**20
    max_argument_bytes: int = 1024
    vector_width: int = 1
    """Floats in one SIMD register of a CPU."""
    float64: bool = False
    _: KW_ONLY
    registers_per_item: int = 128
    """Words of 32 bits that a GPU's thread can hold without spilling."""
    registers_per_unit: int = 65536
    max_buffers: int | None = None
    """For one kernel, if there is a limit besides `max_argument_bytes`."""
    sure_group_size: int = 0
    """Groups up to this size launch, whatever limit a built kernel reports."""
    launch_cycles: int = 4000
    """What a launch costs, in the cycles that templates estimate."""
    header: str | None = None
    """The file that gives kernels the instructions for what follows."""
    subgroup_width: int = 0
    """The most threads that can trade registers, or 0. A CPU's kernels need no subgroups."""
    groups_see_writes: bool = False
    """Whether a group can wait for another, and read what it wrote. OpenCL 1.2 promises neither."""
    matrix_instructions: tuple[MatrixInstruction, ...] = ()
    copy_engine: bool = False
    """Whether a kernel may describe matrices to an engine that fetches them."""
    nvidia_sm: int = 0
    """NVIDIA's compute capability, such as 90, or 0. It names the card, and decides nothing."""

    @property
    def buffers_per_kernel(self) -> int:
        fitting = (self.max_argument_bytes - _BYTES_FOR_SIZES) // _BYTES_FOR_A_BUFFER
        return min(fitting, self.max_buffers or fitting)

    @property
    def tuning_table(self) -> str | None:
        """Its file among the kernels, if one ships. Cards of one kind and size share it."""
        name = f"nvidia/tables/sm{self.nvidia_sm}-{self.compute_units}.json"
        return name if self.nvidia_sm else None

    def matrix_instruction(self, name: str, *operand_types: str) -> MatrixInstruction | None:
        named = (x for x in self.matrix_instructions if x.name == name)
        return next((x for x in named if set(operand_types) <= set(x.operand_types)), None)

    def portable(self) -> Target:
        """The same device, seen as a plain OpenCL C 1.2 GPU."""
        return replace(
            self,
            kind="gpu",
            max_group_size=min(self.max_group_size, 256),
            local_bytes=min(self.local_bytes, 32 * 1024),
            vector_width=1,
            header=None,
            subgroup_width=0,
            groups_see_writes=False,
            matrix_instructions=(),
            copy_engine=False,
            nvidia_sm=0,
        )

    def as_intel(self) -> Target:
        """With cl_intel_subgroups, the one extension for subgroups that OpenCL C 1.2 can use."""
        return replace(self, header="intel/subgroups.cl", subgroup_width=32)

    def as_nvidia(self, sm: int, copy_engine: bool = False) -> Target:
        # The driver reports a limit of 256 for every kernel, and launches larger groups too.
        card = replace(self, nvidia_sm=sm, registers_per_item=255, sure_group_size=1024)
        if sm < 80:
            return card
        return replace(
            card,
            header="nvidia/instructions.cl",
            subgroup_width=32,
            groups_see_writes=True,
            matrix_instructions=tuple(_tensor_cores(sm)),
            copy_engine=copy_engine,
        )


def _tensor_cores(sm: int) -> Iterator[MatrixInstruction]:
    """Both instructions take 32 bytes of k. Four neighbouring lanes share a line, a word each."""
    eight_rows, eight_columns = ((1, 0), (2, 0), (4, 0)), ((0, 1), (0, 2), (0, 4))
    totals = Fragment(((0, 2), (0, 4), *eight_rows), ((0, 1), (8, 0)))
    for types, total, word in (
        (("float16",), "float32", 2),
        (("bfloat16",), "float32", 2),
        (("int8", "uint8"), "int32", 4),
    ):
        within = [(0, k) for k in (1, 2) if k < word]
        a = Fragment(((0, word), (0, 2 * word), *eight_rows), (*within, (8, 0), (0, 4 * word)))
        down = tuple((k, 0) for _, k in (*within, (0, 4 * word)))
        b = Fragment(((word, 0), (2 * word, 0), *eight_columns), down)
        yield MatrixInstruction("mma", (16, 8, 8 * word), types, total, totals, a, b)
        if sm == 90:  # Four warps, and any multiple of this n up to 256.
            of_four = totals._replace(lane_steps=(*totals.lane_steps, (16, 0), (32, 0)))
            yield MatrixInstruction("wgmma", (64, 8, 8 * word), types, total, of_four)
