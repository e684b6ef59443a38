"""A memory plan: which buffer lies above which, whatever the sizes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

from anydnn.expr.index import Index
from anydnn.expr.scalar import Buffer
from anydnn.expr.signature import OFFSET_UNIT
from anydnn.records import record


@record
class Tenant:
    buffer: Buffer
    nbytes: Index
    above: tuple[int, ...]
    """The earlier tenants that it rests on. It starts where the last of them ends."""


Arena: TypeAlias = "tuple[Tenant, ...]"


def round_up(nbytes: int) -> int:
    return -(-nbytes // OFFSET_UNIT) * OFFSET_UNIT


def arena_offsets(arena: Arena, nbytes: Sequence[int]) -> tuple[list[int], int]:
    """Each tenant's offset and the arena's size, for the tenants' present sizes."""
    offsets: list[int] = []
    ends: list[int] = []
    for tenant, size in zip(arena, nbytes, strict=True):
        offsets.append(max(map(ends.__getitem__, tenant.above), default=0))
        ends.append(offsets[-1] + size + -size % OFFSET_UNIT)
    return offsets, max(ends)
