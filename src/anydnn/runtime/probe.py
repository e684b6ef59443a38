"""Finds out, by running a kernel, whether a listed device works and what it can really do."""

from __future__ import annotations

from contextlib import suppress
from ctypes import c_void_p
from dataclasses import replace
from importlib import resources

import numpy as np
import pyopencl as cl
from numpy._core._multiarray_umath import __cpu_features__  # type: ignore[import-not-found]

from anydnn.errors import DeviceError, Error
from anydnn.runtime import api
from anydnn.runtime.binary import Module
from anydnn.runtime.cache import DiskCache
from anydnn.runtime.drivers import Listing, Tier
from anydnn.runtime.launch import Launch, enqueue
from anydnn.target import Target
from anydnn.target.families import Report, target_of

# NVIDIA reports 48 KiB, but from sm_80 static arrays may be as large as the hardware allows: 227,
# 163 or 99 KiB. The driver's own few bytes can take the last KiB of any of these.
_NVIDIA_LOCAL_KIB = (227, 226, 192, 163, 162, 99, 98)
_NVIDIA_REPORTED_KIB = (48, 47)


def probe(listing: Listing) -> Target:
    """Raises if the device does not work. Only success is cached, since a failure may pass."""
    cache = DiskCache("devices", listing.identity)
    with api.translated(f"querying {listing.name}"):
        report = _report_of(listing)
        if known := cache.get("tested local bytes"):
            local_bytes = int(known)
        else:
            local_bytes = working_local_bytes(listing.device, report)
            cache.put("tested local bytes", str(local_bytes).encode())
    target = target_of(replace(report, local_bytes=local_bytes))
    return replace(target, untried=()) if listing.tier == Tier.SIMULATOR else target


def _report_of(listing: Listing) -> Report:
    device = listing.device
    report = Report(
        device.platform.name,
        device.vendor,
        listing.name,
        device.max_compute_units,
        min(device.max_work_group_size, device.max_work_item_sizes[0]),
        device.local_mem_size,
        device.max_mem_alloc_size,
        device.max_parameter_size,
        tuple(device.extensions.split()),
        device.driver_version,
        listing.is_cpu,
        device.native_vector_width_float,
        has_vnni=listing.is_cpu and __cpu_features__.get("AVX512VNNI", False),
    )
    # Other drivers for NVIDIA's cards answer the query too, but take no inline PTX.
    if "NVIDIA" in report.platform and "cl_nv_device_attribute_query" in report.extensions:
        sm = 10 * device.compute_capability_major_nv + device.compute_capability_minor_nv
        return replace(report, nvidia_sm=sm, has_watchdog=bool(device.kernel_exec_timeout_nv))
    if "cl_intel_required_subgroup_size" in report.extensions:
        return replace(report, subgroup_sizes=api.intels_subgroup_sizes(device.int_ptr))
    return report


def working_local_bytes(device: cl.Device, report: Report) -> int:
    sizes = _NVIDIA_LOCAL_KIB * (report.nvidia_sm >= 80) + _NVIDIA_REPORTED_KIB
    for kib in sizes if report.nvidia_sm else ():
        with suppress(Error):
            run_probe_kernel(device, kib * 1024, alignment=1024)
            return kib * 1024
    run_probe_kernel(device, 1024)
    return min(report.local_bytes, 32 * 1024) if report.nvidia_sm else report.local_bytes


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
