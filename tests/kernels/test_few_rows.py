"""Products of a few rows with packed and plain weights, against float64 NumPy."""

from dataclasses import replace

import numpy as np
import pytest

import anydnn
from anydnn import ops
from anydnn.runtime import select_device
from anydnn.runtime.opencl import OpenCLDevice
from tests.support import Case, assert_alike, noise, smallest_target
from tests.support.packed_products import Quantised, add_gated_layer, templates_of

TOLERANCES = {"float32": 1e-6, "float16": 5e-4}
# Rows, and then the weights' k, n, bits, block, zero points and type.
PRODUCTS = [
    (1, 96, 48, 4, 32, None, "float32"),
    (3, 301, 37, 4, 16, "packed", "float32"),
    (11, 200, 80, 8, 64, "float", "float16"),
    (2, 160, 20, 2, 32, "packed", "float32"),
]


def variant(device, kind):
    """The device, planned for as a GPU or as a CPU with so many floats in a register."""
    own = device.target
    if kind == "gpu":
        return OpenCLDevice(device._listing, own.portable()), "gemv_portable"
    if kind == "smallest":
        return OpenCLDevice(device._listing, smallest_target(own)), "gemv_portable"
    device = device if device.kind == "cpu" else select_device("cpu")
    target = replace(device.target.portable(), kind="cpu", vector_width=kind, compute_units=2)
    return OpenCLDevice(device._listing, target), "gemv_cpu"


@pytest.mark.large
@pytest.mark.parametrize("kind", [16, 8, 4, "gpu"])
def test_every_form_on_every_driver(each_device, kind):
    test_every_form_of_weights(each_device, kind)


@pytest.mark.parametrize("kind", [16, "gpu"])
def test_every_form_of_weights(device, kind):
    (device, member), case = variant(device, kind), Case()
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


@pytest.mark.parametrize("kind", [16, pytest.param("smallest", marks=pytest.mark.large)])
def test_a_gated_layer_takes_two_launches_with_its_norm_and_residual(device, kind):
    (device, member), case = variant(device, kind), Case()
    add_gated_layer(case, "float32", 2e-6)
    assert templates_of(case.check(device=device)) == [member] * 2


def test_a_norm_that_is_read_again_keeps_its_kernel(device):
    case, x, weights = Case(), noise(2, 64), Quantised(64, 64)
    rows = ops.rms_norm(case.input(x), noise(64), epsilon=1e-5)
    wanted = x / np.sqrt(np.square(x, dtype=float).mean(1, keepdims=True) + 1e-5) * noise(64)
    case.expect(weights.times(rows) + rows, wanted @ weights.numbers + wanted)
    assert templates_of(case.check(device=device))[0] == "row"


def test_rows_that_are_updated_in_place_are_read_first(device):
    """Every group works out the norm, so none may overwrite the rows."""
    topology, x, weights = anydnn.Topology(), noise(1, 256), Quantised(256, 256)

    def step(_, rows):
        return [rows + weights.times(ops.rms_norm(rows, epsilon=0))], []

    topology.output("y", ops.loop(3, step, [topology.input("x", x.shape)])[0][0])
    got = anydnn.Network(topology, device=device).run({"x": x})["y"]
    for _ in range(3):
        x = x + x / np.sqrt(np.square(x, dtype=float).mean()) @ weights.numbers
    assert_alike(got, x, 1e-6)


def test_long_rows_go_in_slices(device):
    (device, member), case, x = variant(device, 8), Case(), noise(13, 4300)
    weights = Quantised(4300, 16, block=128)
    case.expect(weights.times(case.input(x)), x @ weights.numbers, 1e-6)
    assert templates_of(case.check(device=device)) == [member]


@pytest.mark.large
def test_tensor_cores_read_the_same_copy(emulated):
    topology, weights = anydnn.Topology(), Quantised(192, 72, zeros="packed", dtype="float16")
    topology.output("y", weights.times(topology.input("x", ("m", 192), "float16")))
    network = anydnn.Network(topology, device=emulated, profile=True)
    for m, member in ((40, "gemm_mma"), (1, "gemv_mma"), (8, "gemv_mma")):
        x = noise(m, 192, dtype="float16")
        assert_alike(network.run({"x": x})["y"], x @ weights.numbers, 1e-3)
        assert network.profile()[0]["kernel"] == member
    assert len(network.runner.store.copies) == 3


def test_weights_in_long_rows_are_left_to_tiles(device):
    """A panel of them would use a quarter of each line that it reads."""
    case, x, codes = Case(), noise(3, 64), noise(64, 128).astype(np.int8)
    decoded = ops.keep_packed(case.topology.constant(codes)).astype("float32")
    case.expect(case.input(x) @ decoded, x @ codes.astype(float))
    assert templates_of(case.check(device=device))[0].startswith("gemm")


def test_a_lower_precision_keeps_the_weights_packed(device):
    case = Case()
    add_gated_layer(case, "float32", 2e-3)
    network = case.check(device=device, precision="float16")
    assert {name[:4] for name in templates_of(network)} == {"gemv"}
