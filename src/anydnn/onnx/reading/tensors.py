"""ONNX's tensors and types as arrays, dtypes and ports."""

from __future__ import annotations

import math
import re
from functools import cache
from typing import cast

import numpy as np
from onnx import SparseTensorProto, TensorProto, TypeProto, helper, numpy_helper

from anydnn.errors import ModelError, UnsupportedError
from anydnn.graph.topology import Port
from anydnn.onnx.importing.items import STRING
from anydnn.onnx.reading import limits
from anydnn.onnx.reading.opened import OpenedFile
from anydnn.onnx.reading.source import Inside, Provenance
from anydnn.tensor import dtype as dtypes
from anydnn.tensor.dtype import Array, DType
from anydnn.tensor.lazy import LazyArray

NOT_A_TENSOR: DType = np.dtype(object)
"""The type of a port that holds a sequence or an optional, or that declares no type."""
_LARGEST_READ_AT_ONCE = 1 << 14


@cache
def dtype_of(code: int) -> DType:
    """The type that a TensorProto.DataType names."""
    if code not in TensorProto.DataType.values() or code == TensorProto.UNDEFINED:
        raise ModelError(f"{code} is not an element type")
    if code == TensorProto.STRING:
        return STRING
    dtype: DType = np.dtype(helper.tensor_dtype_to_np_dtype(code))
    if dtype.kind == "c":
        raise UnsupportedError(
            f"{TensorProto.DataType.Name(code).lower()} tensors are not supported"
        )
    return dtype


def code_of(dtype: DType) -> int:
    if dtype.kind in "OSTU":
        return TensorProto.STRING
    return int(helper.np_dtype_to_tensor_dtype(dtype))


class TensorReader:
    """Makes arrays of one model's tensors. Large external ones are read when they are used."""

    def __init__(self, origin: Provenance, inside: Inside | None = None) -> None:
        self._origin = origin
        self._files = {inside.location: inside.file} if inside else {}
        self._fleeting = inside.file if inside and not inside.is_private else None
        self._sparse_elements = 0

    def dense(self, tensor: TensorProto) -> Array:
        try:
            return self._contents(tensor, dtype_of(tensor.data_type), _shape(tuple(tensor.dims)))
        except (ModelError, UnsupportedError) as error:
            raise type(error)(f"the tensor {tensor.name!r}: {error}") from None

    def sparse(self, tensor: SparseTensorProto) -> Array:
        values, indices = (np.asarray(self.dense(x)) for x in (tensor.values, tensor.indices))
        name, shape = tensor.values.name, _shape(tuple(tensor.dims))
        self._sparse_elements += math.prod(shape)
        what = f"the number of elements in sparse tensors, {name!r} among them,"
        limits.check(self._sparse_elements, limits.SPARSE_ELEMENTS, what)
        try:
            is_text = values.dtype == object
            array = np.full(shape, "", object) if is_text else np.zeros(shape, values.dtype)
            places = np.unravel_index(indices, shape) if indices.ndim == 1 else tuple(indices.T)
            array.reshape(-1)[np.ravel_multi_index(places, shape)] = values.reshape(len(indices))
        except (IndexError, TypeError, ValueError):
            raise ModelError(f"the indices of the sparse tensor {name!r} do not fit it") from None
        return array

    def _contents(self, tensor: TensorProto, dtype: DType, shape: tuple[int, ...]) -> Array:
        is_external = tensor.data_location == TensorProto.EXTERNAL
        if dtype in dtypes.ALL and (is_external or tensor.HasField("raw_data")):
            size = math.prod(shape) * dtype.itemsize
            if is_external:
                file, offset, length = self._external(tensor, size)
            else:
                length = len(raw := tensor.raw_data)
            if length != size:
                raise ModelError(
                    f"its shape {shape} of {dtype} needs {size} bytes, but it holds {length}"
                )
            if is_external and size > _LARGEST_READ_AT_ONCE:
                lazy = LazyArray(shape, dtype, file.reader(offset, size))
                return np.asarray(lazy) if file is self._fleeting else cast("Array", lazy)
            raw = file.read(offset, size).tobytes() if is_external else raw
            return np.require(np.frombuffer(raw, dtype).reshape(shape), requirements="A")
        if is_external:
            file, offset, length = self._external(tensor, None)
            raw_data = file.read(offset, length).tobytes()
            tensor = TensorProto(data_type=tensor.data_type, dims=shape, raw_data=raw_data)
        try:
            return numpy_helper.to_array(tensor)
        except (ValueError, TypeError, IndexError):
            raise ModelError(
                f"its shape {shape} of {dtype} needs {math.prod(shape)} elements, "
                "which it does not hold"
            ) from None

    def _external(self, tensor: TensorProto, size: int | None) -> tuple[OpenedFile, int, int]:
        """The file, the offset and the length."""
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location, offset = entries.get("location", ""), entries.get("offset", "0")
        length = entries.get("length", str(size or 0))
        if not isinstance(location, str):
            raise ModelError(f"the name of its external data file, {location!r}, is not UTF-8")
        if not all(re.fullmatch("[0-9]{1,19}", str(number)) for number in (offset, length)):
            raise ModelError(f"its external data has the offset {offset!r} and length {length!r}")
        if location not in self._files:
            self._files[location] = OpenedFile(self._origin.locate(location))
        file = self._files[location]
        left = max(file.size - int(offset), 0)
        if left < int(length):
            raise ModelError(f"its external data file {location!r} is truncated")
        return file, int(offset), left if size is None and not int(length) else int(length)


def _shape(dims: tuple[int, ...]) -> tuple[int, ...]:
    limits.check(len(dims), limits.RANK, "the rank of a tensor")
    if any(size < 0 for size in dims) or math.prod(filter(None, dims)) > limits.ELEMENTS:
        raise ModelError(f"the shape {dims} has a negative size, or is impossibly large")
    return dims


def tensor_port(name: str, declared: TypeProto) -> Port:
    tensor = declared.tensor_type
    if not tensor.elem_type:
        return Port(name, NOT_A_TENSOR, None)
    try:
        dtype = dtype_of(tensor.elem_type)
    except (ModelError, UnsupportedError) as error:
        raise type(error)(f"{name!r}: {error}") from None
    limits.check(len(tensor.shape.dim), limits.RANK, f"the rank of {name!r}")
    shape: list[int | str | None] = []
    for dim in tensor.shape.dim:
        if dim.HasField("dim_value") and dim.dim_value >= 0:
            shape.append(dim.dim_value)
        else:  # Exporters write "?" for sizes that have nothing to do with each other.
            shape.append(None if dim.dim_param in ("", "?", "-1") else str(dim.dim_param))
    return Port(name, dtype, tuple(shape) if tensor.HasField("shape") else None)
