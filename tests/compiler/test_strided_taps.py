"""Strided deconvolutions, against the direct formula in float64."""

import numpy as np
import pytest

import anydnn
from anydnn import ops
from tests.support import deconvolve, noise


def network_of(device, shape, weights, *geometry):
    topology = anydnn.Topology()
    topology.output("y", ops.deconvolution(topology.input("x", shape), weights, None, *geometry))
    return anydnn.Network(topology, device=device)


@pytest.mark.parametrize(
    ("taps", "stride", "padding", "dilation"),
    [
        ((4, 4), (2, 2), [(1, 1), (1, 1)], (1, 1)),
        ((3, 5), (2, 3), [(0, 1), (2, 0)], (1, 1)),
        ((3, 2), (2, 3), [(0, 0), (0, 0)], (2, 1)),
        ((16,), (8,), [(4, 4)], (1,)),
    ],
)
def test_results_at_changing_sizes(device, taps, stride, padding, dilation):
    weights, geometry = noise(5, 16, *taps), (stride, padding, dilation)
    network = network_of(device, (2, 5, *["height", "width"][: len(taps)]), weights, *geometry)
    for sizes in [(6, 7), (3, 4), (1, 1)]:
        x = noise(2, 5, *sizes[: len(taps)])
        x[0, 1].flat[0], x[1, 4].flat[-1] = np.inf, np.nan
        with np.errstate(invalid="ignore"):
            wanted = deconvolve(x, weights, *geometry)
        np.testing.assert_allclose(network.run({"x": x})["y"], wanted, atol=1e-5)


def test_taps_that_do_not_overlap_need_no_sum(device):
    x, weights, geometry = noise(1, 8, 6, 7), noise(8, 16, 2, 2), ((2, 2), [(0, 0)] * 2, (1, 1))
    network = network_of(device, x.shape, weights, *geometry)
    wanted = deconvolve(x, weights, *geometry)
    np.testing.assert_allclose(network.run({"x": x})["y"], wanted, atol=1e-5)
    assert len(network.plan()["kernels"]) == 1
