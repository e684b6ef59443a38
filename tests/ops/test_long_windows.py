"""Pools whose windows are far longer than their data, against onnxruntime."""

import numpy as np
import pytest

import anydnn
from anydnn import ops
from tests.support import Case, noise
from tests.support.onnx_helpers import assert_same, by_onnxruntime, one_node, parse, side_by_side

GLOBAL = {"kernel_shape": [1280, 1280], "strides": [1280, 1280], "ceil_mode": 1}
SLIDING = {"kernel_shape": [20, 18], "strides": [3, 1], "pads": [4, 2, 19, 17]}


def test_results_are_the_same_without_the_idle_taps(device):
    x, cases = noise(2, 3, 7, 6), []
    for geometry in (GLOBAL, SLIDING):
        cases += [one_node("AveragePool", [x], count_include_pad=n, **geometry) for n in (0, 1)]
        cases += [one_node("MaxPool", [x], outputs, **geometry) for outputs in (1, 2)]
        cases.append(one_node("LpPool", [x], **geometry))
    cases.append(one_node("MaxPool", [noise(1, 2, 30, 30)], dilations=[2, 2], **SLIDING))
    proto, feed = side_by_side(cases)
    model = anydnn.load(proto, device=device)
    assert_same(list(model.run(feed).values()), by_onnxruntime(proto, feed))
    assert max(kernel["flops"] for kernel in model.plan()["kernels"]) < 1280**2


def test_at_changing_sizes(device):
    proto = parse("""g (float[N, 4, H, W] x) => (float[] y) {
        y = AveragePool<kernel_shape = [40, 40], strides = [40, 40], ceil_mode = 1>(x)
    }""")
    model = anydnn.load(proto, device=device)
    for height, width in ((7, 7), (9, 5), (3, 30), (50, 8), (7, 7)):
        feed = {"x": noise(2, 4, height, width)}
        assert_same([model(**feed)], by_onnxruntime(proto, feed))


@pytest.mark.parametrize("mode", ["average", "max"])
def test_gradients_are_those_of_a_global_pool(device, mode):
    case, x = Case(), noise(2, 3, 7, 6)
    given = case.input(x)
    loss = ops.sum(ops.pooling(given, mode, 1280, ceil_mode=True))
    wanted = np.full(x.shape, 1 / 42) if mode == "average" else x == x.max((2, 3), keepdims=True)
    case.expect(*anydnn.grad(loss, [given]), wanted)
    case.check(device=device)
