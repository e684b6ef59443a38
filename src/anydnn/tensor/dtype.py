"""Element types. They are NumPy's, with bfloat16 from ml_dtypes."""

from __future__ import annotations

from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike, NDArray

from anydnn.errors import UnsupportedError

DType: TypeAlias = np.dtype[Any]
Array: TypeAlias = NDArray[Any]

bool_: DType = np.dtype(np.bool_)
int32: DType = np.dtype(np.int32)
int64: DType = np.dtype(np.int64)
float16: DType = np.dtype(np.float16)
bfloat16: DType = np.dtype(ml_dtypes.bfloat16)
float32: DType = np.dtype(np.float32)
float64: DType = np.dtype(np.float64)

HALVES = (float16, bfloat16)
BYTES = (np.dtype(np.int8), np.dtype(np.uint8))
FLOATS = (*HALVES, float32, float64)
INTEGERS = tuple(np.dtype(f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64))
ALL = (bool_, *INTEGERS, *FLOATS)
LARGEST = {float16: (2 - 2**-10) * 2**15, bfloat16: (2 - 2**-7) * 2**127}


def as_dtype(spec: DTypeLike) -> DType:
    try:
        dtype = np.dtype(spec)
    except TypeError:
        dtype = np.dtype(object)
    if dtype not in ALL:
        raise UnsupportedError(f"the type {spec} is not one of {', '.join(map(str, ALL))}")
    return ALL[ALL.index(dtype)]  # An equal one that is another object is slow to compare.


def is_float(dtype: DType) -> bool:
    return dtype in FLOATS


def is_integer(dtype: DType) -> bool:
    return dtype.kind in "iu"


def computed_as(dtype: DType) -> DType:
    """16-bit floats are a way of storing; their arithmetic is float32."""
    return float32 if dtype in HALVES else dtype


def promote(a: DType, b: DType) -> DType:
    """NumPy's promotion, except that an integer takes the type of the float that it meets."""
    if is_float(a) != is_float(b):
        return a if is_float(a) else b
    if a != b and bfloat16 in (a, b):
        return np.promote_types(computed_as(a), computed_as(b))
    return np.promote_types(a, b)


def lowest(dtype: DType) -> float:
    """The identity of a maximum."""
    return -np.inf if is_float(dtype) else 0 if dtype == bool_ else int(np.iinfo(dtype).min)


def highest(dtype: DType) -> float:
    """The identity of a minimum."""
    return np.inf if is_float(dtype) else 1 if dtype == bool_ else int(np.iinfo(dtype).max)


def saturate(array: Array, dtype: DType) -> Array:
    """Converts, keeping finite values finite: the lowest float32 becomes the lowest float16."""
    if dtype in HALVES and array.dtype != dtype and array.size:
        limit = LARGEST[dtype]
        if not -limit <= array.min() <= array.max() <= limit:
            array = np.where(np.isfinite(array), np.clip(array, -limit, limit), array)
    return array.astype(dtype, copy=False)
