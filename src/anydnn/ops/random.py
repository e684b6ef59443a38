"""Random numbers as a pure function of a key, so that a run can be repeated."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from anydnn.errors import ShapeError
from anydnn.expr.size import Size, count
from anydnn.graph.leaves import constant
from anydnn.graph.node import Value
from anydnn.graph.primitive import primitive
from anydnn.graph.trace import current_trace
from anydnn.ops.shapes import arange
from anydnn.tensor import dtype as dtypes

# The constants of the SplitMix64 generator.
_INCREMENT, _FIRST, _SECOND = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB
_PRECISION = 23


def mixed(key: Value, counter: Value) -> Value:
    """64 random bits for each counter. They also serve as further keys."""
    z = key + (counter.astype(np.uint64) + 1) * constant(_INCREMENT, np.uint64)
    z = (z ^ (z >> 30)) * constant(_FIRST, np.uint64)
    z = (z ^ (z >> 27)) * constant(_SECOND, np.uint64)
    return z ^ (z >> 31)


@primitive
def uniform(key: Value, shape: Sequence[Size]) -> Value:
    """float32 strictly between 0 and 1. Each integer `key` gives other numbers."""
    if not dtypes.is_integer(key.dtype) or key.size != 1:
        raise ShapeError(f"the key must be one integer, got {key.dtype} {key.shape}")
    bits = mixed(key.reshape(()).astype(np.uint64), arange(count(shape))) >> (64 - _PRECISION)
    return ((bits.astype(np.float32) + 0.5) * 2.0**-_PRECISION).reshape(shape)


@primitive
def dropout(x: Value, rate: float = 0.5, key: Value | None = None) -> Value:
    """Zeroes a share `rate` of x, and scales the rest so that its mean stays.

    With no `key` it acts in a Trainer's steps alone, and in any other run gives x.
    """
    if not 0 <= rate < 1:
        raise ShapeError(f"the rate must be at least 0 and below 1, got {rate}")
    if key is None and (trace := current_trace.get()):
        key = next(trace.dropout_keys, None)
    if key is None or rate == 0:
        return x
    return x * (uniform(key, x.shape) >= rate) / (1 - rate)
