"""Finds out, by running a kernel, whether a listed device works and what it can really do."""

from __future__ import annotations

from contextlib import suppress
from ctypes import c_void_p
from importlib import resources

import numpy as np
import pyopencl as cl

from anydnn.errors import DeviceError, Error
from anydnn.runtime import api
from anydnn.runtime.binary import Module
from anydnn.runtime.cache import DiskCache
from anydnn.runtime.drivers import Listing
from anydnn.runtime.launch import Launch, enqueue
from anydnn.target import Target

# NVIDIA reports 48 KiB, but static arrays may be as large as the hardware allows: 227, 163 or 99
# KiB. The driver's own few bytes can take the last KiB of that.
_NVIDIA_LOCAL_KIB = (227, 226, 192, 163, 162, 99, 98)
# The oldest that has been tried. Before 555, a kernel had to give a matrix's pitch in other units.
_COPY_ENGINE_DRIVER = 580


def probe(listing: Listing) -> Target:
    """Raises if the device does not work. Only success is cached, since a failure may pass."""
    device, cache = listing.device, DiskCache("devices", listing.identity)
    with api.translated(f"querying {listing.name}"):
        nvidia_sm, extensions = _nvidia_sm(device), device.extensions.split()
        if known := cache.get("local bytes"):
            local_bytes = int(known)
        else:
            local_bytes = _working_local_bytes(device, nvidia_sm)
            cache.put("local bytes", str(local_bytes).encode())
        target = Target(
            name=listing.name,
            kind="cpu" if listing.is_cpu else "gpu",
            compute_units=device.max_compute_units,
            max_group_size=min(device.max_work_group_size, device.max_work_item_sizes[0]),
            local_bytes=local_bytes,
            max_buffer_bytes=device.max_mem_alloc_size,
            max_argument_bytes=device.max_parameter_size,
            vector_width=max(1, device.native_vector_width_float) if listing.is_cpu else 1,
            float64="cl_khr_fp64" in extensions,
        )
        if nvidia_sm == 90:
            driver = int(device.driver_version.partition(".")[0])
            return target.as_nvidia(nvidia_sm, copy_engine=driver >= _COPY_ENGINE_DRIVER)
    if nvidia_sm:
        return target.as_nvidia(nvidia_sm)
    has_subgroups = "cl_intel_subgroups" in extensions and not listing.is_cpu
    return target.as_intel() if has_subgroups else target


def _nvidia_sm(device: cl.Device) -> int:
    # Other drivers for NVIDIA's cards answer the query too, but take no inline PTX.
    if "NVIDIA" in device.platform.name and "cl_nv_device_attribute_query" in device.extensions:
        return 10 * device.compute_capability_major_nv + device.compute_capability_minor_nv
    return 0


def _working_local_bytes(device: cl.Device, nvidia_sm: int) -> int:
    for kib in _NVIDIA_LOCAL_KIB if nvidia_sm >= 80 else ():
        with suppress(Error):
            run_probe_kernel(device, kib * 1024, alignment=1024)
            return kib * 1024
    run_probe_kernel(device, 1024)
    return device.local_mem_size


def run_probe_kernel(device: cl.Device, local_bytes: int, alignment: int = 4) -> None:
    """Uses a context of its own, because a failed launch can ruin one."""
    words = local_bytes // 4
    text = resources.files("anydnn.runtime").joinpath("probe.cl").read_text(encoding="utf-8")
    text = f"#define WORDS {words}\n#define ALIGNMENT {alignment}\n{text}"
    with api.translated("running a test kernel"):
        context = cl.Context([device])
        queue = cl.CommandQueue(context)
        launch = Launch(Module.from_source(context, device, text), "probe")
        sums = np.zeros(min(32, launch.max_group_size), np.uint32)
        buffer = cl.Buffer(context, cl.mem_flags.COPY_HOST_PTR, hostbuf=sums)
        launch.set_integer(0, buffer.int_ptr, np.dtype(np.uintp).itemsize)  # A handle is a pointer.
        launch.set_work(1, len(sums))
        enqueue(c_void_p(queue.int_ptr), [launch])
        cl.enqueue_copy(queue, sums, buffer)
    if int(sums.sum()) != words * (words - 1) // 2:
        raise DeviceError("a test kernel ran, but gave a wrong result")
