"""Wide 3 x 3 convolutions on a CPU, against the direct formula in float64."""

import numpy as np
import pytest

import anydnn
from anydnn import ops
from tests.support import convolve, error, noise

WEIGHTS = noise(136, 130, 3, 3)


def network_of(shape, padding, format="bfyx"):
    t = anydnn.Topology()
    x = t.input("x", shape, format=format)
    t.output("y", ops.convolution(x, t.variable("weights", WEIGHTS), padding=padding))
    return anydnn.Network(t, device="cpu")


def direct(x, padding, weights=WEIGHTS):
    return convolve(x, weights, (1, 1), padding, (1, 1), 1)


@pytest.mark.parametrize(
    ("size", "padding", "format"),
    [((12, 14), [(1, 1), (1, 1)], "byxf"), ((13, 13), [(0, 0), (2, 0)], "bfyx")],
)
def test_it_is_right_in_fewer_multiplications(size, padding, format):
    network = network_of(("batch", 130, *size), padding, format)
    for batch in (1, 3, 2):
        x = noise(batch, 130, *size)
        wanted = direct(x, padding)
        assert error(network.run({"x": x})["y"], wanted) < 1e-6
    flops = sum(kernel["flops"] for kernel in network.plan()["kernels"])
    assert flops < 0.6 * 2 * wanted.size * 130 * 9
    network.write("weights", WEIGHTS[::-1])
    assert error(network.run({"x": x})["y"], direct(x, padding, WEIGHTS[::-1])) < 1e-6


def test_a_nan_reaches_only_the_windows_that_hold_it():
    x, padding = noise(1, 130, 12, 14), [(1, 1), (1, 1)]
    x[0, 7, 4, 5] = x[0, 0, 11, 0] = np.nan
    y = network_of(x.shape, padding, "byxf").run({"x": x})["y"]
    assert np.array_equal(np.isnan(y), np.isnan(direct(x, padding)))


def test_it_writes_its_part_of_a_concatenation_in_place():
    t, x, pointwise = anydnn.Topology(), noise(2, 130, 13, 11), noise(24, 130, 1, 1)
    given, padding = t.input("x", x.shape, format="byxf"), [(1, 1), (1, 1)]
    parts = ops.convolution(given, pointwise), ops.convolution(given, WEIGHTS, padding=padding)
    t.output("y", ops.reorder(ops.concatenate([ops.relu(part) for part in parts], 1), "byxf"))
    network = anydnn.Network(t, device="cpu")
    wanted = np.concatenate([direct(x, [(0, 0), (0, 0)], pointwise), direct(x, padding)], 1)
    assert error(network.run({"x": x})["y"], np.maximum(wanted, 0)) < 1e-6
    first, _, _, last = network.plan()["kernels"]
    assert first["writes"] == last["writes"]


@pytest.mark.parametrize(("side", "is_transformed"), [(20, True), (120, False)])
def test_fewer_features_take_it_only_in_small_images(side, is_transformed):
    t, x, weights = anydnn.Topology(), noise(1, 64, side, side), noise(64, 64, 3, 3)
    t.output("y", ops.convolution(t.input("x", x.shape, format="byxf"), weights, padding=1))
    network = anydnn.Network(t, device="cpu")
    assert error(network.run({"x": x})["y"], direct(x, [(1, 1), (1, 1)], weights)) < 1e-6
    assert (len(network.plan()["kernels"]) > 1) == is_transformed
