"""Arithmetic on single numbers that depend on symbolic sizes, with the results that a run gives.

An integer is a size. A float is a size in fixed point for as long as that is exact, since the
simplifier sees through it: twice half of n is n. Any other float is a `Rounded`.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from anydnn.expr import floats, index, size as sizes
from anydnn.expr.functions import FUNCTIONS
from anydnn.expr.size import Size, SymbolicSize, index_of, present, same
from anydnn.tensor import dtype as dtypes
from anydnn.tensor.dtype import DType

_ONE = 1 << 10
# An expression spells out a shared part each time, so a few steps could make it endless.
_LONGEST_EXPRESSION = 1 << 14


class UnknownError(Exception):
    """Only a run can tell."""


@dataclass(frozen=True, eq=False)
class Rounded:
    bits: Size
    """Those of its float64."""


Number: TypeAlias = "Size | Rounded"


def _exactly(a: Size, b: Size) -> Size | None:
    return None if same(b, 0) or not same(a // b * b, a) else a // b


def _toward_zero(a: Size, b: Size) -> Size:
    if b == 0:
        return 0
    return abs(a) // abs(b) * (1 if (a >= 0) == (b >= 0) else -1)


_ROUNDINGS = "floor", "ceil", "round", "trunc"
_Functions = dict[str, Callable[..., Any]]
_ON_ANY_NUMBER: _Functions = {
    "add": operator.add,
    "subtract": operator.sub,
    "negative": operator.neg,
    "abs": abs,
    "maximum": sizes.maximum,
    "minimum": sizes.minimum,
    "equal": operator.eq,
    "not_equal": operator.ne,
    "less": operator.lt,
    "less_equal": operator.le,
}
_ON_INTEGERS: _Functions = {
    **_ON_ANY_NUMBER,
    **dict.fromkeys(_ROUNDINGS, lambda *operands: operands[0]),
    "multiply": operator.mul,
    "divide": _toward_zero,
    "fmod": lambda a, b: 0 if b == 0 else a - _toward_zero(a, b) * b,
}
_ON_FIXED_POINT: _Functions = {
    **_ON_ANY_NUMBER,
    "multiply": lambda a, b: _exactly(a * b, _ONE),
    "divide": lambda a, b: _exactly(a * _ONE, b) if isinstance(b, int) else None,
    "floor": lambda a: a // _ONE * _ONE,
    "ceil": lambda a: sizes.ceil_divide(a, _ONE) * _ONE,
}


def is_symbolic(x: Number) -> bool:
    return isinstance(x.bits if isinstance(x, Rounded) else x, SymbolicSize)


def from_float(number: float) -> Number:
    if abs(number) < 1 << 24 and number * _ONE % 1 == 0:
        return int(number * _ONE)
    return Rounded(floats.bits_of(number))


def to_float(x: Number) -> float:
    """Specialises."""
    return floats.number_of(int(x.bits)) if isinstance(x, Rounded) else int(x) / _ONE


def whole(x: Number) -> Size:
    """A float as a size, if it is a whole number for every value of its symbols."""
    size = None if isinstance(x, Rounded) else _exactly(x, _ONE)
    if size is None:
        raise UnknownError
    return size


def _bounded(size: Size) -> Size:
    if len(index.key_of(index_of(size))) > _LONGEST_EXPRESSION:
        raise UnknownError
    return size


def _wrapped(size: Size, dtype: DType) -> Size:
    low, high = int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
    if low <= present(_bounded(size)) <= high and low <= size <= high:
        return size
    return (size - low) % (high - low + 1) + low


def _fits(fixed: Size, dtype: DType) -> bool:
    """Whether the type has enough digits for it."""
    divisor = math.gcd(*(c for _, c in index.terms_of(index_of(_bounded(fixed))))) or 1
    limit = min((divisor & -divisor), _ONE) << (np.finfo(dtype).nmant + 1)
    return -limit <= fixed <= limit


def calculated(function: str, dtype: DType, left: Size, right: Size = 0) -> Size:
    return _bounded(sizes.unguarded(partial(floats.applied, function, dtype.name), left, right))


def as_bits(x: Number) -> Size:
    if isinstance(x, Rounded):
        return x.bits
    scaled = calculated("from_integer", dtypes.float64, x)
    return calculated("divide", dtypes.float64, scaled, floats.bits_of(_ONE))


def _truncated(x: Number) -> Size | None:
    """None for a float that no int64 holds."""
    if not isinstance(x, Rounded):
        return _toward_zero(x, _ONE)
    size = calculated("to_integer", dtypes.float64, x.bits)
    if isinstance(size, SymbolicSize) and size >= 0:
        return size.scope.size(index.maximum(size.expression, 0))  # a bound for the simplifier
    return None if size == floats.NOT_AN_INTEGER else size


def _on_floats(function: str, dtype: DType, *operands: Number) -> Number:
    is_predicate = FUNCTIONS[function].is_predicate
    if function in _ON_FIXED_POINT and not any(isinstance(x, Rounded) for x in operands):
        fixed: Size | None = _ON_FIXED_POINT[function](*operands)
        if fixed is not None and (is_predicate or _fits(fixed, dtype)):
            return fixed
    result = calculated(function, dtype, *map(as_bits, operands))
    if is_predicate:
        return bool(result)
    if function in _ROUNDINGS:
        size = _truncated(Rounded(result))
        if size is not None and _fits(size * _ONE, dtype):
            return size * _ONE
    return Rounded(result)


def apply(function: str, dtype: DType, *operands: Any) -> Number:
    """One of the scalar functions, on operands of the given type."""
    if dtypes.is_float(dtype):
        return _on_floats(function, dtypes.computed_as(dtype), *operands)
    if function not in _ON_INTEGERS:
        raise UnknownError
    result: Size = _ON_INTEGERS[function](*operands)
    return result if isinstance(result, bool) else _wrapped(result, dtype)


def cast(source: DType, target: DType, x: Any) -> Number:
    if target == dtypes.bool_:
        return apply("not_equal", source, x, 0)
    if target in dtypes.HALVES:
        raise UnknownError
    if not dtypes.is_float(source):
        if not dtypes.is_float(target):
            return _wrapped(x, target)
        is_exact = _fits(x * _ONE, target)
        return x * _ONE if is_exact else Rounded(calculated("from_integer", target, x))
    if dtypes.is_float(target):
        is_exact = not isinstance(x, Rounded) and _fits(x, target)
        return x if is_exact else Rounded(calculated("convert", target, as_bits(x)))
    size = _truncated(x)
    if size is None or not int(np.iinfo(target).min) <= size <= int(np.iinfo(target).max):
        raise UnknownError
    return size
