"""Sizes that come from data are learnt with no program of their own, unless NumPy would be slow."""

import numpy as np
import pytest

import anydnn
from anydnn import ops
from anydnn.network import measuring
from anydnn.network.building import Building
from tests.support import error, noise
from tests.support.onnx_helpers import parse

WEIGHTS = noise(96, 96) / 8
PAIRS = parse("""g (float[7] x) => (float[n] y) <float zero = {0}> {
    above = Greater(x, zero)
    below = Less(x, zero)
    positive = Compress(x, above)
    negative = Compress(x, below)
    y = Add(positive, negative)
}""")


@pytest.fixture
def planned(monkeypatch):
    graphs, plan = [], Building.executable
    monkeypatch.setattr(Building, "executable", lambda *x: graphs.append(x[1]) or plan(*x))
    return graphs


def filter_twice(device):
    t = anydnn.Topology()
    x = t.input("x", (128, 96))
    for _ in range(2):
        x = x @ WEIGHTS
        x = ops.compress(x[:, 0] > 0, x, 0)
    t.output("y", x)
    x = wanted = noise(128, 96)
    for _ in range(2):
        wanted = wanted @ WEIGHTS
        wanted = wanted[wanted[:, 0] > 0]
    assert error(anydnn.Network(t, device=device).run({"x": x})["y"], wanted) < 1e-5


def test_sizes_behind_products_need_one_plan(device, planned):
    filter_twice(device)
    assert len(planned) == 1


def test_the_device_measures_what_is_heavy(device, planned, monkeypatch):
    monkeypatch.setattr(measuring, "_MULTIPLY_ADD", 1000)
    filter_twice(device)
    assert len(planned) == 3


@pytest.mark.parametrize("second_on_host", [False, True])
def test_the_device_decides_a_size_on_which_numpy_differs(device, monkeypatch, second_on_host):
    """NumPy's count is made one too high, as a float on the edge of a threshold may make it."""
    evaluated = measuring.Measure._evaluated
    monkeypatch.setattr(measuring.Measure, "_evaluated", lambda *x: evaluated(*x) + 1)
    monkeypatch.setattr(measuring, "_suits_numpy", lambda x: second_on_host or not x.readings)
    model = anydnn.load(PAIRS, device=device)
    assert model(np.float32([1, -4, 0, 2, -8, -16, 3])).tolist() == [-3, -6, -13]
