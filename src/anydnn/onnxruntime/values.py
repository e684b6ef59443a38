"""OrtValue: an array on the host or on a device, a sequence, or nothing."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Sequence
from itertools import count
from typing import Any

import numpy as np
from onnx import TensorProto

from anydnn.freeing import WeakValues
from anydnn.onnx.reading.declarations import element_name
from anydnn.onnx.reading.tensors import code_of, dtype_of
from anydnn.onnxruntime.exceptions import misuse, refusal
from anydnn.onnxruntime.places import HOST, OrtDevice, OrtMemoryInfo, numbered_device, place_of
from anydnn.onnxruntime.refused import refusing
from anydnn.runtime import DeviceArray, to_device
from anydnn.tensor.dtype import Array, DType

# OpenCL's buffers have no addresses. These stand for them, and lie where no process has memory.
_handles = count(1 << 62, 1 << 40)
_by_handle: WeakValues[OrtValue] = WeakValues()


def as_dtype(element_type: Any) -> DType:
    """From NumPy's type, or ONNX's number for one."""
    return dtype_of(element_type) if isinstance(element_type, int) else np.dtype(element_type)


def _check_unpacked(dtype: DType) -> None:
    if any(bits in dtype.name for bits in ("int2", "int4", "float4", "float6")):
        raise refusal(f"raw memory of {dtype}", "give an array, with a byte for each element")


def on_host(contents: Any) -> Any:
    if isinstance(contents, list):
        return list(map(on_host, contents))
    return contents.numpy() if isinstance(contents, DeviceArray) else contents


def placed(contents: Any, place: OrtDevice) -> Any:
    """What is on a device stays on that one. Only arrays of numbers can be."""
    if place.name == "cpu" or not isinstance(contents, np.ndarray | DeviceArray):
        return on_host(contents)
    if isinstance(contents, DeviceArray) or contents.dtype == object:
        return contents
    return to_device(contents, numbered_device(place.number))


def at_address(place: OrtDevice, element_type: Any, shape: Sequence[int], address: int) -> OrtValue:
    """On the host, the caller's own memory. On a device, the value whose `data_ptr` that is."""
    dtype, shape = as_dtype(element_type), tuple(map(int, shape))
    if (value := _by_handle.get(address)) is not None:
        if (value._tensor.dtype, value._tensor.shape) != (dtype, shape):
            raise misuse(f"that address is of {value!r}, which cannot be bound as {dtype} {shape}")
        return value
    if place.name != "cpu":
        reason = "OpenCL cannot reach it; bind an OrtValue, or memory on the host"
        raise refusal(f"another library's memory on {place.name!r}", reason)
    _check_unpacked(dtype)
    if dtype.kind in "OSU" or min(shape, default=0) < 0:
        raise misuse(f"an address cannot be bound as {dtype} {shape}")
    if not (nbytes := math.prod(shape) * dtype.itemsize):
        return OrtValue(np.empty(shape, dtype))
    if not address:
        raise misuse(f"the address of an array of the shape {shape} cannot be 0")
    memory: Any = (ctypes.c_char * nbytes).from_address(address)
    return OrtValue(np.frombuffer(memory, dtype).reshape(shape))


class OrtValue:
    """On the host it shares its array's memory. On a device it holds a `DeviceArray`."""

    def __init__(self, contents: Any, place: OrtDevice = HOST, declared: str = "") -> None:
        self._contents, self._place, self._declared = placed(contents, place), place, declared
        self._handle = 0

    ort_value_from_sparse_tensor = refusing("sparse values", like="SparseTensor")
    as_sparse_tensor = refusing("sparse values", like="SparseTensor")

    def __repr__(self) -> str:
        if not self.is_tensor():
            return f"OrtValue({self._declared})"
        return f"OrtValue({self.data_type()}, {self.shape()}, on {self.device_name()!r})"

    @classmethod
    def ortvalue_from_numpy(
        cls, array: Array, /, device_type: str = "cpu", device_id: int = 0, vendor_id: int = -1
    ) -> OrtValue:
        """Any type of device but "cpu" means anydnn's, which gets a copy."""
        if not isinstance(array, np.ndarray) or array.dtype.kind in "OSU":
            raise misuse("an OrtValue is made from a NumPy array of numbers")
        return cls(np.asarray(array, order="C"), OrtDevice.make(device_type, device_id, vendor_id))

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(cls, data: Array, /, onnx_element_type: int) -> OrtValue:
        """The array's bits, as a type of the same width."""
        _check_unpacked(dtype := as_dtype(onnx_element_type))
        if dtype.itemsize != data.itemsize:
            raise misuse(f"an array of {data.dtype} cannot hold the bits of {dtype}")
        return cls.ortvalue_from_numpy(data.view(dtype))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls,
        shape: Sequence[int],
        element_type: Any,
        device_type: str = "cpu",
        device_id: int = 0,
        vendor_id: int = -1,
        memory_info: OrtMemoryInfo | None = None,
    ) -> OrtValue:
        """Zeros, of NumPy's type or of ONNX's number for one."""
        if memory_info is not None:
            device_type, device_id = (place := place_of(memory_info)).name, place.number
        zeros = np.zeros(shape, as_dtype(element_type))
        return cls.ortvalue_from_numpy(zeros, device_type, device_id, vendor_id)

    @classmethod
    def from_dlpack(cls, data: Any, /) -> OrtValue:
        """It shares the memory of a tensor on the host, or of its capsule."""
        offer: Any = data if hasattr(data, "__dlpack__") else _Capsule(data)
        array = np.from_dlpack(offer)
        if not array.flags.c_contiguous:
            raise misuse("an OrtValue can share only memory that is contiguous")
        return cls(array)

    @property
    def _tensor(self) -> Array | DeviceArray:
        if not isinstance(self._contents, np.ndarray | DeviceArray):
            raise misuse(f"{self!r} holds no tensor")
        return self._contents

    def has_value(self) -> bool:
        """False for an empty optional, or an output that has not been computed."""
        return self._contents is not None

    def is_tensor(self) -> bool:
        """Whether it holds one array."""
        return isinstance(self._contents, np.ndarray | DeviceArray)

    def is_sparse_tensor(self) -> bool:
        """Never."""
        return False

    def is_tensor_sequence(self) -> bool:
        """Whether it holds a list of arrays."""
        return isinstance(self._contents, list) and "map(" not in self._declared

    def shape(self) -> list[int]:
        """Of its tensor."""
        return list(self._tensor.shape)

    def element_type(self) -> int:
        """ONNX's number for the type of its elements."""
        if self.is_tensor_sequence():
            name = self._declared.rpartition("(")[2].rstrip(")")
            return TensorProto.DataType.Value(name.upper())
        return code_of(self._tensor.dtype)

    def data_type(self) -> str:
        """Such as "tensor(float)"."""
        if not self.is_tensor():
            return self._declared
        return f"tensor({element_name(self.element_type())})"

    def tensor_size_in_bytes(self) -> int:
        """Of its elements."""
        return math.prod(self._tensor.shape) * self._tensor.dtype.itemsize

    def device_name(self) -> str:
        """The type of device that it was asked to be on."""
        return self._place.name if isinstance(self._contents, DeviceArray) else "cpu"

    def data_ptr(self) -> int:
        """Its address on the host. On a device, a number that only a binding understands."""
        if isinstance(tensor := self._tensor, np.ndarray):
            return tensor.ctypes.data
        self._handle = self._handle or next(_handles)
        _by_handle[self._handle] = self
        return self._handle

    def numpy(self) -> Array:
        """Its own array on the host, or a copy from the device."""
        return np.asarray(self._tensor)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self._tensor, dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        if not isinstance(tensor := self._tensor, np.ndarray):
            raise BufferError("DLPack cannot share OpenCL's memory; numpy() gives a copy")
        return tensor.__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return (_DLPACK_OPENCL if isinstance(self._tensor, DeviceArray) else _DLPACK_HOST), 0

    def update_inplace(self, data: Array | OrtValue) -> None:
        """Replaces its elements with as many of the same type. Its bindings see the change."""
        if not isinstance(data, np.ndarray | OrtValue):
            raise TypeError(f"an OrtValue is updated from an array, not a {type(data).__name__}")
        old, new = self._tensor, data._tensor if isinstance(data, OrtValue) else data
        if new.dtype != old.dtype or math.prod(new.shape) != math.prod(old.shape):
            raise misuse(f"{self!r} cannot be updated from {new.dtype} {list(new.shape)}")
        new = new if new.shape == old.shape else np.asarray(new).reshape(old.shape)
        if isinstance(old, np.ndarray):
            old[...] = new
        else:  # A device array never changes, so another takes its place.
            self._contents = new if isinstance(new, DeviceArray) else to_device(new, old.device)


_DLPACK_HOST, _DLPACK_OPENCL = 1, 4


class _Capsule:
    """NumPy takes a capsule only from something that offers it."""

    def __init__(self, capsule: object) -> None:
        self._capsule = capsule

    def __dlpack__(self, **options: Any) -> object:
        return self._capsule


def copy_tensors(src: Sequence[OrtValue], dst: Sequence[OrtValue], stream: None = None) -> None:
    """Copies each value into its counterpart, wherever the two lie."""
    if len(src) != len(dst):
        raise misuse(f"there are {len(src)} values to copy, but {len(dst)} to copy into")
    for source, target in zip(src, dst, strict=True):
        target.update_inplace(source)
