"""What a name in an ONNX graph can stand for."""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import ml_dtypes
import numpy as np

from anydnn.errors import InputError
from anydnn.graph.compute import Gather
from anydnn.graph.leaves import constant
from anydnn.graph.node import Value
from anydnn.onnx.importing.ragged import Ragged
from anydnn.onnx.importing.randomness import RandomStream
from anydnn.onnx.reading.limits import Budget
from anydnn.records import record
from anydnn.tensor import dtype as dtypes
from anydnn.tensor.dtype import Array, DType

STRING: DType = np.dtypes.StringDType()
UNUSED = "_Unused"
"""What the standard's encoders give for an unknown key, unless told otherwise."""


@record
class Narrow:
    """A tensor of a type that devices lack, as int4 or float8: its numbers in a type they have.

    A string's number is its digest, which serves to move it and to compare it.
    """

    numbers: Value
    dtype: DType
    codes: Value | None = None
    """The bytes that a constant of floats is stored as."""


class MapOf(NamedTuple):
    """A map, which only the host holds."""

    keys: list[Any]
    values: Array


Tensor: TypeAlias = "Value | Narrow"
AnySequence: TypeAlias = "list[Value] | Ragged"
Item: TypeAlias = "Value | Narrow | list[Value] | Ragged | None"
"""A tensor, a sequence of tensors, or an empty optional."""


@record
class Subgraph:
    """A graph in an attribute, with what the import around it keeps count of."""

    run: Callable[..., list[Item]]
    budget: Budget
    stream: RandomStream
    appends_to: Callable[[int, int], bool]
    """Whether an output is an input with one more element at its end, and nothing else reads it."""

    def __call__(self, *inputs: Item) -> list[Item]:
        self.budget.add_expansion()
        return self.run(*inputs)


def carrier_of(dtype: DType) -> DType:
    """The type that holds this one's numbers on a device."""
    if dtype in dtypes.ALL:
        return dtype
    if dtype == STRING:
        return dtypes.int64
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


def digest_of(text: str) -> int:
    """0 for the empty string, so that padding with zeros is padding with that."""
    digest = hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True) if text else 0


def as_strings(name: str, given: Any) -> Array:
    """An input as an array of Python strings. Bytes are read as UTF-8."""
    items = np.asarray(given, object)
    try:
        texts = [x if isinstance(x, str) else x.decode() for x in items.flat]
    except (AttributeError, UnicodeDecodeError):
        raise InputError(f"the input {name!r} must be an array of strings") from None
    return np.array(texts, object).reshape(items.shape)


def digests_of(texts: Array) -> Array:
    return np.array([digest_of(text) for text in texts.flat], np.int64).reshape(texts.shape)


def looked_up(table: Array, codes: Value) -> Value:
    return Gather(0)(constant(table, dtypes.float32), codes.astype(dtypes.int32))


def from_codes(codes: Value, dtype: DType) -> Value:
    """The narrow floats that bytes stand for."""
    return looked_up(np.arange(1 << limits_of(dtype).bits, dtype=np.uint8).view(dtype), codes)


def carried(array: Array) -> Array:
    """As a device holds it: strings as their digests, and narrow floats as their codes."""
    if array.dtype == object:
        return digests_of(array)
    if array.dtype not in dtypes.ALL and carrier_of(array.dtype) == dtypes.float32:
        return array.view(np.uint8)
    return array.astype(carrier_of(array.dtype), copy=False)


def tensor_of(array: Array, leaf: Value | None = None) -> Tensor:
    """`leaf` is the carried array as a value, if there is one already."""
    leaf = constant(carried(array)) if leaf is None else leaf
    if array.dtype == object:
        return Narrow(leaf, STRING)
    if leaf.dtype != carrier_of(array.dtype):
        return Narrow(from_codes(leaf, array.dtype), array.dtype, leaf)
    return typed_as(leaf, array.dtype)


def values_of(item: Item) -> list[Value]:
    if isinstance(item, Ragged):
        return [item.joined]
    return [] if item is None else item if isinstance(item, list) else [numbers_of(item)]
