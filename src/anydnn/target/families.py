"""Recognises a device's family from what its driver reports, and adds what no driver reports."""

from __future__ import annotations

import math
import re
from dataclasses import replace

from anydnn.errors import InputError
from anydnn.records import record
from anydnn.target.description import SUBGROUPS, TILES, Target
from anydnn.target.instructions import dot_products, dpas, mfma, vnni, wmma

_INTEL, _AMD, _NVIDIA = "Intel(R) OpenCL", "AMD Accelerated Parallel Processing", "NVIDIA CUDA"
_POCL = "Portable Computing Language"
_INTELS_SUBGROUPS = "cl_intel_subgroups"
_INTELS_MATRICES = "cl_intel_subgroup_matrix_multiply_accumulate"
_INTELS_DOTS = "cl_khr_integer_dot_product"

# The oldest that has been tried. Before 555, a kernel had to give a matrix's pitch in other units.
_COPY_ENGINE_DRIVER = 580
_LEAST_FOR_TENSOR_CORES = 48 * 1024


@record
class Report:
    """A driver's answers."""

    platform: str
    vendor: str
    name: str
    compute_units: int
    max_group_size: int
    local_bytes: int
    max_buffer_bytes: int
    max_argument_bytes: int
    extensions: tuple[str, ...] = ()
    driver_version: str = ""
    is_cpu: bool = False
    vector_width: int = 1
    has_vnni: bool = False
    """Of the host's processor. No driver tells."""
    subgroup_sizes: tuple[int, ...] = ()
    """Only Intel's drivers tell."""
    nvidia_sm: int = 0
    has_watchdog: bool = True
    """Only NVIDIA's driver tells."""


def target_of(report: Report) -> Target:
    target = Target(
        report.name,
        "cpu" if report.is_cpu else "gpu",
        report.compute_units,
        report.max_group_size,
        report.local_bytes,
        report.max_buffer_bytes,
        report.max_argument_bytes,
        float64="cl_khr_fp64" in report.extensions,
    )
    if report.is_cpu:
        return _cpu(replace(target, vector_width=max(report.vector_width, 1)), report)
    target = _gpu(replace(target, has_watchdog=report.has_watchdog), report)
    trials = [TILES, *[SUBGROUPS] * (_INTELS_SUBGROUPS in report.extensions)]
    trials += [x.title for x in target.matrix_instructions if x.file]
    return replace(target, untried=tuple(trials))


def _cpu(target: Target, report: Report) -> Target:
    """Only known drivers get built-ins: Mesa's claims to have one, and then ends the process."""
    if not (is_intels := report.platform.startswith(_INTEL)) and report.platform != _POCL:
        return target
    if not (report.has_vnni and target.vector_width == 16):
        return replace(target, prefetches=True)
    dots = vnni(f"cpu/vnni_{'intrinsic' if is_intels else 'assembly'}.cl")
    return replace(target, prefetches=True, matrix_instructions=(dots,), untried=(dots.title,))


def _gpu(target: Target, report: Report) -> Target:
    if report.nvidia_sm:
        return _nvidia(target, report)
    if report.vendor.startswith("Intel"):
        return _intel(target, report)
    if report.vendor.startswith(("AMD", "Advanced Micro Devices")):
        return _amd(target, report)
    if re.match(r"Apple M\d", report.name):
        # Metal, which lies under Apple's OpenCL, binds 31.
        return replace(target, family="apple-m", max_buffers=30)
    return target


def _nvidia(target: Target, report: Report) -> Target:
    sm = report.nvidia_sm
    is_new = sm == 90 and int(report.driver_version.partition(".")[0]) >= _COPY_ENGINE_DRIVER
    usable = sm if report.local_bytes >= _LEAST_FOR_TENSOR_CORES else min(sm, 75)
    family = "" if sm < 75 else "sm75" if usable < 80 else "sm90" if sm == 90 else "sm86"
    return replace(
        target.as_nvidia(usable, copy_engine=is_new),
        family=family and f"nvidia-{family}",
        lanes_per_unit=64 if sm in (60, 70, 75, 80) else 128,
    )


def _intel(target: Target, report: Report) -> Target:
    """It counts execution units, of which a core has 8 or 16. Each has 128 registers of 8 or 16
    lanes for a subgroup, and the compiler spills once the totals take more than a quarter."""
    lanes = min(report.subgroup_sizes, default=8)
    if has_matrices := _INTELS_MATRICES in report.extensions:
        instructions = tuple(dpas(lanes))
    else:
        types = ["int8"] * (_INTELS_DOTS in report.extensions)
        instructions = tuple(dot_products("intel/dot.cl", *types))
    return replace(
        target.as_intel() if _INTELS_SUBGROUPS in report.extensions else target,
        family="intel-arc-b" if lanes > 8 else "intel-arc-a" if has_matrices else "intel-xe-lp",
        compute_units=math.ceil(report.compute_units * lanes / target.lanes_per_unit),
        registers_per_item=64,
        registers_per_unit=2**17,
        # Left to itself the compiler takes subgroups of 32 there, which halves the registers.
        attributes=f"intel_reqd_sub_group_size({lanes})" * (lanes > 8),
        matrix_instructions=instructions,
    )


def _amd(target: Target, report: Report) -> Target:
    """AMD's driver names the instruction set, as gfx1100. Mesa names the chip, as navi31."""
    found = re.search(r"gfx(\w+)|navi(\d)", report.name)
    version = (found[1] or {"2": "103", "3": "110"}.get(found[2], "101")) if found else ""
    units, is_rdna = report.compute_units, version.startswith("1")
    if version.startswith(("11", "12")):
        generation = 3 if version.startswith("11") else 4
        family, instructions = f"amd-rdna{generation}", wmma(generation)
    elif version in ("908", "90a", "942", "950"):
        types = ["float16", *["bfloat16"] * (version != "908"), *["int8"] * (version < "942")]
        family, instructions = "amd-cdna2", mfma(*types)
    else:
        types = ["float16", "int8"] * version.startswith(("103", "906"))
        family, instructions = "amd-rdna2" * is_rdna, dot_products("amd/dot.cl", *types)
    is_own_driver = report.platform == _AMD
    return replace(
        target,
        family=family,
        # A pair of RDNA's units shares a group. Only AMD's own driver counts the pairs.
        compute_units=math.ceil(units / 2) if is_rdna and not is_own_driver else units,
        lanes_per_unit=128 if is_rdna else 64,
        registers_per_item=112 if family == "amd-rdna2" else 128,
        registers_per_unit=2**17,
        local_bytes_per_item=128,
        has_watchdog=family != "amd-cdna2",
        matrix_instructions=tuple(instructions) if is_own_driver else (),
    )


def _of_intel(name: str, units: int, kib: int, sizes: tuple[int, ...], extension: str) -> Report:
    limits, extensions = (512, kib * 1024, 2**32 - 8192, 2048), (_INTELS_SUBGROUPS, extension)
    return Report(_INTEL, "Intel", name, units, *limits, extensions, subgroup_sizes=sizes)


def _of_amd(name: str, units: int) -> Report:
    return Report(_AMD, "AMD", name, units, 256, 64 * 1024, 2**33, 1024, ("cl_khr_fp64",))


def _of_nvidia(name: str, units: int, kib: int, sm: int) -> Report:
    card = Report(_NVIDIA, "NVIDIA", name, units, 1024, kib * 1024, 2**32, 4352, ("cl_khr_fp64",))
    return replace(card, driver_version="580", nvidia_sm=sm, has_watchdog=sm < 90)


EXAMPLES = {
    "intel-xe-lp": _of_intel("Intel Iris Xe", 96, 64, (8, 16, 32), _INTELS_DOTS),
    "intel-arc-a": _of_intel("Intel Arc A770", 512, 64, (8, 16, 32), _INTELS_MATRICES),
    "intel-arc-b": _of_intel("Intel Arc B580", 160, 128, (16, 32), _INTELS_MATRICES),
    "amd-rdna2": _of_amd("gfx1030", 40),
    "amd-rdna3": _of_amd("gfx1100", 48),
    "amd-rdna4": _of_amd("gfx1201", 32),
    "amd-cdna2": _of_amd("gfx90a", 110),
    "apple-m": Report("Apple", "Apple", "Apple M1", 8, 256, 32 * 1024, 2**30, 4096),
    "nvidia-sm75": _of_nvidia("Tesla T4", 40, 48, 75),
    "nvidia-sm86": _of_nvidia("GeForce RTX 3090", 82, 98, 86),
    "nvidia-sm90": _of_nvidia("NVIDIA H100", 132, 226, 90),
}
"""A card of each family."""


def target_named(family: str) -> Target:
    if family not in EXAMPLES:
        raise InputError(f"the target {family!r} is not one of {', '.join(EXAMPLES)}")
    return target_of(EXAMPLES[family])
