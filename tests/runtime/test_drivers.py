"""Drivers' known faults."""

import os
from unittest.mock import patch

import numpy as np
import pytest

from anydnn import ops
from anydnn.errors import DeviceError
from anydnn.runtime import api
from anydnn.runtime.drivers import Listing, Tier
from anydnn.target.families import EXAMPLES
from tests.support import Case, noise


@pytest.mark.parametrize(
    ("driver", "before", "after"),
    [
        ("Portable Computing Language (PoCL) 3.1+debian", None, None),
        ("Portable Computing Language (PoCL) 5.0+debian", None, "cbs"),
        ("Portable Computing Language (PoCL) 10.0", None, "cbs"),
        ("Portable Computing Language (PoCL) 7.1", "loops", "loops"),
        ("Intel(R) OpenCL 2026.22", None, None),
    ],
)
def test_a_newer_pocl_is_told_how_to_run_groups(driver, before, after):
    name = "POCL_WORK_GROUP_METHOD"
    with patch.dict(os.environ):
        os.environ.pop(name, None)
        os.environ.update({name: before} if before else {})
        Listing(None, "", driver, Tier.OTHER_CPU_DRIVER, "").avoid_known_faults()
        assert os.environ.get(name) == after


def test_a_softmax_whose_last_threads_have_no_element(each_device):
    case, x = Case(), noise(40, 5)
    case.expect(ops.softmax(case.input(x), 0), np.exp(x) / np.exp(x).sum(0))
    case.check(device=each_device, portable=True)


def test_on_windows_the_loader_is_pyopencls_own(tmp_path):
    extension = tmp_path / "pyopencl" / "_cl.cp312-win_amd64.pyd"
    assert api.loader_on_windows(extension) == "OpenCL.dll"
    (folder := tmp_path / "pyopencl.libs").mkdir()
    for name in ("msvcp140-a4c2229b.dll", "opencl-9c0d8560.dll"):
        (folder / name).touch()
    assert api.loader_on_windows(extension) == str(folder / "opencl-9c0d8560.dll")


@pytest.mark.parametrize(
    ("family", "room", "kib"),
    [("sm86", 99 * 1024 - 4, 98), ("sm86", 49148, 47), ("sm75", 2**16, 48), ("sm75", 40_000, 32)],
)
def test_nvidias_local_memory_is_never_trusted_untested(device, family, room, kib, monkeypatch):
    from anydnn.runtime import probe

    def run(device, nbytes, alignment=4):
        if nbytes > room:
            raise DeviceError("out of resources")

    monkeypatch.setattr(probe, "run_probe_kernel", run)
    assert probe.working_local_bytes(None, EXAMPLES[f"nvidia-{family}"]) == kib * 1024


def test_intels_driver_tells_its_subgroups(each_device):
    listed = each_device._listing.device
    sizes = api.intels_subgroup_sizes(listed.int_ptr)
    assert (16 in sizes) == ("cl_intel_required_subgroup_size" in listed.extensions)
