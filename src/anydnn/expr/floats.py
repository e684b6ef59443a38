"""Floating-point arithmetic on sizes. The host does it in each run, so no device has a say in it.

A float stands in an `Index` as the bits of its float64, which holds every narrower float exactly.
"""

from __future__ import annotations

import math
import struct
from fractions import Fraction
from functools import lru_cache

import numpy as np

from anydnn.expr import index
from anydnn.expr.functions import FUNCTIONS
from anydnn.expr.index import Binary, Index, Substitution

NOT_AN_INTEGER = -(2**63)
"""What "to_integer" makes of a NaN, and of a float beyond int64."""
_FINEST_RATIO = 1 << 12
_MOST_PARTS = 1 << 32


def bits_of(number: float) -> int:
    return int(struct.unpack("q", struct.pack("d", number))[0])


def number_of(bits: int) -> float:
    return float(struct.unpack("d", struct.pack("q", bits))[0])


def intended(number: float) -> Fraction:
    """The simple ratio that was rounded to this float32, so that 0.7 of 10 is 7 and not 6."""
    simple = Fraction(number).limit_denominator(_FINEST_RATIO)
    return simple if np.float32(simple) == np.float32(number) else Fraction(number)


def is_unrounded(scale: float) -> bool:
    return scale * _FINEST_RATIO % 1 == 0


def _scaling(function: str, scale: float, size: int) -> int:
    if not 0 < scale < math.inf:
        return 0  # a guard refuses it
    p, q = intended(scale).as_integer_ratio()
    if function != "scaled":
        return p if function == "numerator" else q
    # The scale may have been rounded from a ratio too fine to be recognised. onnxruntime's product
    # in float32 mostly undoes that, and where it falls short of a simple ratio's, that was meant.
    product = calculate("multiply", "float32", bits_of(size), bits_of(scale))
    rounded = 0 if is_unrounded(scale) else calculate("to_integer", "float32", product, 0)
    return max(rounded, size * p // q)


def _common_denominator(a: float, b: float) -> int:
    """Coarser if numerators would otherwise overflow; 0, which a guard refuses, if none fits."""
    if not (abs(a) <= _MOST_PARTS and abs(b) <= _MOST_PARTS):
        return 0
    finest = _MOST_PARTS // math.ceil(max(abs(a), abs(b), 1))
    return min(math.lcm(intended(a).denominator, intended(b).denominator), finest)


@lru_cache(maxsize=4096)
def calculate(function: str, dtype: str, left: int, right: int) -> int:
    """One of the scalar functions or a conversion, in `dtype`. A unary one ignores `right`.

    Of a scale, there are also its "numerator", its "denominator", and the size `right` "scaled".
    Two floats have a "common_denominator", and a float is so many "parts" of the size `right`.
    """
    if function == "common_denominator":
        return _common_denominator(number_of(left), number_of(right))
    if function == "parts":
        return right and math.floor(intended(number_of(left)) * right)
    if function in ("numerator", "denominator", "scaled"):
        return _scaling(function, number_of(left), right)
    if function == "from_bits":
        return bits_of(struct.unpack("f", struct.pack("I", left % 2**32))[0])
    if function == "to_integer":
        return int(number_of(left)) if abs(number_of(left)) < 2**63 else NOT_AN_INTEGER
    with np.errstate(all="ignore"):
        if function == "from_integer":
            return bits_of(float(np.asarray(left).astype(dtype)))
        a, b = (np.asarray(number_of(bits)).astype(dtype) for bits in (left, right))
        if function == "convert":
            return bits_of(float(a))
        definition = FUNCTIONS[function]
        is_binary = "{1}" in str(definition.form("f"))
        result = definition.numpy(a, b) if is_binary else definition.numpy(a)
    return int(result) if definition.is_predicate else bits_of(float(result))


class Calculated(Binary):
    """What `calculate` gives for sizes that may change."""

    def __init__(self, function: str, dtype: str, left: Index, right: Index) -> None:
        self.function, self.dtype, self.sign = function, dtype, f"{function}.{dtype}"
        self.python = f"calculate({function!r}, {dtype!r}, {{0}}, {{1}})"
        super().__init__(left, right)

    def substitute(self, values: Substitution) -> Index:
        left, right = (index.substitute(side, values) for side in (self.left, self.right))
        return applied(self.function, self.dtype, left, right)


def applied(function: str, dtype: str, left: Index, right: Index) -> Index:
    if isinstance(left, int) and isinstance(right, int):
        return calculate(function, dtype, left, right)
    return Calculated(function, dtype, left, right).index
