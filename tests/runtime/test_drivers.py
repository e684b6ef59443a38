"""Drivers' known faults."""

import os
from unittest.mock import patch

import numpy as np
import pytest

from anydnn import ops
from anydnn.runtime.drivers import Listing, Tier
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
