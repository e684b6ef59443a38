"""Convolutions whose groups are joined for matrix units."""

import numpy as np
import pytest

import anydnn
from anydnn import ops
from anydnn.compiler.settings import Settings
from tests.support import convolve, error, noise


@pytest.fixture(autouse=True)
def _joined_on_any_device(monkeypatch):
    monkeypatch.setattr(Settings, "wants_stored_factors", lambda *_: True)


def network_of(device, shape, weights, groups, stride=1, **options):
    topology = anydnn.Topology()
    x, w = topology.input("x", shape), topology.variable("w", weights)
    topology.output("y", ops.convolution(x, w, None, stride, 1, 1, groups))
    return anydnn.Network(topology, device=device, **options)


def by_formula(x, weights, groups, stride=1):
    return convolve(x, weights, (stride,) * 2, ((1, 1),) * 2, (1, 1), groups)


@pytest.mark.parametrize(
    ("groups", "depth", "width", "stride"), [(32, 4, 4, 1), (9, 3, 8, 2), (6, 24, 24, 1)]
)
def test_results(device, groups, depth, width, stride):
    x, weights = noise(2, groups * depth, 7, 6), noise(groups * width, depth, 3, 3)
    network = network_of(device, x.shape, weights, groups, stride)
    assert error(network.run({"x": x})["y"], by_formula(x, weights, groups, stride)) < 1e-6
    program = network.runner.inspection.executable.program
    assert max(layout.nbytes for _, layout in program.weights.values()) >= 2 * weights.nbytes


@pytest.mark.parametrize("precision", [None, "float16"])
def test_what_is_not_finite_stays_in_its_group(device, precision):
    x, weights = noise(2, 64, 6, 6), noise(64, 4, 3, 3)
    x[0, 5, 2, 2], x[1, 40, 0, 5], x[1, 63, 4, 1] = np.inf, np.nan, -np.inf
    got = network_of(device, x.shape, weights, 16, precision=precision).run({"x": x})["y"]
    with np.errstate(invalid="ignore"):
        wanted = by_formula(x, weights, 16)
    assert (~np.isfinite(wanted)).sum() == 4 * (9 + 4 + 9)
    np.testing.assert_allclose(got, wanted, atol=3e-2 if precision else 1e-5)


def test_gradients(device):
    """The convolution is linear in each factor, so a difference gives its slope exactly."""
    x, weights, grad = noise(2, 32, 5, 5), noise(48, 4, 3, 3), noise(2, 48, 3, 3)
    topology = anydnn.Topology()
    given = topology.input("x", x.shape), topology.input("w", weights.shape)
    loss = ops.sum(ops.convolution(*given, None, 2, 1, 1, 8) * grad)
    for name, value in zip(("of x", "of w"), anydnn.grad(loss, given), strict=True):
        topology.output(name, value)
    got = anydnn.Network(topology, device=device).run({"x": x, "w": weights})
    for seed in (1, 2, 3):
        dx, dw = noise(*x.shape, seed=seed), noise(*weights.shape, seed=seed)
        for found, moved in ((got["of x"] * dx, (dx, weights)), (got["of w"] * dw, (x, dw))):
            assert found.sum() == pytest.approx((by_formula(*moved, 8, 2) * grad).sum(), abs=2e-3)
