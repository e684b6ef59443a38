"""Outputs that are an input with more added, as a decoder's cache is."""

from __future__ import annotations

from collections.abc import Mapping

from anydnn.expr.index import Index
from anydnn.records import record

NARROW_INDEX_LIMIT = 2**30
"""A buffer of so many elements needs 64-bit indices. It is half the range of an int, which leaves
room for tiles that overrun an edge. Spare capacity never takes a buffer up to it."""


@record
class Growth:
    """Kernels write only what is added. The runtime sees to it that each output's buffer starts
    with its input, and chooses how much room there is along the axis."""

    sources: Mapping[str, str]
    """The input that each output starts with."""
    axis: int
    kept: Index
    """The inputs' length."""
    length: Index
    """The outputs'."""
    capacity: str
    """The symbol that counts the room, in units."""
    unit: int
