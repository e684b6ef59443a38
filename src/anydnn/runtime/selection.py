"""Which devices work, and which one a user means. A device is tested only when it is considered."""

from __future__ import annotations

import os
import threading
import warnings
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import islice
from typing import Any, NamedTuple

from numpy.typing import ArrayLike

from anydnn.errors import DeviceError, Error
from anydnn.runtime import api
from anydnn.runtime.device import Device, DeviceArray
from anydnn.runtime.drivers import Listing, listings, load_during
from anydnn.runtime.locks import holding
from anydnn.runtime.reference import ReferenceDevice
from anydnn.target import Target
from anydnn.tensor.foreign import host_array
from anydnn.tensor.layout import Format, Layout, PaddingLike

INSTALL_ADVICE = (
    "Install your GPU's OpenCL driver, or one for the CPU: anydnn's `cpu` extra on x86-64 Linux, "
    "or PoCL (the package pocl-opencl-icd on Debian and Ubuntu, pocl elsewhere)."
)

_REFERENCE = ReferenceDevice()
_NAMES_OF_REFERENCE = "reference", "numpy"
_lock = threading.RLock()


class SkippedDevice(NamedTuple):
    name: str
    reason: str


def devices() -> list[Device]:
    """The devices that work, best first. The last is the NumPy `reference` device."""
    return list(_all_working())


def skipped_devices() -> list[SkippedDevice]:
    """The devices that a driver lists, but that cannot build and run a kernel."""
    return [item for item in map(_verdict, _listings()) if isinstance(item, SkippedDevice)]


def select_device(spec: str | int | Device | None = None) -> Device:
    """Takes a kind, an index into `devices()`, or part of a driver's or a device's name.

    None means ANYDNN_DEVICE if that is set, and otherwise the best device.
    """
    if isinstance(spec, Device):
        return spec
    origin = ""
    if spec is None:
        spec, origin = os.environ.get("ANYDNN_DEVICE", ""), " (from ANYDNN_DEVICE)"
    wanted = _normalized(spec)
    if not wanted:
        return next(_working(_listings()), None) or holding(_lock, _fall_back)
    if device := next(_matching(wanted), None):
        return device
    lines = [f"no working device matches {spec!r}{origin}. There are:"]
    lines += [f"  {i}: {d.name} ({d.kind}, {d.driver})" for i, d in enumerate(devices())]
    lines += [f"  skipped: {name}: {reason}" for name, reason in skipped_devices()]
    raise DeviceError("\n".join(lines if len(devices()) > 1 else [*lines, INSTALL_ADVICE]))


def while_drivers_load(spec: str | int | Device | None, steps: Iterable[object]) -> None:
    """Loads the drivers, if selecting this device would, and takes steps until that is done."""
    if not (isinstance(spec, Device) or api.forked or _normalized(spec) in _NAMES_OF_REFERENCE):
        holding(_lock, load_during, steps)


def to_device(
    array: ArrayLike,
    device: str | int | Device | None = None,
    *,
    format: str | Format | None = None,
    padding: PaddingLike = None,
) -> DeviceArray:
    """Copies an array to a device. `format` and `padding` describe the buffer there."""
    device, contents = select_device(device), host_array(array)
    layout = Layout.parse(contents.dtype.newbyteorder("="), contents.shape, format, padding)
    memory = device.allocate(int(layout.nbytes))
    device.write(memory, layout.pack(contents))
    return DeviceArray(device, layout, memory)


def adopt(queue: Any) -> Device:
    """A device that works in your own pyopencl context, on your own in-order queue."""
    from anydnn.runtime.opencl import on_queue

    return on_queue(queue)


def described_as(identity: str, target: Target) -> Device:
    """The device that another process has, as that process describes it."""
    listing = next(item for item in _listings() if item.identity == identity)

    from anydnn.runtime.opencl import OpenCLDevice  # Only now: listing prepares pyopencl's loader.

    return OpenCLDevice(listing, target)


def _normalized(spec: str | int | None) -> str:
    return str(os.environ.get("ANYDNN_DEVICE", "") if spec is None else spec).strip().lower()


def _matching(wanted: str) -> Iterator[Device]:
    if wanted in _NAMES_OF_REFERENCE:
        return iter([_REFERENCE])
    if wanted in ("cpu", "gpu"):
        return _working(item for item in _listings() if item.is_cpu == (wanted == "cpu"))
    if wanted.removeprefix("-").isdecimal() and len(wanted) <= 2:  # "4090" is part of a name.
        return islice(_all_working(), int(wanted), None) if int(wanted) >= 0 else iter([])
    # Drivers come first, since PoCL names a device after the processor's maker.
    by_driver = [item for item in _listings() if wanted in item.driver.lower()]
    return _working(by_driver or [item for item in _listings() if wanted in item.name.lower()])


def _all_working() -> Iterator[Device]:
    yield from _working(_listings())
    yield _REFERENCE


def _working(candidates: Iterable[Listing]) -> Iterator[Device]:
    return (item for item in map(_verdict, candidates) if isinstance(item, Device))


def _listings() -> tuple[Listing, ...]:
    api.refuse_if_forked()
    return holding(_lock, listings)


def _verdict(listing: Listing) -> Device | SkippedDevice:
    return holding(_lock, _tested, listing)


@cache
def _tested(listing: Listing) -> Device | SkippedDevice:
    # These import pyopencl, which has to wait until a device is wanted.
    from anydnn.runtime.opencl import OpenCLDevice
    from anydnn.runtime.probe import probe

    try:
        return OpenCLDevice(listing, probe(listing))
    except Error as error:
        return SkippedDevice(f"{listing.name} ({listing.driver})", str(error))


@cache
def _fall_back() -> Device:
    skipped = "".join(f" Skipped {name}: {reason}." for name, reason in skipped_devices())
    warnings.warn(
        f"no working OpenCL device was found, so anydnn is running slowly on NumPy.{skipped} "
        + INSTALL_ADVICE,
        RuntimeWarning,
        stacklevel=4,
    )
    return _REFERENCE
