"""A device's description as plain data: all that the compiler knows about where code will run."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal

Kind = Literal["gpu", "cpu", "reference"]


@dataclass(frozen=True)
class Target:
    """The defaults describe a modest OpenCL 1.2 GPU."""

    name: str = "generic"
    kind: Kind = "gpu"
    compute_units: int = 16
    max_group_size: int = 256
    local_bytes: int = 32 * 1024
    """What a kernel may declare statically, which on NVIDIA can exceed what the driver reports."""
    max_buffer_bytes: int = 128 * 2**20
    max_argument_bytes: int = 1024
    vector_width: int = 1
    """Floats in one SIMD register of a CPU."""
    float64: bool = False
    nvidia_sm: int = 0
    """NVIDIA's compute capability, such as 90; 0 wherever inline PTX may not be used."""
    intel_subgroups: bool = False
    """The one extension for subgroups that OpenCL C 1.2 can use. A CPU's kernels need none."""
    copy_engine: bool = False
    """Whether a kernel may describe matrices to sm_90's bulk copy engine."""

    def portable(self) -> Target:
        """The same device, seen as a plain OpenCL C 1.2 GPU."""
        return replace(
            self,
            kind="gpu",
            max_group_size=min(self.max_group_size, 256),
            local_bytes=min(self.local_bytes, 32 * 1024),
            vector_width=1,
            nvidia_sm=0,
            intel_subgroups=False,
            copy_engine=False,
        )
