"""Each fault of test_cases.py, in the other operators and gradients that could have it."""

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
    relative_error,
    side_by_side,
    with_gradient,
)


def microsoft(operator, *inputs, **attributes):
    return one_node(f"com.microsoft.{operator}", inputs, opset=23, **attributes)


def node(operator, *inputs, **attributes):
    return one_node(operator, inputs, opset=23, **attributes)


def differentiated(case, weights):
    return with_gradient(case[0], ["x0"], weights), case[1]


def test_gradients_at_edges_and_with_uneven_padding(device):
    """These operators are linear or smooth, so differences of onnxruntime's results give slopes."""
    x, window = (
        normal(1, 3, 8, 7),
        {"kernel_shape": [3, 2], "strides": [2, 3], "pads": [0, 1, 2, 0]},
    )
    cases = [
        node("Conv", x, normal(4, 3, 3, 3), strides=[2, 2], pads=[0, 0, 1, 1]),
        node("ConvTranspose", x, normal(3, 2, 3, 2), **window),
        node("AveragePool", x, ceil_mode=1, count_include_pad=1, **window),
        node("AveragePool", x, ceil_mode=1, **window),
        node("MaxPool", x, ceil_mode=1, **window),
        node("Resize", x, None, np.float32([1, 1, 2, 1.5]), constant=[2], nearest_mode="floor"),
        node("Resize", x, None, np.float32([1, 1, 0.5, 2]), constant=[2], mode="cubic"),
        node("Pad", x, ints(0, 0, 2, -1, 0, 0, 1, 3), constant=[1], mode="reflect"),
    ]
    step, expected, extended = 1e-3 * normal(2, *x.shape)[0], [], []
    for model, feed in cases:
        above, below = (by_onnxruntime(model, feed | {"x0": x + d})[0] for d in (step, -step))
        expected.append(((above - below.astype(float)) * normal(*above.shape)).sum() / 2)
        extended.append(differentiated((model, feed), normal(*above.shape)))
    gradients = by_anydnn(*side_by_side(extended), device)[1::2]
    np.testing.assert_allclose([(g * step).sum() for g in gradients], expected, 2e-3, 1e-5)


def large_inputs(dtype):
    x, ones = (100 * normal(2, 6, 4, 64)).astype(np.float16).astype(dtype), np.ones(64, dtype)
    return [
        node("LayerNormalization", x, ones),
        node("RMSNormalization", x, ones),
        node("InstanceNormalization", x, ones[:6], ones[:6]),
        node("GroupNormalization", x, ones[:6], ones[:6], num_groups=2),
        node("MeanVarianceNormalization", x),
        node("LpNormalization", x),
        node("LRN", x, size=3),
        node("LpPool", x, kernel_shape=[2, 2]),
        node("ReduceL2", x),
        node("ReduceLogSum", abs(x)),
        node("ReduceLogSumExp", x),
        node("ReduceMean", abs(x)),
        node("GlobalAveragePool", 8 * abs(x)),
        node("LogSoftmax", x),
        node("Softplus", x),
        microsoft("SkipLayerNormalization", x[0], x[1], ones),
        microsoft("SkipSimplifiedLayerNormalization", x[0], x[1], ones),
    ]


@pytest.mark.parametrize(("dtype", "precision"), [("float16", None), ("float32", "float16")])
def test_no_square_sum_or_exponential_overflows_16_bits(dtype, precision, device):
    cases = large_inputs(dtype)
    actual = by_anydnn(*side_by_side(cases), device, precision=precision)
    errors = {
        model.graph.name: relative_error(y, by_onnxruntime(model, feed)[0])
        for (model, feed), y in zip(large_inputs("float32"), actual, strict=True)
    }
    assert {name: error for name, error in errors.items() if not error < 2e-3} == {}


@pytest.mark.parametrize("precision", [None, "float16"])
def test_wholly_masked_rows_stay_finite_and_so_do_their_gradients(precision, device):
    x, is_visible = normal(1, 2, 3, 4), np.arange(9).reshape(3, 3) > 3
    lowest = np.where(is_visible, 0, np.finfo(np.float32).min).astype(np.float32)
    tokens = normal(1, 3, 8)
    cases = [
        (node("Attention", x, x, x, lowest, constant=[3]), x),
        (node("Attention", x, x, x, is_visible, constant=[3]), x),
        (node("Attention", x, x, x, is_visible, is_causal=1), x),
        (microsoft("MultiHeadAttention", *[tokens] * 3, None, np.int32([0]), num_heads=2), tokens),
        (
            microsoft(
                "MultiHeadAttention",
                *[tokens] * 3,
                None,
                None,
                lowest[None, None],
                constant=[5],
                num_heads=2,
            ),
            tokens,
        ),
    ]
    whole = side_by_side(differentiated(*case) for case in cases)
    assert [bool(np.isfinite(y).all()) for y in by_anydnn(*whole, device, precision=precision)] == [
        True
    ] * 10


def indexed(shift):
    x, indices = normal(3, 5), ints([-1, 0], [-3, 2]) + shift
    return [
        node("GatherND", x, indices),
        node("ScatterND", x, indices, normal(2)),
        node("ScatterElements", x, indices, normal(2, 2), reduction="add"),
    ]


def test_negative_indices_wrap_once(device):
    whole = side_by_side(indexed(0))
    assert_same(by_anydnn(*whole, device), by_onnxruntime(*whole))
    for model, feed in indexed(-1):
        with pytest.raises(anydnn.InputError, match=f"{model.graph.name} 'node'"):
            by_anydnn(model, feed, device)


def test_empty_sums_are_zeros_after_other_work(device):
    def sums(k):
        a, b, codes = 1 + abs(normal(4, k)), 1 + abs(normal(k, 6)), np.ones((6, k), np.uint8)
        return side_by_side(
            [
                node("Gemm", a, b),
                node("Einsum", a, b, equation="ik,kj->ji"),
                node("MatMulInteger", codes, codes.T),
                node("Conv", a[..., None], b.T[..., None]),
                node("ReduceSum", a, ints(1), constant=[1]),
                node("ReduceL2", a),
                differentiated(node("MatMul", normal(5, 4), a), 1 + abs(normal(5, k))),
            ]
        )

    assert all(y.all() for y in by_anydnn(*sums(3), device))
    assert not any(y.any() for y in by_anydnn(*sums(0), device))


def test_activations_and_their_gradients_far_from_zero(each_device):
    x = np.float32([-3e4, -200, -89, -13.24, -1e-6, 1e-6, 20.6, 89, 200, 3e4])
    plain = [
        "Tanh",
        "Sigmoid",
        "Softplus",
        "Softsign",
        "Mish",
        "Elu",
        "Selu",
        "Celu",
        "Erf",
        "Gelu",
    ]
    cases = [
        *(node(operator, x) for operator in plain),
        node("Gelu", x, approximate="tanh"),
        microsoft("FastGelu", x),
        microsoft("QuickGelu", x),
    ]
    expected = by_onnxruntime(*side_by_side(cases))
    whole = side_by_side(differentiated(case, np.ones_like(x)) for case in cases)
    actual = by_anydnn(*whole, each_device)
    assert_same(actual[::2], expected)
    far = abs(x) > 100
    for y, gradient in zip(expected, actual[1::2], strict=True):
        slopes = np.repeat([(y[1] - y[0]) / (x[1] - x[0]), (y[-1] - y[-2]) / (x[-1] - x[-2])], 2)
        assert np.isfinite(gradient).all()
        np.testing.assert_allclose(gradient[far], slopes, atol=1e-4)
