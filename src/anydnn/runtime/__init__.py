"""Drivers, devices, memory, building and launching. No driver is touched until one is asked for."""

from anydnn.runtime.cache import cache_directory
from anydnn.runtime.device import Device, DeviceArray
from anydnn.runtime.event import Event
from anydnn.runtime.launch import Launch
from anydnn.runtime.memory import Memory
from anydnn.runtime.selection import (
    INSTALL_ADVICE,
    SkippedDevice,
    adopt,
    devices,
    select_device,
    skipped_devices,
    to_device,
)
from anydnn.runtime.waiting import Background

__all__ = [
    "INSTALL_ADVICE",
    "Background",
    "Device",
    "DeviceArray",
    "Event",
    "Launch",
    "Memory",
    "SkippedDevice",
    "adopt",
    "cache_directory",
    "devices",
    "select_device",
    "skipped_devices",
    "to_device",
]
