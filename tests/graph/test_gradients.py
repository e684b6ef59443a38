"""Gradients against central differences in float64, and their kernels against those gradients."""

import numpy as np
import pytest

import anydnn
from anydnn import ops
from tests.support import error, noise
from tests.support.gradient_cases import (
    CASES,
)


def build(name, dtype):
    """The case's results, weighted at random and summed, with that sum's gradients."""
    (compute, *shapes), topology = CASES[name], anydnn.Topology()
    feed = {f"x{n}": noise(*shape, seed=n).astype(dtype) for n, shape in enumerate(shapes)}
    inputs = [topology.input(key, x.shape, dtype) for key, x in feed.items()]
    results = compute(*inputs)
    results = results if isinstance(results, tuple) else [results]
    loss = sum(ops.sum(y * noise(*y.shape, seed=9).astype(dtype)) for y in results)
    topology.output("loss", loss)
    for key, gradient in zip(feed, anydnn.grad(loss, inputs), strict=True):
        topology.output(key, gradient)
    return topology, feed


@pytest.mark.parametrize("name", CASES)
def test_against_finite_differences(name):
    topology, feed = build(name, "float64")
    network, step = anydnn.Network(topology, device="reference"), 1e-6
    gradients = network.run(feed)
    for key, x in feed.items():
        for seed in range(3):
            direction = noise(*x.shape, dtype="float64", seed=seed + 20)
            above, below = (
                network.run(feed | {key: x + s * direction})["loss"] for s in (step, -step)
            )
            slope = np.sum(gradients[key] * direction)
            assert slope == pytest.approx((above - below) / (2 * step), rel=1e-6, abs=1e-7), key


def check_kernels(name, tolerance, **options):
    topology, feed = build(name, "float64")
    wanted = anydnn.Network(topology, device="reference").run(feed)
    topology, feed = build(name, "float32")
    network = anydnn.Network(topology, **options)
    got, again = network.run(feed), network.run(feed)
    for key in feed:
        assert error(got[key], wanted[key]) <= tolerance, key
        assert got[key].tobytes() == again[key].tobytes()


@pytest.mark.parametrize("name", [name for name in CASES if "*" in name])
def test_kernels(device, name):
    check_kernels(name, 1e-5, device=device)


@pytest.mark.parametrize(
    "name", [name for name in CASES if "*" in name and ("conv" in name or "matmul" in name)]
)
def test_products_on_every_gpu_member(device, name):
    check_kernels(name, 1e-5, device=device, portable=True)
    members = ["gemm_mma"] * (device.target.nvidia_sm >= 80) + ["gemm_wgmma"] * (
        device.target.nvidia_sm == 90
    )
    for member in members:
        check_kernels(name, 2e-3, device=device, precision="float16", kernels={"gemm": member})
        check_kernels(name, 1.5e-2, device=device, precision="bfloat16", kernels={"gemm": member})


def test_edges_follow_pytorch(device):
    topology = anydnn.Topology()
    x, image = topology.input("x", (4,)), topology.input("image", (1, 1, 4))
    topology.output("relu", anydnn.grad(ops.sum(ops.relu(x)), [x])[0])
    topology.output("sigmoid", anydnn.grad(ops.sum(ops.sigmoid(x)), [x])[0])
    topology.output("pool", anydnn.grad(ops.sum(ops.pooling(image, "max", 2)), [image])[0])
    topology.output("unused", anydnn.grad(ops.sum(x), [image])[0])
    got = anydnn.Network(topology, device=device).run(
        {"x": [-200.0, 0, 0, 200], "image": [[[3.0, 3, 0, 0]]]}
    )
    assert got["relu"].tolist() == [0, 0, 0, 1]
    assert got["sigmoid"].tolist() == [0, 0.25, 0.25, 0]
    assert got["pool"].tolist() == [[[1, 0, 1, 0]]]
    assert got["unused"].tolist() == [[[0, 0, 0, 0]]]


def test_a_loss_is_one_float():
    x = anydnn.Topology().input("x", (4,))
    with pytest.raises(anydnn.ShapeError, match=r"grad: the loss must be one float.*\(4,\)"):
        anydnn.grad(x * x, [x])
