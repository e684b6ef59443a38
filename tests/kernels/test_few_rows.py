"""Products of a few rows with packed and plain weights, against float64 NumPy."""

from dataclasses import replace

import numpy as np
import pytest

import anydnn
from anydnn.runtime.opencl import OpenCLDevice
from tests.support import Case, assert_alike, noise, smallest_target
from tests.support.packed_products import Quantised

TOLERANCES = {"float32": 1e-6, "float16": 5e-4}
# Rows, and then the weights' k, n, bits, block, zero points and type.
PRODUCTS = [
    (1, 96, 48, 4, 32, None, "float32"),
    (3, 301, 37, 4, 16, "packed", "float32"),
    (11, 200, 80, 8, 64, "float", "float16"),
    (2, 160, 20, 2, 32, "packed", "float32"),
]


def templates_of(network):
    return [kernel["kernel"] for kernel in network.plan()["kernels"]]


def variant(device, kind):
    """The device, planned for as a GPU or as a CPU with so many floats in a register."""
    own = device.target
    if kind == "gpu":
        return OpenCLDevice(device._listing, own.portable()), "gemv_portable"
    if kind == "smallest":
        return OpenCLDevice(device._listing, smallest_target(own)), "gemv_portable"
    target = replace(own.portable(), kind="cpu", vector_width=kind, compute_units=2)
    return OpenCLDevice(device._listing, target), "gemv_cpu"


@pytest.mark.parametrize("kind", [16, pytest.param(8, marks=pytest.mark.large), "gpu"])
def test_every_form_of_weights(each_device, kind):
    (device, member), case = variant(each_device, kind), Case()
    for m, *form in PRODUCTS:
        weights, dtype = Quantised(*form), form[-1]
        x, bias = noise(m, form[0], dtype=dtype), noise(form[1], dtype=dtype)
        y = weights.times(case.input(x)) + bias
        case.expect(y, x @ weights.numbers + bias, TOLERANCES[dtype], str(form))
    for m, k, n, dtype in [(7, 333, 203, "float32"), (4, 520, 256, "float16")]:
        x, w = noise(m, k, dtype=dtype), noise(k, n, dtype=dtype)
        case.expect(case.input(x) @ w, x @ w.astype(float), TOLERANCES[dtype], dtype)
    assert templates_of(case.check(device=device)) == [member] * len(case.expected)


@pytest.mark.parametrize("kind", [16, "smallest"])
def test_rows_that_change_share_one_copy_and_keep_what_is_not_finite(device, kind):
    (device, member), weights = variant(device, kind), Quantised(2100, 64, zeros="packed")
    topology = anydnn.Topology()
    topology.output("y", weights.times(topology.input("x", ("m", 2100))))
    network = anydnn.Network(topology, device=device, profile=True)
    for m in (16, 40, 1, 2, 9, 17):
        x = noise(m, 2100)
        x[1:2, 7], x[8:9, -1] = np.inf, np.nan
        with np.errstate(invalid="ignore"):
            wanted = (x[..., None] * weights.numbers).sum(1)
        assert_alike(network.run({"x": x})["y"], wanted, 1e-6)
        assert (network.profile()[0]["kernel"] == member) == (m <= 16)
    assert len(network.runner.store.copies) == 3
