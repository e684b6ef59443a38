"""What a template that multiplies on tensor cores defines for instructions.cl."""

from __future__ import annotations

from collections.abc import Sequence

from anydnn.expr import scalar
from anydnn.expr.printer import encode
from anydnn.expr.scalar import Scalar
from anydnn.kernels.accessors import KernelBuilder
from anydnn.kernels.walk import Walk
from anydnn.tensor.dtype import BYTES, DType

CHUNK_BYTES = 16
_PTX_NAMES = {"float16": "f16", "bfloat16": "bf16", "int8": "s8", "uint8": "u8"}


def ptx_types(a: DType, b: DType) -> str:
    return f"{_PTX_NAMES[a.name]}.{_PTX_NAMES[b.name]}"


def define_types(builder: KernelBuilder, a: DType, b: DType) -> None:
    mma = builder.target.matrix_instruction("mma", a.name, b.name)
    assert mma is not None
    total, name, register = ("int", "s32", "r") if a in BYTES else ("float", "f32", "f")
    builder.define(
        total_t=total,
        MMA_TYPES=f'"{ptx_types(a, b)}"',
        MMA_TOTAL=f'"{name}"',
        MMA_DEPTH=f'"{mma.shape[2]}"',
    )
    builder.macro("TOTAL(x)", f'"+{register}"(x)')


def as_stored(value: Scalar, dtype: DType) -> Scalar | None:
    """The value before it is widened, if all that it reads has this type."""
    raw = value.operands[0] if value.kind == "convert" and dtype in BYTES else value
    return raw if all(load.detail.dtype == dtype for load in scalar.loads([raw])) else None


def define_fetch(
    builder: KernelBuilder, name: str, walks: Sequence[Walk], value: Scalar, dtype: DType
) -> None:
    """`fetch_name(to, positions...)` brings a chunk into local memory.

    Plain bytes are copied in the background; anything else passes through registers.
    """
    positions = ", ".join(walk.name for walk in walks)
    raw = as_stored(value, dtype)
    if raw is not None and builder.address(f"address_{name}", walks, raw):
        count = f"{dtype.itemsize} * address_{name}_count({positions})"
        text = f"copy_chunk(to, address_{name}({positions}), {count})"
    else:
        builder.read(f"load_{name}", walks, value)
        numbers = f"load_{name}({positions})"
        bits = f"convert_uchar16({numbers})" if dtype in BYTES else encode(numbers, dtype, 8)
        text = f"put_chunk(to, as_uint4({bits}))"
    builder.macro(f"fetch_{name}(to, {positions})", text)
