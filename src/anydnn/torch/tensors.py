"""Moves tensors between PyTorch and the device, and no more often than it must."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Any
from weakref import ref

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

from anydnn.runtime import Device, DeviceArray, to_device
from anydnn.tensor import dtype as dtypes
from anydnn.tensor.dtype import DType

DTYPES: dict[Any, DType] = {getattr(torch, dtype.name): dtype for dtype in dtypes.ALL}


def upload(tensor: torch.Tensor, device: Device) -> DeviceArray:
    contents = np.from_dlpack(_bytes_of(tensor)).view(DTYPES[tensor.dtype])
    return to_device(contents.reshape(tensor.shape), device)


def download(array: DeviceArray) -> torch.Tensor:
    tensor = torch.empty(array.shape, dtype=getattr(torch, array.dtype.name), device="cpu")
    contents = array.numpy().reshape(-1).view(np.uint8)
    if contents.size:
        _bytes_of(tensor).copy_(torch.from_numpy(contents))
    return tensor


def _bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    flat = tensor.detach().resolve_neg().contiguous()
    return flat.as_strided([flat.numel()], [1]).view(torch.uint8)


class Saved(torch.Tensor):  # type: ignore[misc]
    """A result that waits on the device for the backward pass.

    Whoever else computes with it, such as a hook on saved tensors, gets a copy of its contents.
    """

    array: DeviceArray

    @staticmethod
    def __new__(cls, array: DeviceArray) -> Saved:
        dtype = getattr(torch, array.dtype.name)
        saved: Saved = cls._make_wrapper_subclass(cls, array.shape, dtype=dtype, device="cpu")
        saved.array = array
        return saved

    def __repr__(self) -> str:
        return f"Saved({self.array})"

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is torch.ops.aten.detach.default:
            return Saved(args[0].array)
        args, kwargs = tree_map_only(Saved, lambda x: download(x.array), (args, kwargs or {}))
        return op(*args, **kwargs)


@dataclass
class _Resident:
    array: DeviceArray
    stamp: tuple[object, ...]
    contents: torch.Tensor | None
    """What was uploaded. It is None where the stamp is trusted."""
    parameter: ref[torch.Tensor]
    """Its callback drops this entry, in C, where no Ctrl-C can be lost."""


_residents: dict[int, _Resident] = {}
"""By the parameter's id, for all graphs: a backward pass finds what its forward pass uploaded."""


@dataclass(frozen=True)
class Transfers:
    device: Device
    trust_versions: bool
    """PyTorch does not count a write through `.data` or NumPy, so by default contents decide."""

    def on_device(self, tensor: torch.Tensor, *, is_lasting: bool) -> DeviceArray:
        if isinstance(tensor, Saved):
            return tensor.array
        resident = _residents.get(id(tensor))
        if resident is None and not is_lasting:
            return upload(tensor, self.device)
        version = None if tensor.is_inference() else tensor._version
        stamp = self.device, tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype, version
        is_trusted = self.trust_versions and version is not None
        if not (resident and resident.stamp == stamp and (is_trusted or _holds(resident, tensor))):
            contents = None if is_trusted else _words_of(tensor).clone()
            parameter = ref(tensor, partial(_residents.pop, id(tensor)))
            resident = _Resident(upload(tensor, self.device), stamp, contents, parameter)
            _residents[id(tensor)] = resident
        return resident.array


def _holds(resident: _Resident, tensor: torch.Tensor) -> bool:
    words = _words_of(tensor)
    return resident.contents is not None and bool(torch.equal(resident.contents, words))


def _words_of(tensor: torch.Tensor) -> torch.Tensor:
    """Its bits in the widest integers that fit, which compare fastest, and NaN equal to NaN."""
    flat = _bytes_of(tensor)
    is_aligned = flat.numel() > 0 and flat.numel() % 8 == flat.storage_offset() % 8 == 0
    return flat.view(torch.int64) if is_aligned else flat
