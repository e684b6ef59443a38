"""Group norms of images whose features lie innermost, against the formula in float64."""

import numpy as np
import pytest

import anydnn
from anydnn import ops
from anydnn.compiler.passes import group_norms
from tests.support import error, noise

FEATURES, GROUPS, DEPTH = 24, 4, 6
BY_GROUP, BY_FEATURE = noise(GROUPS, 1), noise(GROUPS, DEPTH, 1, 1)


@pytest.fixture(autouse=True)
def _however_small(monkeypatch):
    monkeypatch.setattr(group_norms, "_FEWEST_ON_A_GPU", 0)


def flattened(x, norm):
    """As PyTorch's exporters spell it."""
    rows = x.reshape(x.shape[0], GROUPS, DEPTH * x.shape[2] * x.shape[3])
    return (norm(rows, (2,)) * BY_GROUP).reshape(x.shape)


def split(x, norm):
    """As ONNX defines it."""
    groups = x.reshape(x.shape[0], GROUPS, DEPTH, *x.shape[2:])
    return (norm(groups, (2, 3, 4)) * BY_FEATURE).reshape(x.shape)


def by_formula(x, axes):
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + 1e-5)


def by_ops(x, axes):
    return ops.layer_norm(x, axis=axes)


@pytest.mark.parametrize("spelling", [flattened, split])
def test_features_are_summed_first(device, spelling):
    topology = anydnn.Topology()
    given = topology.input("x", ("batch", FEATURES, "height", "width"), format="byxf")
    topology.output("y", spelling(given, by_ops), format="byxf")
    network = anydnn.Network(topology, device=device)
    for batch, height, width in [(1, 9, 14), (3, 5, 7), (2, 1, 1)]:
        x = noise(batch, FEATURES, height, width) + 50 * noise(FEATURES, 1, 1)
        assert error(network.run({"x": x})["y"], spelling(x.astype(float), by_formula)) < 1e-6
    assert "row" not in {kernel["kernel"] for kernel in network.plan()["kernels"]}


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize(("mean", "spread"), [(0, 4096), (1024, 4), (0, 2**-10)])
def test_sixteen_bits_spoil_no_statistic(device, dtype, mean, spread):
    """The product and the images are exact in float16. Their sums and means would not be."""
    topology, weights = anydnn.Topology(), np.eye(FEATURES, dtype=dtype)[:, :, None, None]
    x = (np.round(noise(2, FEATURES, 40, 40) * 4) * (spread / 4) + mean).astype(dtype)
    images = ops.convolution(topology.input("x", x.shape, dtype), weights)
    rows = by_ops(images.reshape(2, GROUPS, DEPTH * 1600), (2,))
    topology.output("y", ops.convolution(rows.reshape(x.shape), weights))
    network = anydnn.Network(topology, device=device, precision="float16")
    wanted = by_formula(x.astype(float).reshape(2, GROUPS, -1), (2,)).reshape(x.shape)
    assert error(network.run({"x": x})["y"], wanted) < 4e-4


def test_a_nan_stays_in_its_group(device):
    topology, x = anydnn.Topology(), noise(2, FEATURES, 5, 7)
    x[1, 7, 2, 3] = np.nan
    topology.output("y", flattened(topology.input("x", x.shape, format="byxf"), by_ops))
    y = anydnn.Network(topology, device=device).run({"x": x})["y"]
    assert np.isnan(y[1, 6:12]).all() and np.isnan(y).sum() == DEPTH * 35


@pytest.mark.parametrize("spelling", [flattened, split])
def test_the_gradient_gives_the_slope(device, spelling):
    topology, x = anydnn.Topology(), noise(2, FEATURES, 5, 7)
    grad, direction = noise(*x.shape, seed=1), noise(*x.shape, seed=2, dtype="float64")
    given = topology.input("x", x.shape, format="byxf")
    topology.output("dx", anydnn.grad(ops.sum(spelling(given, by_ops) * grad), [given])[0])
    found = anydnn.Network(topology, device=device).run({"x": x})["dx"]
    below, above = ((spelling(x + n * direction, by_formula) * grad).sum() for n in (-1e-6, 1e-6))
    assert (found * direction).sum() == pytest.approx((above - below) / 2e-6, rel=1e-4)
