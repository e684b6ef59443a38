"""Operands in chunks of 16 bytes, in the very type that a matrix instruction takes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from anydnn.expr import scalar
from anydnn.expr.printer import encode
from anydnn.expr.scalar import Scalar
from anydnn.kernels.accessors import KernelBuilder
from anydnn.kernels.walk import Walk
from anydnn.tensor.dtype import BYTES, DType

CHUNK_BYTES = 16


class InMemory(NamedTuple):
    address: str
    numbers: str
    """How many to read."""
    aligned_bytes: int


def as_stored(value: Scalar, dtype: DType) -> Scalar | None:
    """The value before it is widened, if all that it reads has this type."""
    raw = value.operands[0] if value.kind == "convert" and dtype in BYTES else value
    return raw if all(load.detail.dtype == dtype for load in scalar.loads([raw])) else None


def narrowed(numbers: str, dtype: DType) -> str:
    """C for the bits of a vector, in this type."""
    bits = f"convert_uchar16({numbers})" if dtype in BYTES else encode(numbers, dtype, 8)
    return f"as_uint4({bits})"


def source_of_chunk(
    builder: KernelBuilder,
    name: str,
    walks: Sequence[Walk],
    value: Scalar,
    dtype: DType,
    alignment: int = CHUNK_BYTES,
) -> InMemory | str:
    """C for where it lies, if that is on a multiple of so many bytes; or else for its bits."""
    positions, raw = ", ".join(walk.name for walk in walks), as_stored(value, dtype)
    address, fewest = f"address_{name}", alignment // dtype.itemsize
    if raw is not None and (lanes := builder.address(address, walks, raw, fewest)):
        count = f"{address}_count({positions})"
        return InMemory(f"{address}({positions})", count, lanes * dtype.itemsize)
    builder.read(f"load_{name}", walks, value)
    return narrowed(f"load_{name}({positions})", dtype)


def define_chunk(
    builder: KernelBuilder, name: str, walks: Sequence[Walk], value: Scalar, dtype: DType
) -> None:
    """`chunk_name(positions...)` gives its bits, through the template's own `chunk_at`."""
    source = source_of_chunk(builder, name, walks, value, dtype)
    text = source if isinstance(source, str) else f"chunk_at({source.address}, {source.numbers})"
    builder.macro(f"chunk_{name}({', '.join(walk.name for walk in walks)})", text)
