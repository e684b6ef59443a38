"""A kernel's arguments, collected as its expressions are printed."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, Literal

import numpy as np

from anydnn.expr.index import Index
from anydnn.expr.scalar import Buffer, is_half
from anydnn.records import record

OFFSET_UNIT = 256
"""A buffer is an allocation and an offset into it, counted in units of this many bytes."""

Role = Literal["value", "low", "high", "multiplier", "shift"]

_C_TYPES = {
    "i1": "char",
    "i2": "short",
    "i4": "int",
    "i8": "long",
    "f4": "float",
    "f8": "double",
    "u1": "uchar",
    "u2": "ushort",
    "u4": "uint",
    "u8": "ulong",
    "b1": "int",
}


def c_type(dtype: np.dtype[Any], width: int = 1) -> str:
    """A register's type. A bool is an int: 0 or 1 alone, 0 or -1 in a vector, as OpenCL has it."""
    name = "float" if is_half(dtype) else _C_TYPES[f"{dtype.kind}{dtype.itemsize}"]
    return name + (str(width) if width > 1 else "")


def stored_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The type in which elements cross memory: plain bits, where C has nothing better."""
    return np.dtype(f"u{dtype.itemsize}") if is_half(dtype) or dtype.kind == "b" else dtype


@record
class SizeArgument:
    """A size that the host evaluates, or a half of its int64 or of the recipe to divide by it."""

    size: Index
    role: Role = "value"


def numbers_of(arguments: Iterable[SizeArgument], sizes: Iterable[int]) -> list[int]:
    """What each argument is, given the present value of its size."""
    numbers = []
    for argument, size in zip(arguments, sizes, strict=False):
        if (role := argument.role) in ("low", "high"):
            size = (size if role == "low" else size >> 32) & 0xFFFFFFFF
        elif role != "value":
            # x / d is (2x * ceil(2^(31 + s) / d)) >> (32 + s), where 2^s >= d, for x below 2^31.
            divisor = max(size, 1)
            shift = (divisor - 1).bit_length()
            size = shift if role == "shift" else -(-(1 << (31 + shift)) // divisor)
        numbers.append(size)
    return numbers


class Signature:
    """Arguments are named by order of first use, so that equal layers get equal source."""

    def __init__(self, wide: bool, aliases: Mapping[Buffer, Buffer]) -> None:
        self.aliases = aliases
        self.index_dtype = np.dtype(np.int64 if wide else np.int32)
        self.buffers: dict[Buffer, int] = {}
        self.written: set[Buffer] = set()
        self.sizes: dict[SizeArgument, int] = {}

    def pointer(self, buffer: Buffer, *, writes: bool = False) -> str:
        # One memory has one pointer, or `restrict` would lie.
        buffer = self.aliases.get(buffer, buffer)
        if writes:
            self.written.add(buffer)
        return f"BUFFER{self.buffers.setdefault(buffer, len(self.buffers))}"

    def size(self, size: Index, role: Role = "value") -> str:
        if isinstance(size, int):
            return str(size) if size >= 0 else f"({size})"
        return self.argument(SizeArgument(size, role))

    def argument(self, argument: SizeArgument) -> str:
        return f"size{self.sizes.setdefault(argument, len(self.sizes))}"

    def definitions(self) -> list[str]:
        """The macros PARAMETERS and ARGUMENTS, and a typed pointer for each buffer."""
        index_type = c_type(self.index_dtype)
        lines, parameters = [f"#define index_t {index_type}"], []
        for buffer, n in self.buffers.items():
            space = "__global" if buffer in self.written else "__global const"
            parameters += [(f"{space} uchar *restrict", f"memory{n}"), ("uint", f"offset{n}")]
            address = f"memory{n} + (size_t)offset{n} * {OFFSET_UNIT}"
            lines.append(
                f"#define BUFFER{n} (({space} {c_type(stored_dtype(buffer.dtype))} *)({address}))"
            )
        parameters += [(index_type, f"size{n}") for n in self.sizes.values()]
        lines.append("#define PARAMETERS " + ", ".join(map(" ".join, parameters)))
        lines.append("#define ARGUMENTS " + ", ".join(name for _, name in parameters))
        return lines
