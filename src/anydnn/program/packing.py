"""How each kernel takes its arguments, so that the host sets few, and a new size sets none.

A template takes a memory and an offset for each buffer, and then its sizes. Its kernel takes an
arena of variables only once for reading and once for writing, and many offsets as vectors: at every
launch, NVIDIA's driver spends 0.27 us on each memory and 0.06 us on any other argument. It finds
sizes, and offsets that move with them, in its own rows of a table. Only a size that changes with a
loop's steps is still an argument. `kernels/entry.cl` unpacks.
"""

from __future__ import annotations

from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from anydnn.expr.evaluation import symbols_in
from anydnn.expr.scalar import Buffer
from anydnn.expr.signature import SizeArgument
from anydnn.program.program import Program
from anydnn.program.source import Source
from anydnn.program.steps import Kernel, Repeat, Step, bodies_of

ROW_WORDS = 4
"""A row of the table is one load of so many uint32."""

_VECTOR_LANES = 16

Word = Buffer | SizeArgument
"""A buffer stands for its offset."""


class Lane(NamedTuple):
    """One uint32 of an argument that has `width` of them."""

    position: int
    number: int = 0
    width: int = 1


@dataclass
class Packing:
    """The positions of a kernel's arguments."""

    source: Source
    buffers: list[tuple[int, Lane | None]] = field(default_factory=list)
    """Those of each buffer's memory, and of its offset if that is an argument."""
    sizes: dict[int, SizeArgument] = field(default_factory=dict)
    words: list[Word] = field(default_factory=list)
    """What its rows hold."""
    table: int = 0
    """If it has rows, that of the table. The number of its first row comes next."""


Packings = Mapping[int, Packing]
"""By the identity of each launch's Kernel."""


def packings(program: Program, arena_of: Mapping[Buffer, int]) -> Packings:
    """`arena_of` tells which variables share their memory."""
    arenas = (arena for stage in program.stages for arena in stage.arenas)
    growing = (x for x in arenas if not all(isinstance(tenant.nbytes, int) for tenant in x))
    moving = {tenant.buffer for arena in growing for tenant in arena}
    counters = {counter for stage in program.stages for counter in _counters(stage.steps)}
    return {id(k): _packing(k, arena_of, moving, counters) for k in program.launches}


def _counters(steps: Sequence[Step]) -> Iterator[str]:
    for step in steps:
        if isinstance(step, Repeat):
            yield from (step.counter, step.allowed, *(step.sizes.symbols if step.sizes else ()))
        for body in bodies_of(step):
            yield from _counters(body)


def _packing(
    kernel: Kernel, arena_of: Mapping[Buffer, int], moving: Container[Buffer], counters: set[str]
) -> Packing:
    if not kernel.takes_offsets:
        return Packing(kernel.source, [(n, None) for n in range(len(kernel.buffers))])
    packing = Packing(kernel.source)
    parameters: list[tuple[str, str]] = []
    unpacked: list[str] = []

    def take(type_name: str, name: str) -> int:
        parameters.append((type_name, name))
        return len(parameters) - 1

    def fetch(word: Word) -> str:
        row, column = divmod(len(packing.words), ROW_WORDS)
        if not column:
            unpacked.append(f"const uint4 table_row{row} = size_table[first_table_row + {row}];")
        packing.words.append(word)
        return f"table_row{row}.s{column}"

    def lanes(count: int) -> Iterator[Lane]:
        for vector in range(count // _VECTOR_LANES):
            position = take(f"uint{_VECTOR_LANES}", f"offsets{vector}")
            yield from (Lane(position, n, _VECTOR_LANES) for n in range(_VECTOR_LANES))

    taken: dict[object, int] = {}
    in_vectors = lanes(sum(buffer not in moving for buffer in kernel.buffers))
    for n, buffer in enumerate(kernel.buffers):
        # No two buffers overlap, so each one's own pointer is as `restrict` as if it came alone.
        pointer = "__global uchar *" if buffer in kernel.written else "__global const uchar *"
        if (memory := (arena_of.get(buffer, buffer), pointer)) in taken:
            unpacked.append(f"{pointer}memory{n} = {parameters[taken[memory]][1]};")
        else:
            taken[memory] = take(f"{pointer}restrict", f"memory{n}")
        if buffer in moving:
            lane = None
            unpacked.append(f"const uint offset{n} = {fetch(buffer)};")
        elif lane := next(in_vectors, None):
            vector = parameters[lane.position][1]
            unpacked.append(f"const uint offset{n} = {vector}.s{lane.number:x};")
        else:
            lane = Lane(take("uint", f"offset{n}"))
        packing.buffers.append((taken[memory], lane))
    for n, size in enumerate(kernel.sizes):
        if not counters.isdisjoint(symbols_in([size.size])):
            packing.sizes[take("index_t", f"size{n}")] = size
        elif kernel.size_bytes == 8 and size.role == "value":
            high, low = fetch(replace(size, role="high")), fetch(replace(size, role="low"))
            unpacked.append(f"const long size{n} = as_long((ulong){high} << 32 | {low});")
        else:
            unpacked.append(f"const index_t size{n} = {fetch(size)};")
    if packing.words:
        packing.words += packing.words[-1:] * (-len(packing.words) % ROW_WORDS)
        packing.table = take("__global const uint4 *restrict", "size_table")
        take("uint", "first_table_row")
    if unpacked:
        lines = [
            "#define PACKED_PARAMETERS " + ", ".join(map(" ".join, parameters)),
            "#define UNPACK " + " ".join(unpacked),
        ]
        packing.source = replace(kernel.source, text="\n".join([*lines, kernel.source.text]))
    return packing
