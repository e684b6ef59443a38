"""Checks of the parameters that are not tensors."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from anydnn.errors import ShapeError
from anydnn.expr.size import Shape, Size, SymbolicSize


def check_choice(name: str, given: object, choices: Iterable[str]) -> None:
    *most, last = known = list(choices)
    if not isinstance(given, str) or given not in known:
        raise ShapeError(f"{name} must be {', '.join(map(repr, most))} or {last!r}, got {given!r}")


def is_size(given: object, lowest: int = 0) -> bool:
    return isinstance(given, int | SymbolicSize) and given >= lowest


def as_shape(given: Size | Sequence[Size], what: str = "sizes") -> Shape:
    shape = tuple(given) if isinstance(given, Sequence) else (given,)
    if not all(map(is_size, shape)):
        raise ShapeError(f"{what} must be whole numbers from 0, got {shape}")
    return shape


def check_epsilon(epsilon: float) -> None:
    if not epsilon >= 0:
        raise ShapeError(f"epsilon must not be negative, got {epsilon}")


def check_counts(**counts: object) -> None:
    for name, given in counts.items():
        if not is_size(given, 1):
            raise ShapeError(f"{name} must be a positive integer, got {given!r}")
