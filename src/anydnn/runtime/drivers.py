"""Finds the OpenCL drivers, and lists their devices, best first, without opening any."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from ctypes import byref, c_uint32
from enum import IntEnum
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from anydnn.records import record
from anydnn.runtime import api
from anydnn.runtime.waiting import Background

if TYPE_CHECKING:
    import pyopencl as cl

_POCL = "Portable Computing Language"
_SIMULATORS = ("oclgrind", "emulation", "simulat")


class Tier(IntEnum):
    DISCRETE_GPU = 0
    INTEGRATED_GPU = 1
    INTEL_CPU_DRIVER = 2
    OTHER_CPU_DRIVER = 3
    SIMULATOR = 4


@record
class Listing:
    """A device that a driver offers, which is not yet a device that works."""

    device: cl.Device
    name: str
    driver: str
    tier: Tier
    identity: str
    """Differs whenever a compiled kernel might."""

    @property
    def is_cpu(self) -> bool:
        return self.tier in (Tier.INTEL_CPU_DRIVER, Tier.OTHER_CPU_DRIVER)

    @property
    def is_pocl(self) -> bool:
        return self.driver.startswith(_POCL)

    def avoid_known_faults(self) -> None:
        """PoCL 5 to 7 miscompile some kernels that have barriers, a softmax among them. Version 4
        added a second way to run a group, which is right, and as fast for a group of one."""
        if self.is_pocl and not re.search(r"\(PoCL\) [0-3]\.", self.driver):
            os.environ.setdefault("POCL_WORK_GROUP_METHOD", "cbs")


@cache
def listings() -> tuple[Listing, ...]:
    found: dict[tuple[str, int], Listing] = {}
    for platform in _platforms():
        for position, listing in enumerate(_listings_of(platform)):
            found.setdefault((listing.identity, position), listing)  # A driver may load twice.
    return tuple(sorted(found.values(), key=lambda listing: listing.tier))


def load_during(steps: Iterable[object]) -> None:
    """The drivers load on another thread, which runs no Python, and has ended when this does."""
    with _unregistered_drivers_visible():
        loading = Background(api.library().clGetPlatformIDs, 0, None, byref(c_uint32()))
        try:
            for _ in steps:
                if loading.is_done:
                    break
        finally:
            loading.result()


def _platforms() -> list[cl.Platform]:
    with _unregistered_drivers_visible():
        import pyopencl as cl

        api.library()
        try:
            return list(cl.get_platforms())
        except cl.Error:  # The loader's way to say that there are none.
            return []


@contextmanager
def _unregistered_drivers_visible() -> Iterator[None]:
    """The loader reads its variables once, so they need only be set while it starts."""
    before = {name: os.environ.get(name) for name in ("OCL_ICD_FILENAMES", "PYOPENCL_HOME")}
    # Whoever sets OCL_ICD_VENDORS is asking for those drivers and no others.
    if sys.platform == "linux" and not os.environ.get("OCL_ICD_VENDORS"):
        names = [before["OCL_ICD_FILENAMES"], "libnvidia-opencl.so.1", _intel_cpu_runtime()]
        os.environ["OCL_ICD_FILENAMES"] = ":".join(filter(None, names))
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


@cache
def _intel_cpu_runtime() -> str | None:
    """The library of the `cpu` extra, whose own .icd file names a path that does not exist."""
    from importlib import metadata

    with suppress(metadata.PackageNotFoundError):
        for file in metadata.files("intel-opencl-rt") or ():
            if file.name == "libintelocl.so":
                return str(Path(file.locate()).resolve())
    return None


def _listings_of(platform: cl.Platform) -> list[Listing]:
    import pyopencl as cl

    try:
        return [listing_of(platform, device) for device in platform.get_devices()]
    except cl.Error:  # A driver whose hardware is absent.
        return []


def listing_of(platform: cl.Platform, device: cl.Device) -> Listing:
    name = device.name.strip()
    title = f"{_POCL} (PoCL)" if platform.name == _POCL else platform.name
    driver = f"{title} {device.driver_version.strip()}"
    identity = f"{name}|{driver}|{platform.version}|{device.native_vector_width_float}"
    return Listing(device, name, driver, _tier(platform, device), identity)


def _tier(platform: cl.Platform, device: cl.Device) -> Tier:
    import pyopencl as cl

    if any(word in f"{platform.name} {device.name}".lower() for word in _SIMULATORS):
        return Tier.SIMULATOR
    if device.type & cl.device_type.CPU:
        return Tier.INTEL_CPU_DRIVER if "Intel" in platform.name else Tier.OTHER_CPU_DRIVER
    with suppress(cl.Error):  # OpenCL 2.0 deprecated the question.
        if device.host_unified_memory:
            return Tier.INTEGRATED_GPU
    return Tier.DISCRETE_GPU
