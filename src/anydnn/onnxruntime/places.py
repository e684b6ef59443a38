"""Where a value lies: on the host, or on one of anydnn's devices under any accelerator's name."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from anydnn.errors import InputError
from anydnn.onnxruntime.enums import (
    OrtAllocatorType,
    OrtDeviceMemoryType,
    OrtDeviceVendorId,
    OrtMemoryInfoDeviceType,
    OrtMemType,
)
from anydnn.runtime import Device, select_device

_CPU, _GPU, _NPU = (OrtMemoryInfoDeviceType[kind] for kind in ("CPU", "GPU", "NPU"))
_KINDS = {
    "cpu": (_CPU, OrtDeviceVendorId.NONE),
    "gpu": (_GPU, OrtDeviceVendorId.NONE),
    "opencl": (_GPU, OrtDeviceVendorId.NONE),
    "webgpu": (_GPU, OrtDeviceVendorId.NONE),
    "cuda": (_GPU, OrtDeviceVendorId.NVIDIA),
    "dml": (_GPU, OrtDeviceVendorId.MICROSOFT),
    "npu": (_NPU, OrtDeviceVendorId.NONE),
    "cann": (_NPU, OrtDeviceVendorId.HUAWEI),
}


def numbered_device(device_id: int) -> Device:
    """Programs say 0 when they do not care, so that is the default device."""
    return select_device(device_id or None)


@dataclass(frozen=True)
class OrtDevice:
    """A place for values."""

    name: str
    number: int = 0
    vendor: int = -1

    @staticmethod
    def make(ort_device_name: str, device_id: int, vendor_id: int = -1) -> OrtDevice:
        """ "cpu" is the host. "gpu", "cuda" and the others all mean anydnn's device."""
        if ort_device_name not in _KINDS:
            raise InputError(f"{ort_device_name!r} is no type of device; there are {[*_KINDS]}")
        return OrtDevice(ort_device_name, device_id, vendor_id)

    def device_id(self) -> int:
        return self.number

    def device_type(self) -> int:
        return int(_KINDS[self.name][0])

    def device_vendor_id(self) -> int:
        return int(_KINDS[self.name][1] if self.vendor < 0 else self.vendor)

    def device_mem_type(self) -> int:
        return int(OrtDeviceMemoryType.DEFAULT)


HOST = OrtDevice("cpu")


@dataclass
class OrtMemoryInfo:
    """A place for values, as an allocator's description."""

    name: str
    allocator_type: OrtAllocatorType
    device_id: int
    mem_type: OrtMemType
    device_mem_type: OrtDeviceMemoryType = OrtDeviceMemoryType.DEFAULT
    device_vendor_id: int = 0
    _kind: OrtMemoryInfoDeviceType | None = None

    @staticmethod
    def create_v2(
        name: str,
        kind: OrtMemoryInfoDeviceType,
        vendor_id: int,
        device_id: int,
        memory: OrtDeviceMemoryType,
        alignment: int,
        allocator_type: OrtAllocatorType,
        /,
    ) -> OrtMemoryInfo:
        usual = OrtMemType.DEFAULT
        return OrtMemoryInfo(name, allocator_type, device_id, usual, memory, vendor_id, kind)


def host_memory() -> OrtMemoryInfo:
    return OrtMemoryInfo("Cpu", OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, OrtMemType.DEFAULT)


def place_of(memory: OrtMemoryInfo) -> OrtDevice:
    is_host = memory.name in ("Cpu", "CudaPinned") if memory._kind is None else memory._kind == _CPU
    is_host |= memory.device_mem_type == OrtDeviceMemoryType.HOST_ACCESSIBLE
    return HOST if is_host else OrtDevice("gpu", memory.device_id)


class OrtArenaCfg:
    """An arena's settings. They have no effect, since anydnn plans its memory."""

    _ORDER = (
        *("max_mem", "arena_extend_strategy", "initial_chunk_size_bytes"),
        *("max_dead_bytes_per_chunk", "initial_growth_chunk_size_bytes"),
        "max_power_of_two_extend_bytes",
    )

    def __init__(self, *settings: Any) -> None:
        is_named = len(settings) == 1 and isinstance(settings[0], Mapping)
        given = settings[0] if is_named else dict(zip(self._ORDER[:4], settings, strict=True))
        if unknown := given.keys() - self._ORDER:
            raise InputError(f"an arena has no setting {min(unknown)!r}")
        vars(self).update(dict.fromkeys(self._ORDER, -1), max_mem=0)
        vars(self).update(given)
