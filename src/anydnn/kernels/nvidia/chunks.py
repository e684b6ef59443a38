"""What a template defines for chunks.cl."""

from __future__ import annotations

from anydnn.kernels.accessors import KernelBuilder
from anydnn.kernels.chunks import narrowed
from anydnn.kernels.nvidia import HOPPER_MARK
from anydnn.kernels.nvidia.instructions import define_types
from anydnn.tensor.dtype import DType

CHUNK = 8


def define_narrowing(builder: KernelBuilder, dtype: DType) -> None:
    define_types(builder, dtype, dtype)
    builder.macro("NARROW(x)", narrowed("x", dtype))


def define_loading_early(builder: KernelBuilder, resident: int) -> None:
    """The compiler puts loads off to save registers, unless it knows how many it may use. With
    `restrict` it would move them beyond a barrier too."""
    builder.define(RESIDENT=resident, restrict="")
    if builder.target.matrix_instruction("wgmma"):
        builder.macro("RETARGETED", HOPPER_MARK)  # Only then is KEEP_RESIDENT heeded.
