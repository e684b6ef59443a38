"""Graphs that other runtimes have got wrong."""

import numpy as np
import pytest

import anydnn
from tests.support.onnx_helpers import (
    assert_same,
    by_anydnn,
    by_onnxruntime,
    ints,
    normal,
    one_node,
    parse,
)


def test_average_pool_at_the_edges(each_device):
    attributes = {"kernel_shape": [7], "strides": [3], "pads": [3, 3]}
    ones = np.ones((1, 2, 9), np.float32)
    model = one_node("AveragePool", [ones], ceil_mode=1, count_include_pad=1, **attributes)
    np.testing.assert_allclose(
        by_anydnn(*model, each_device)[0], [[[4 / 7, 1, 6 / 7, 1 / 2]] * 2], 1e-6
    )


def test_uneven_padding(each_device):
    x, weights = normal(1, 3, 8, 8), normal(5, 3, 3, 3)
    padded = np.pad(x, [(0, 0), (0, 0), (0, 1), (0, 1)])
    expected = by_onnxruntime(*one_node("Conv", [padded, weights], strides=[2, 2]))
    model = one_node("Conv", [x, weights], constant=[1], strides=[2, 2], pads=[0, 0, 1, 1])
    assert_same(by_anydnn(*model, each_device), expected)


def test_nearest_resize_rounds_down(each_device):
    inputs = [np.arange(4, dtype=np.float32).reshape(1, 1, 1, 4), None, np.float32([1, 1, 1, 2])]
    model = one_node("Resize", inputs, constant=[2], nearest_mode="floor")
    assert by_anydnn(*model, each_device)[0].ravel().tolist() == [0, 0, 0, 1, 1, 2, 2, 3]


def test_lrn_with_an_even_window(each_device):
    x = normal(1, 6, 3, 3)
    squares = np.stack([(x[:, max(c - 1, 0) : c + 3] ** 2).sum(1) for c in range(6)], 1)
    model = one_node("LRN", [x], size=4, alpha=0.5)
    assert_same(by_anydnn(*model, each_device), [x / (1 + 0.5 / 4 * squares) ** 0.75])


LAYER_NORM = """g (float[3, 64] x) => (float[3, 64] y) <float two = {2}, float epsilon = {1e-5}> {
    mean = ReduceMean <axes = [-1]> (x)
    centered = Sub(x, mean)
    square = Pow(centered, two)
    variance = ReduceMean <axes = [-1]> (square)
    shifted = Add(variance, epsilon)
    deviation = Sqrt(shifted)
    y = Div(centered, deviation)
}"""


def test_layer_norm_spelled_out_does_not_overflow_at_float16(each_device):
    model, feed = parse(LAYER_NORM, opset=13), {"x": 100 * normal(3, 64)}
    assert np.abs(feed["x"]).max() ** 2 > np.finfo(np.float16).max
    actual = by_anydnn(model, feed, each_device, precision="float16")
    assert_same(actual, by_onnxruntime(model, feed), tolerance=2e-3)


@pytest.mark.parametrize(("kind", "dtype"), [("float", np.float32), ("float16", np.float16)])
def test_a_wholly_masked_row_stays_finite(kind, dtype, each_device):
    mask = np.zeros((3, 5), dtype)
    mask[1] = np.finfo(dtype).min
    graph = (
        f"g ({kind}[3, 5] x) => ({kind}[3, 5] y) {{ masked = Add(x, mask) y = Softmax(masked) }}"
    )
    feed = {"x": normal(3, 5, dtype=dtype) - 30}
    (y,) = by_anydnn(parse(graph, mask=mask), feed, each_device, precision="float16")
    np.testing.assert_allclose(y.sum(1), 1, 2e-3)


@pytest.mark.parametrize("constant", [[], [1]], ids=["at run time", "constant"])
def test_negative_indices_wrap_once(constant, each_device):
    x, indices = normal(3, 5), ints([-1, 0], [-5, 4], [2, -3])
    for operator, numpy in [("Gather", np.take), ("GatherElements", np.take_along_axis)]:
        model = one_node(operator, [x, indices], constant=constant, axis=1)
        assert_same(by_anydnn(*model, each_device), [numpy(x, indices, 1)], tolerance=0)
        with pytest.raises(anydnn.InputError, match=f"{operator} 'node'"):
            by_anydnn(*one_node(operator, [x, indices - 1], constant=constant, axis=1), each_device)


def test_an_empty_product_is_zeros_after_other_work(each_device):
    graph = "g (float[16, k] a, float[k, 16] b) => (float[16, 16] y) { y = MatMul(a, b) }"
    model = anydnn.load(parse(graph), device=each_device)
    assert model(normal(16, 3), normal(3, 16)).all()
    assert_same(
        [model(normal(16, 0), normal(0, 16))], [np.zeros((16, 16), np.float32)], tolerance=0
    )


def test_a_fused_value_that_is_also_an_output(each_device):
    model = parse("""g (float[3, 7] x) => (float[3, 7] y, float[3, 7] gate, float[3, 7] x) {
        square = Mul(x, x)
        gate = Sigmoid(square)
        y = Mul(gate, x)
    }""")
    feed = {"x": normal(3, 7)}
    assert_same(by_anydnn(model, feed, each_device), by_onnxruntime(model, feed))


def test_tanh_gelu_far_from_zero(each_device):
    model = one_node("Gelu", [np.float32([-13.24, 20.6])], approximate="tanh")
    assert_same(by_anydnn(*model, each_device), [np.float32([0, 20.6])], tolerance=1e-6)


@pytest.mark.parametrize("batch", [1, 3, 6, 33])
def test_training_batch_norm_counts_every_sample(batch, device):
    x, (scale, shift, mean, variance) = normal(batch, 5), np.abs(normal(4, 5))
    model = one_node("BatchNormalization", [x, scale, shift, mean, variance], 3, training_mode=1)
    y = (x - x.mean(0)) / np.sqrt(x.var(0) + 1e-5) * scale + shift
    running = 0.9 * mean + 0.1 * x.mean(0), 0.9 * variance + 0.1 * x.var(0)
    assert_same(by_anydnn(*model, device), [y, *running])
