"""Convolutions into a few features on a CPU, against the direct formula in float64."""

import numpy as np
import pytest

import anydnn
from anydnn import ops
from tests.support import convolve, noise


@pytest.mark.parametrize(
    ("features", "taps", "stride", "padding", "dilation"),
    [
        (3, (3, 3), (1, 1), [(1, 1), (1, 1)], (1, 1)),
        (2, (2, 9), (2, 1), [(0, 1), (7, 2)], (2, 1)),
        (1, (7,), (1,), [(9, 9)], (3,)),
    ],
)
def test_taps_become_features(features, taps, stride, padding, dilation):
    topology, weights = anydnn.Topology(), noise(features, 48, *taps)
    geometry = stride, padding, dilation, 1
    given = topology.input("x", ("batch", 48, *[8] * (len(taps) - 1), "width"))
    topology.output("y", ops.convolution(given, weights, None, *geometry))
    network = anydnn.Network(topology, device="cpu")
    for batch, width in [(1, 30), (2, 5), (3, 19)]:
        x = noise(batch, 48, *[8] * (len(taps) - 1), width)
        x[0, 3, ..., 0], x[-1, 5, ..., -1] = np.inf, np.nan
        with np.errstate(invalid="ignore"):
            wanted = convolve(x, weights, *geometry)
        np.testing.assert_allclose(network.run({"x": x})["y"], wanted, atol=2e-4)
    (product,) = (x for x in network.plan()["kernels"] if x["kernel"] == "gemm_cpu")
    assert f"#define K {weights[0].size // taps[-1]}\n" in product["source"]
