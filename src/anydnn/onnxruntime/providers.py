"""Execution providers. Whichever a program names, anydnn's own runs the whole model."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from anydnn.errors import InputError
from anydnn.onnxruntime.enums import OrtHardwareDeviceType
from anydnn.onnxruntime.places import OrtMemoryInfo, host_memory, numbered_device
from anydnn.onnxruntime.refused import refusing
from anydnn.runtime import Device, devices, select_device

PROVIDER, CPU_PROVIDER = "OpenCLExecutionProvider", "CPUExecutionProvider"
_OPTIONS = "device", "device_id", "precision"


def get_available_providers() -> list[str]:
    """anydnn's provider, and the one that programs take for granted."""
    return [PROVIDER, CPU_PROVIDER]


def get_all_providers() -> list[str]:
    """The same as those that are available."""
    return get_available_providers()


def get_device() -> str:
    """The kind of the best device: "GPU" or "CPU"."""
    return "GPU" if select_device().kind == "gpu" else "CPU"


def named_providers(providers: Any, options: Any) -> list[tuple[str, Mapping[str, Any]]]:
    """Each provider with its options, from either of the two ways to give them."""
    if providers is None:
        return []
    if not isinstance(providers, Sequence) or isinstance(providers, str):
        raise InputError(f"providers must be a list, not {providers!r}")
    pairs: list[Any]
    if options is None:
        pairs = [(x, {}) if isinstance(x, str) else x for x in providers]
    elif isinstance(options, Sequence) and len(options) == len(providers):
        pairs = list(zip(providers, options, strict=True))
    else:
        raise InputError("provider_options must be a list with a dict for each provider")
    for pair in pairs:
        match pair:
            case (str(), Mapping()):
                continue
        raise InputError(f"a provider must be a name, with a dict of options or none: {pair!r}")
    return pairs


def load_options(providers: Sequence[tuple[str, Mapping[str, Any]]]) -> dict[str, Any]:
    """Those of `load`. The CPU provider's own options concern only its memory."""
    available = get_available_providers()
    if absent := [name for name, _ in providers if name not in available]:
        message = f"{', '.join(absent)}: not available, so {PROVIDER} runs the model"
        warnings.warn(message, stacklevel=4)
    options = dict(next((options for name, options in providers if name == PROVIDER), {}))
    if unknown := [name for name in options if name not in _OPTIONS]:
        raise InputError(f"{PROVIDER} has no option {unknown[0]!r}; it has {', '.join(_OPTIONS)}")
    if (number := str(options.pop("device_id", ""))) and not number.isdecimal():
        raise InputError(f"device_id must be a whole number from 0, not {number!r}")
    return {"device": numbered_device(int(number))} | options if number else options


@dataclass(frozen=True)
class OrtHardwareDevice:
    """One of `anydnn.devices()`. Its vendor is given as the name of its driver."""

    type: OrtHardwareDeviceType
    vendor: str
    metadata: dict[str, str]
    device_id: int = 0
    vendor_id: int = 0


@dataclass(frozen=True)
class OrtEpDevice:
    """A device, for `SessionOptions.add_provider_for_devices`."""

    device: OrtHardwareDevice
    ep_options: dict[str, Any]
    ep_name: str = PROVIDER
    ep_vendor: str = "anydnn"
    ep_metadata: dict[str, str] = field(default_factory=dict)

    create_sync_stream = refusing("streams")

    def memory_info(self, memory_type: object) -> OrtMemoryInfo:
        return host_memory()


def ep_device(device: Device) -> OrtEpDevice:
    kind = OrtHardwareDeviceType.GPU if device.kind == "gpu" else OrtHardwareDeviceType.CPU
    hardware = OrtHardwareDevice(kind, device.driver, {"Description": device.name})
    return OrtEpDevice(hardware, {"device": device})


def get_ep_devices() -> list[OrtEpDevice]:
    """The OpenCL devices, the best first."""
    return [ep_device(device) for device in devices() if device.kind != "reference"]
