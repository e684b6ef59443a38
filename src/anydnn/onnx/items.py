"""What a name in an ONNX graph can stand for."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

from anydnn.graph.leaves import constant
from anydnn.graph.node import Value
from anydnn.tensor import dtype as dtypes
from anydnn.tensor.dtype import Array, DType


@dataclass(frozen=True)
class Narrow:
    """A tensor of a type that devices lack, as int4 or float8: its numbers in a type they have."""

    numbers: Value
    dtype: DType


Tensor: TypeAlias = "Value | Narrow"
Item: TypeAlias = "Value | Narrow | list[Value] | None"
"""A tensor, a sequence of tensors, or an empty optional."""
Subgraph: TypeAlias = "Callable[..., list[Item]]"


def carrier_of(dtype: DType) -> DType:
    """The type that holds this one's numbers on a device."""
    if dtype in dtypes.ALL:
        return dtype
    if dtype.name.startswith("float"):
        return dtypes.float32
    return np.dtype(np.uint8 if dtype.name.startswith("u") else np.int8)


def limits_of(dtype: DType) -> Any:
    """NumPy's `finfo` or `iinfo`, for the narrow types too."""
    describe: Any = ml_dtypes.finfo if dtypes.is_float(carrier_of(dtype)) else ml_dtypes.iinfo
    return describe(dtype)


def numbers_of(tensor: Tensor) -> Value:
    return tensor.numbers if isinstance(tensor, Narrow) else tensor


def typed_as(numbers: Value, dtype: DType) -> Tensor:
    return numbers if dtype in dtypes.ALL else Narrow(numbers, dtype)


def tensor_of(array: Array) -> Tensor:
    return typed_as(constant(array.astype(carrier_of(array.dtype), copy=False)), array.dtype)


def values_of(item: Item) -> list[Value]:
    return [] if item is None else item if isinstance(item, list) else [numbers_of(item)]
