"""Oclgrind simulates a device, and logs races, divergent barriers and accesses out of bounds."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import ROOT

pytestmark = pytest.mark.peers

DRIVER = "/usr/lib/oclgrind/liboclgrind-rt-icd.so"
FIRST, COUNT = os.environ.get("ANYDNN_OCLGRIND_GRAPHS", "0,24").split(",")


def complaints(folder, *arguments):
    assert Path(DRIVER).exists(), "install the package oclgrind"
    (folder / "oclgrind.icd").write_text(DRIVER)
    settings = {
        "OCL_ICD_VENDORS": str(folder),
        "ANYDNN_DEVICE": "oclgrind",
        "ANYDNN_CACHE_DIR": str(folder),
        "OCLGRIND_DATA_RACES": "1",
        "OCLGRIND_MAX_ERRORS": "5",
        # It cannot interpret a prefetch, nor what inlining makes of `restrict`. And once optimised,
        # a vector's `(a < b) & 1` is 255.
        "OCLGRIND_BUILD_OPTIONS": "-cl-opt-disable -Dalways_inline= -D__builtin_prefetch=(void)",
    }
    done = subprocess.run(
        [sys.executable, "-m", *arguments],
        env=os.environ | settings,
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return re.sub(r"\d+ warnings? generated.\n", "", done.stderr)


@pytest.mark.parametrize("job", ["templates", "tiles", "training", "loops"])
def test_kernels_are_clean(job, tmp_path):
    assert not complaints(tmp_path, "tests.support.under_oclgrind", job)


def test_random_graphs_are_clean(tmp_path):
    assert not complaints(tmp_path, "tests.random_graphs", FIRST, COUNT, "--whole")


def test_a_race_would_be_reported(tmp_path):
    assert "data race" in complaints(tmp_path, "tests.support.under_oclgrind", "race")
