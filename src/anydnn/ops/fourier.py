"""The fast Fourier transform. Each factor of the length is one product with a small matrix.

A complex number is a last axis of two, and a real one may be a last axis of one.
"""

from __future__ import annotations

import math

import numpy as np

from anydnn.expr.size import Size, count
from anydnn.graph.leaves import constant
from anydnn.graph.movement import narrow, pad_axis, permute
from anydnn.graph.node import Value
from anydnn.ops.elementwise import minimum, sin, where
from anydnn.ops.shapes import arange, flip, stack
from anydnn.tensor.dtype import Array, DType

# A product with a matrix of this side costs about as much as the pass over memory that it saves.
_RADIX = 64
_LARGEST_PRIME = 256


def _radices(length: int) -> list[int] | None:
    """Few and even factors, the largest first. None if a prime is too large for a matrix."""
    primes = []
    for prime in range(2, _LARGEST_PRIME):
        while length % prime == 0:
            primes.append(prime)
            length //= prime
    if length > 1:
        return None
    radices = [1]
    while True:
        for prime in reversed(primes):
            radices[radices.index(min(radices))] *= prime
        if all(radix <= _RADIX or radix in primes for radix in radices):
            return sorted(radices, reverse=True)
        radices = [1] * (len(radices) + 1)


def _roots(rows: int, columns: int, length: int, sign: int) -> tuple[Array, Array]:
    """exp(sign 2πi row column / length), folded in whole numbers so that symmetries are exact."""

    def sine(quarters: Array) -> Array:
        folded = length - abs(quarters % (2 * length) - length)
        magnitude = np.sin(folded * (math.pi / 2) / length)
        return np.asarray(np.where(quarters % (4 * length) < 2 * length, magnitude, -magnitude))

    quarters = 4 * np.outer(np.arange(rows), np.arange(columns))
    return sine(quarters + length), sine(sign * quarters)


def _by_factors(x: Value, radices: list[int], sign: int) -> Value:
    """Cooley and Tukey's. Each pass turns the highest digit of time into a digit of frequency."""
    rows, left, done = x.shape[0], math.prod(radices), 1
    for radix in radices:
        left, parts = left // radix, x.shape[-1]
        cos, sine = _roots(radix, radix, radix, sign)
        matrix = np.block([[cos, sine], [-sine, cos]][:parts])
        digits = permute(x.reshape(rows, radix, left * done, parts), (0, 2, 3, 1))
        x = digits.reshape(rows * left * done, parts * radix) @ constant(matrix, x.dtype)
        x = x.reshape(rows, left, done, 2, radix)
        if left > 1:
            cos, sine = (y[:, None, None] for y in _roots(left, radix, left * radix, sign))
            turned = flip(x, 3) * constant(np.concatenate([-sine, sine], 2), x.dtype)
            x = x * constant(cos, x.dtype) + turned
        x, done = permute(x, (0, 1, 2, 4, 3)), done * radix
    last = len(radices)
    x = permute(x.reshape(rows, *radices, 2), (0, *range(last, 0, -1), last + 1))
    return x.reshape(rows, done, 2)


def _chirp(times: Value, length: Size, sign: int, dtype: DType) -> Value:
    """exp(sign πi time² / length). Only whole numbers could hold so large an angle."""
    quarters = 2 * times * times
    phase = stack([quarters + length, sign * quarters], -1) % (4 * length)
    folded = length - abs(phase % (2 * length) - length)
    magnitude = sin(folded.astype(dtype) * (math.pi / 2) / length)
    return where(phase < 2 * length, magnitude, -magnitude)


def _times(a: Value, b: Value) -> Value:
    product = a[..., :1] * b
    if a.shape[-1] == 1:
        return product
    return product + a[..., 1:] * flip(b, -1) * constant([-1, 1], b.dtype)


def _by_convolution(x: Value, sign: int) -> Value:
    """Bluestein's. One program serves all the lengths between two powers of two."""
    length, padded = x.shape[1], _RADIX
    while padded < 2 * length - 1:
        padded *= 2
    radices, times = _radices(padded), arange(padded)
    assert radices
    chirp = _chirp(arange(length), length, sign, x.dtype)
    taps = _chirp(minimum(times, padded - times), length, -sign, x.dtype)[None] / padded
    signal = pad_axis(_times(x, chirp), 1, 0, padded - length)
    spectrum = _times(_by_factors(signal, radices, -1), _by_factors(taps, radices, -1))
    return _times(narrow(_by_factors(spectrum, radices, 1), 1, 0, length), chirp)


def fourier(x: Value, inverse: bool = False) -> Value:
    """The transform of (..., length, 1 or 2) as (..., length, 2). Neither direction is scaled."""
    *batch, length, parts = x.shape
    rows, sign = x.reshape(count(batch), length, parts), 1 if inverse else -1
    radices = _radices(length) if isinstance(length, int) else None
    y = _by_factors(rows, radices, sign) if radices else _by_convolution(rows, sign)
    if parts == 1:  # Rounding must not decide the sign of these frequencies' phases.
        doubled = 2 * arange(length)[:, None]
        y = where(((doubled == 0) | (doubled == length)) & (arange(2) == 1), y - y, y)
    return y.reshape(*batch, length, 2)
