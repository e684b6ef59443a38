"""Checks of the parameters that name a mode or count something."""

from __future__ import annotations

from collections.abc import Iterable

from anydnn.errors import ShapeError
from anydnn.expr.size import SymbolicSize


def check_choice(name: str, given: object, choices: Iterable[str]) -> None:
    *most, last = known = list(choices)
    if not isinstance(given, str) or given not in known:
        raise ShapeError(f"{name} must be {', '.join(map(repr, most))} or {last!r}, got {given!r}")


def is_size(given: object, lowest: int = 0) -> bool:
    return isinstance(given, int | SymbolicSize) and given >= lowest


def check_counts(**counts: object) -> None:
    for name, given in counts.items():
        if not is_size(given, 1):
            raise ShapeError(f"{name} must be a positive integer, got {given!r}")
