"""What Intel's CPU runtime makes of the products' innermost loop, read from its assembly."""

import os
import re
import subprocess
import sys

import pytest

import anydnn
from anydnn.kernels.cpu import gemm

_BUILDS_EVERY_BLOCK = """
from itertools import product
import numpy as np
import anydnn
from anydnn.kernels.cpu import gemm
from anydnn.runtime import build

build.MAX_PROCESSES = 1
t, kernels = anydnn.Topology(), {}
for (strip, vectors), depth in product(gemm._BLOCKS_32, (201, 208)):  # copied, and in place
    name = f"{strip} by {vectors}, {depth}"
    kernels[name] = "gemm_cpu", {"strip": strip, "vectors": vectors}
    weights = np.full((depth, 384), strip, "f")
    t.output(f"y {name}", anydnn.ops.matmul(t.input(name + "x", (840, depth)), weights, name=name))
for strip, vectors in (*gemm._BLOCKS_32[:4], *gemm._NARROW_BLOCKS_32):  # in runs
    name = f"{strip} by {vectors}"
    kernels[name] = "gemm_cpu", {"strip": strip, "vectors": vectors}
    x, weights = t.input(name + "x", (1, 40, 30, 28), format="byxf"), np.ones((80, 40, 3, 3), "f")
    t.output(f"y {name}", anydnn.ops.convolution(x, weights, padding=1, name=name))
anydnn.Network(t, kernels=kernels).describe()
"""
_STRIP = re.compile(r"^multiply_strip\w*:.*?^\.Lfunc_end", re.MULTILINE | re.DOTALL)
_LOOP = re.compile(r"^(\.LBB\w+):\n((?:\t.*\n)*?)\tj\w+\t\1$", re.MULTILINE)
_SPILL = re.compile(r"%[yz]mm\d+, -?\d*\(%r[sb]p\)")


def test_no_sum_leaves_its_register(device, tmp_path):
    if "Intel" not in device.driver or device.kind != "cpu" or device.target.vector_width < 16:
        pytest.skip("it reads the AVX-512 assembly of Intel's CPU runtime")
    variables = {
        "CL_CONFIG_DUMP_ASM": "True",
        "ANYDNN_CACHE_DIR": str(tmp_path / "cache"),
        "ANYDNN_DEVICE": str(anydnn.devices().index(device)),
    }
    command = [sys.executable, "-c", _BUILDS_EVERY_BLOCK]
    subprocess.run(command, cwd=tmp_path, env=os.environ | variables, check=True)
    functions = _STRIP.findall("".join(path.read_text() for path in tmp_path.glob("*.s")))
    loops = [body for text in functions for _, body in _LOOP.findall(text) if "vfmadd" in body]
    assert len(loops) >= len(gemm._BLOCKS_32) + len(gemm._NARROW_BLOCKS_32)
    assert max(len(_SPILL.findall(body)) for body in loops) == 0
