"""PyTorch's symbolic integers as anydnn's sizes."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Mapping
from functools import reduce
from typing import Any

import torch

from anydnn.expr import size as sizes
from anydnn.expr.size import Size

# What a size that comes from data is taken to be while an operator is tried out.
_STAND_IN = 8

_OPERATIONS: dict[str, Callable[[Any, Any], Size]] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "Pow": lambda base, exponent: math.prod([base] * exponent),
    "FloorDiv": operator.floordiv,
    "CleanDiv": operator.floordiv,
    "Mod": operator.mod,
    "PythonMod": operator.mod,
    "Max": sizes.maximum,
    "Min": sizes.minimum,
}


def symbol_of(number: Any) -> str | None:
    """Its name, if the number is a bare symbol."""
    is_symbol = isinstance(number, torch.SymInt) and number.node.expr.is_Symbol
    return str(number.node.expr) if is_symbol else None


def symbols_in(number: Any) -> set[str] | None:
    """The symbols that `size_of` needs for this number, or None if it cannot serve."""
    if not isinstance(number, torch.SymInt):
        return set() if type(number) is int else None
    expression = number.node.expr
    return set(map(str, expression.free_symbols)) if _is_expressible(expression) else None


def _is_expressible(expression: Any) -> bool:
    if expression.is_Atom:
        return bool(expression.is_Integer or (expression.is_Symbol and expression.is_integer))
    if expression.is_Pow and not (expression.exp.is_Integer and expression.exp > 0):
        return False
    return type(expression).__name__ in _OPERATIONS and all(map(_is_expressible, expression.args))


def size_of(number: Any, symbols: Mapping[str, Size]) -> Size:
    return number if isinstance(number, int) else _evaluate(number.node.expr, symbols)


def _evaluate(expression: Any, symbols: Mapping[str, Size]) -> Size:
    if expression.is_Atom:
        return symbols[str(expression)] if expression.is_Symbol else int(expression)
    operands = (_evaluate(argument, symbols) for argument in expression.args)
    return reduce(_OPERATIONS[type(expression).__name__], operands)


def memory_order(traced: torch.Tensor) -> list[int]:
    """Its axes, from the outermost in memory to the innermost."""
    return sorted(range(traced.ndim), key=lambda axis: -example_of(traced.stride(axis)))


def example_of(number: Any) -> Any:
    """The value that the number had when it was traced. Asking adds no guard."""
    if not isinstance(number, torch.SymInt | torch.SymFloat | torch.SymBool):
        return number
    return number.node.pytype(_STAND_IN) if number.node.hint is None else number.node.hint
