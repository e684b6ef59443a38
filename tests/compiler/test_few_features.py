"""Convolutions into a few features, against the direct formula in float64."""

import numpy as np
import pytest

import anydnn
from anydnn import ops
from tests.support import convolve, error, noise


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


def wide_taps(then=lambda y: y):
    topology, weights = anydnn.Topology(), noise(3, 32, 9, 9, dtype="f2").astype("f")
    x = topology.input("x", (2, 32, 20, 24), format="byxf")
    topology.output("y", then(ops.convolution(x, weights)))
    return topology, weights


def test_tensor_cores_take_the_taps_as_features_too(pretended):
    network = anydnn.Network(wide_taps()[0], device=pretended, precision="float16")
    assert max(x["flops"] for x in network.plan()["kernels"]) == 2 * (2 * 12 * 24) * 32 * (32 * 9)


@pytest.mark.parametrize("then", [lambda y: y, lambda y: y * y], ids=["returned", "squared"])
def test_parts_beyond_sixteen_bits_spoil_no_result(cores, then):
    (device, _), (topology, weights) = cores, wide_taps(then)
    x = (noise(2, 32, 20, 24) * 8192).astype("f2").astype("f")
    got = anydnn.Network(topology, device=device, precision="float16").run({"x": x})["y"]
    assert error(got, then(convolve(x, weights, (1, 1), [(0, 0)] * 2, (1, 1), 1))) < 1e-5
