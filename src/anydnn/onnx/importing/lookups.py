"""Finding and ordering numbers exactly, whatever a device does with subnormal floats."""

from __future__ import annotations

import numpy as np

from anydnn import ops
from anydnn.graph.leaves import constant
from anydnn.graph.node import Value
from anydnn.tensor import dtype as dtypes
from anydnn.tensor.dtype import Array, DType


def key_type(dtype: DType) -> DType:
    return np.dtype(f"i{dtype.itemsize}")


def keys_of(x: Value, for_nan: Value) -> Value:
    """Consecutive integers that are ordered as the floats are. Both zeros give 0."""
    integer = key_type(x.dtype)
    bits = ops.bitcast(x, integer)
    magnitude = bits & constant(np.iinfo(integer).max, integer)
    is_nan = magnitude > constant(np.array(np.inf, x.dtype).view(integer))
    return ops.where(is_nan, for_nan, ops.where(bits < 0, -magnitude, magnitude))


def keys_of_array(x: Array, for_nan: int) -> Array:
    """As `keys_of`."""
    magnitude = np.abs(x).view(key_type(x.dtype))
    return np.where(np.isnan(x), for_nan, np.where(x < 0, -magnitude, magnitude))


def places_in(table: Array, keys: Value) -> tuple[Value, Value]:
    """Where each key stands in a sorted table, by bisection, and whether it is there at all."""
    entries, place = constant(table, dtypes.int64), ops.zeros(keys.shape, dtypes.int64)
    for bit in reversed(range((len(table) - 1).bit_length())):
        later = ops.minimum(place + (1 << bit), len(table) - 1)
        place = ops.where(ops.take(entries, later, 0) <= keys, later, place)
    return place, ops.take(entries, place, 0) == keys


def positions_in(items: Array, x: Value) -> Value:
    """Where each element first stands among the items, or else their number. A NaN finds a NaN."""
    if not len(items):
        return ops.zeros(x.shape, dtypes.int64)
    if dtypes.is_float(x.dtype):
        nan = int(np.iinfo(key_type(x.dtype)).max)
        items = keys_of_array(items.astype(x.dtype), nan)
        x = keys_of(x, constant(nan, items.dtype))
    table, firsts = np.unique(items, return_index=True)
    place, is_found = places_in(table, x.astype(dtypes.int64))
    return ops.where(is_found, ops.take(constant(firsts), place, 0), len(items))
