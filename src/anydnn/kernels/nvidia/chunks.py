"""What a template defines for chunks.cl."""

from __future__ import annotations

from collections.abc import Sequence

from anydnn.expr.printer import encode
from anydnn.expr.scalar import Scalar
from anydnn.kernels.accessors import KernelBuilder
from anydnn.kernels.nvidia import HOPPER_MARK
from anydnn.kernels.nvidia.instructions import as_stored, define_types
from anydnn.kernels.walk import Walk
from anydnn.tensor.dtype import DType

CHUNK = 8


def define_narrowing(builder: KernelBuilder, dtype: DType) -> None:
    define_types(builder, dtype, dtype)
    builder.macro("NARROW(x)", f"as_uint4({encode('x', dtype, CHUNK)})")


def define_loading_early(builder: KernelBuilder, resident: int) -> None:
    """The compiler puts loads off to save registers, unless it knows how many it may use. With
    `restrict` it would move them beyond a barrier too."""
    builder.define(RESIDENT=resident, restrict="")
    if builder.target.matrix_instruction("wgmma"):
        builder.macro("RETARGETED", HOPPER_MARK)  # Only then is KEEP_RESIDENT heeded.


def define_chunk(
    builder: KernelBuilder, name: str, walks: Sequence[Walk], value: Scalar, dtype: DType
) -> None:
    """`chunk_name(positions...)` gives a vector's bits, as they lie in memory if they do."""
    positions, raw = ", ".join(walk.name for walk in walks), as_stored(value, dtype)
    if raw is not None and builder.address(f"address_{name}", walks, raw):
        text = f"chunk_at(address_{name}({positions}), address_{name}_count({positions}))"
    else:
        builder.read(f"load_{name}", walks, value)
        text = f"NARROW(load_{name}({positions}))"
    builder.macro(f"chunk_{name}({positions})", text)
