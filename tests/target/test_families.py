"""Names, counts of units and subgroup sizes are as users' published listings have them."""

from dataclasses import replace

import pytest

import anydnn
from anydnn.target.families import EXAMPLES, Report, target_named, target_of

XMX = "cl_intel_subgroups", "cl_intel_subgroup_matrix_multiply_accumulate"


def gpu(platform, vendor, name, units, **others):
    return replace(Report(platform, vendor, name, units, 256, 65536, 2**31, 1024), **others)


def intel(name, units, sizes, extensions=XMX[:1]):
    maker = "Intel(R) OpenCL Graphics", "Intel(R) Corporation"
    return gpu(*maker, name, units, subgroup_sizes=sizes, extensions=extensions)


def amd(name, units):
    return gpu("AMD Accelerated Parallel Processing", "Advanced Micro Devices, Inc.", name, units)


def nvidia(name, units, sm, kib=48):
    card = gpu("NVIDIA CUDA", "NVIDIA Corporation", name, units, local_bytes=kib * 1024)
    return replace(card, nvidia_sm=sm, driver_version="470.57.02")


LISTINGS = [
    # The report; then the family, the cores that the maker counts, and the instructions.
    (intel("Intel(R) Iris(R) Xe Graphics", 96, (8, 16, 32)), "intel-xe-lp", 6, set()),
    (intel("Intel(R) Graphics [0x56a0]", 512, (8, 16, 32), XMX), "intel-arc-a", 32, {"dpas"}),
    (intel("Intel(R) Arc(TM) B580 Graphics", 160, (16, 32), XMX), "intel-arc-b", 20, {"dpas"}),
    (amd("gfx1035", 6), "amd-rdna2", 6, {"dot"}),
    (amd("gfx1100", 48), "amd-rdna3", 48, {"wmma"}),
    (amd("gfx1201", 32), "amd-rdna4", 32, {"wmma"}),
    (amd("gfx90a:sramecc+:xnack-", 110), "amd-cdna2", 110, {"mfma"}),
    (amd("gfx803", 36), "", 36, set()),
    (
        gpu("rusticl", "AMD", "AMD Radeon RX 9070 XT (radeonsi, gfx1201)", 64),
        "amd-rdna4",
        32,
        set(),
    ),
    (gpu("rusticl", "AMD", "AMD Radeon RX 7900 XTX (navi31)", 96), "amd-rdna3", 48, set()),
    (gpu("Apple", "Apple", "Apple M1", 8), "apple-m", 8, set()),
    (gpu("Apple", "Apple", "Apple M3 Pro", 14), "apple-m", 14, set()),
    (gpu("Apple", "Intel", "Iris", 40), "intel-xe-lp", 3, set()),
    (gpu("ARM Platform", "ARM", "Mali-G610 r0p0", 4), "", 4, set()),
    (nvidia("Tesla V100", 80, 70), "", 80, set()),
    (nvidia("Tesla T4", 40, 75), "nvidia-sm75", 40, {"mma.m16n8k8", "mma.m8n8k16"}),
    (nvidia("NVIDIA A100-SXM4-40GB", 108, 80, 163), "nvidia-sm86", 108, {"mma"}),
    (
        nvidia("one with little room", 108, 80, 47),
        "nvidia-sm75",
        108,
        {"mma.m16n8k8", "mma.m8n8k16"},
    ),
]


@pytest.mark.parametrize(("report", "family", "cores", "instructions"), LISTINGS)
def test_a_listing_is_recognised(report, family, cores, instructions):
    target = target_of(report)
    assert (target.family, target.compute_units) == (family, cores)
    assert {x.name for x in target.matrix_instructions} == instructions
    assert {x.title for x in target.matrix_instructions if x.file} <= set(target.untried)


def test_intels_subgroups_decide_the_shape():
    shapes = (target_of(x).instruction_for("float16").shape for x, *_ in LISTINGS[1:3])
    assert list(shapes) == [(8, 8, 16), (8, 16, 16)]


def test_each_example_is_of_its_family():
    assert [target_named(name).family for name in EXAMPLES] == list(EXAMPLES)
    with pytest.raises(anydnn.InputError, match="not one of intel-xe-lp"):
        target_named("voodoo")


@pytest.mark.parametrize(
    ("platform", "prefetches"),
    [("Intel(R) OpenCL", True), ("Portable Computing Language", True), ("rusticl", False)],
)
def test_only_known_drivers_prefetch(platform, prefetches):
    assert target_of(gpu(platform, "", "a processor", 4, is_cpu=True)).prefetches == prefetches


@pytest.mark.parametrize(
    ("platform", "has_vnni", "width", "is_used"),
    [
        ("Intel(R) OpenCL", True, 16, True),
        ("Portable Computing Language", True, 16, True),
        ("Intel(R) OpenCL", False, 16, False),
        ("Intel(R) OpenCL", True, 8, False),
        ("rusticl", True, 16, False),
    ],
)
def test_a_processor_s_instruction_needs_its_driver_and_a_trial(platform, has_vnni, width, is_used):
    found = target_of(gpu(platform, "", "", 4, is_cpu=True, has_vnni=has_vnni, vector_width=width))
    assert bool(found.instruction_for("uint8", "int8")) == bool(found.untried) == is_used
