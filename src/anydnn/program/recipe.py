"""How a weight is derived from sources that it names, and does not hold."""

from __future__ import annotations

import hashlib
from functools import cached_property
from typing import Any

from anydnn.records import record
from anydnn.tensor.dtype import Array

VARIABLE, CONSTANT, LITERAL = "variable", "constant", "literal"
"""The kinds of source. The first two have a name; a literal has a type, a shape and its bytes."""

_LARGEST_FACTOR = 2.0**32
"""Folded into weights, it overflows no term that was below 2^96."""


def is_outsized(factors: Array) -> bool:
    """A NaN is not: it has the same effect before a sum as after it."""
    return bool((abs(factors) > _LARGEST_FACTOR).any())


@record
class Operation:
    kind: str
    """A source's, or the name of a core op."""
    parameters: tuple[Any, ...]
    operands: tuple[int, ...] = ()
    """The places of earlier operations."""
    blames: tuple[str, str] | None = None
    """The id and type of the user's node, if the operation can fail."""


@record
class Recipe:
    """The last operation gives the weight."""

    operations: tuple[Operation, ...]

    @cached_property
    def key(self) -> str:
        """Equal for equal recipes, whichever program they come from."""
        return hashlib.sha256(repr(self.operations).encode()).hexdigest()

    @cached_property
    def variables(self) -> tuple[str, ...]:
        return self._names(VARIABLE)

    @cached_property
    def constants(self) -> tuple[str, ...]:
        return self._names(CONSTANT)

    def _names(self, kind: str) -> tuple[str, ...]:
        return tuple(x.parameters[0] for x in self.operations if x.kind == kind)
