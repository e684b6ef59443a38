"""What a template that multiplies on tensor cores defines for instructions.cl."""

from __future__ import annotations

from collections.abc import Sequence

from anydnn.expr.index import Index
from anydnn.expr.scalar import Scalar
from anydnn.kernels.accessors import KernelBuilder
from anydnn.kernels.chunks import source_of_chunk
from anydnn.kernels.nvidia import HOPPER_MARK
from anydnn.kernels.template import Site
from anydnn.kernels.walk import Walk
from anydnn.target import Target
from anydnn.target.instructions import TF32
from anydnn.tensor.dtype import BYTES, DType, float32

_PTX_NAMES = {"float16": "f16", "bfloat16": "bf16", "int8": "s8", "uint8": "u8", "float32": TF32}
_SMALLEST_COPY = 4
B_AND_WORDS_OF_A = '"l"(b), "r"((a).s0), "r"((a).s1), "r"((a).s2), "r"((a).s3)'
"""What wgmma is given where a lies in registers."""
_CARDS = {"mma": "from sm_80", "wgmma": "of sm_90"}


def refusal_without(instruction: str, target: Target) -> str | None:
    if target.matrix_instruction(instruction):
        return None
    return f"it needs an NVIDIA GPU {_CARDS[instruction]}, and `portable` off"


def ptx_types(a: DType, b: DType) -> str:
    return f"{_PTX_NAMES[a.name]}.{_PTX_NAMES[b.name]}"


def define_types(builder: KernelBuilder, a: DType, b: DType) -> None:
    names = (TF32 if x == float32 else x.name for x in (a, b))
    mma = builder.target.matrix_instruction("mma", *names)
    assert mma is not None
    total, name, register = ("int", "s32", "r") if a in BYTES else ("float", "f32", "f")
    builder.define(
        total_t=total,
        MMA_TYPES=f'"{ptx_types(a, b)}"',
        MMA_TOTAL=f'"{name}"',
        MMA_DEPTH=f'"{mma.shape[2]}"',
    )
    builder.macro("TOTAL(x)", f'"+{register}"(x)')


def register_list(start: int, count: int) -> str:
    return "{" + ", ".join(f"%{n}" for n in range(start, start + count)) + "}"


def wgmma(columns: int, kind: str, operands: str, totals: str, given: str) -> str:
    """The statement. It lists every register, which the preprocessor cannot count out."""
    name = f"{HOPPER_MARK}wgmma.mma_async.sync.aligned.m64n{columns}{kind}"
    instruction = f"{name} {register_list(0, columns // 2)}, {operands};"
    return f'asm volatile("{instruction}" : {totals} : {given})'


def define_merging(builder: KernelBuilder, dtype: DType, count: Index, site: Site) -> None:
    """Room for groups to pass each other so many numbers."""
    builder.define(
        ASIDE=builder.signature.pointer(site.scratch(dtype, count), writes=True),
        COUNTERS=builder.signature.pointer(site.workspace.counters(), writes=True),
    )


def define_fetch(
    builder: KernelBuilder, name: str, walks: Sequence[Walk], value: Scalar, dtype: DType
) -> None:
    """`fetch_name(to, positions...)` brings a chunk into local memory.

    Plain bytes are copied in the background; anything else passes through registers.
    """
    source = source_of_chunk(builder, name, walks, value, dtype, _SMALLEST_COPY)
    if isinstance(source, str):
        text = f"put_chunk(to, {source})"
    else:
        count = f"{dtype.itemsize} * {source.numbers}"
        text = f"copy_chunk(to, {source.address}, {count}, {source.aligned_bytes})"
    builder.macro(f"fetch_{name}(to, {', '.join(walk.name for walk in walks)})", text)
