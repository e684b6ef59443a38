"""One NaN or infinity in an operator's input reaches the outputs that read it, and no others."""

import numpy as np
import pytest

import anydnn
from anydnn import ops
from tests.support.onnx_helpers import (
    by_anydnn,
    ints,
    normal,
    one_node,
    onnxruntime_session,
    parse,
    side_by_side,
)

X, MODES = normal(2, 3, 5, 7), ("nearest", "linear", "cubic")
REGIONS = np.float32([[0.2, 1.1, 5.3, 3.9], [-9, -9, -3, -3], [3.3, -3, 9, 2.2]])
WINDOW = {"kernel_shape": [2, 3], "strides": [2, 3], "pads": [1, 1, 0, 0], "ceil_mode": 1}
LABELS = np.arange(70).reshape(2, 5, 7) % 4 - 1
ACTIVATIONS = "Relu LeakyRelu Elu Selu Celu Softplus Mish HardSwish HardSigmoid Sigmoid Tanh Shrink"


def resize(*sizes, **attributes):
    return one_node("Resize", [X, None, None, ints(2, 3, *sizes)], **attributes)


def recurrent(operator, gates):
    weights = [normal(2, 4 * gates, 3), normal(2, 4 * gates, 4), None, np.int32([3, 2])]
    return one_node(operator, [normal(5, 2, 3), *weights], hidden_size=4, direction="bidirectional")


# Each is compared with onnxruntime, with its first input spoilt in one place.
FAMILIES = {
    "Resize": [
        resize(9, 11),
        resize(3, 4, mode="linear"),
        resize(3, 4, mode="cubic"),
        resize(2, 4, mode="linear", antialias=1),
        resize(2, 7, mode="cubic", antialias=1, exclude_outside=1),
    ],
    "GridSample": [
        *(one_node("GridSample", [X, 1.5 * normal(2, 4, 6, 2)], mode=mode) for mode in MODES),
        one_node("GridSample", [X, 1.5 * normal(2, 4, 6, 2)], padding_mode="reflection"),
    ],
    "windows": [
        one_node("ConvTranspose", [X, normal(3, 4, 2, 3)], strides=[3, 2], pads=[0, 1, 1, 0]),
        one_node("Col2Im", [normal(2, 12, 6), ints(5, 7), ints(2, 2)], strides=[2, 2]),
        one_node("AveragePool", [X], **WINDOW),
        one_node("LpPool", [X], **WINDOW),
        one_node(
            "MaxUnpool",
            [X, 4 * np.arange(X.size).reshape(X.shape)],
            kernel_shape=[2, 2],
            strides=[2, 2],
        ),
    ],
    "masks": [
        one_node("Trilu", [X, ints(1)]),
        one_node("CumSum", [X, np.int64(3)], constant=[1], exclusive=1),
        one_node("Einsum", [normal(2, 5, 5)], equation="bii->bi"),
        one_node("Pad", [X, ints(0, 0, -1, 2, 0, 0, 1, -1)], constant=[1]),
        one_node("NegativeLogLikelihoodLoss", [X, LABELS], ignore_index=-1, reduction="none"),
        one_node("ReverseSequence", [X, ints(1, 2, 1)]),
        one_node("Dropout", [X]),
        one_node("ReduceLogSumExp", [X, ints(3)], constant=[1]),
    ],
    "activations": [
        *(one_node(name, [X]) for name in ACTIVATIONS.split()),
        one_node("PRelu", [X, normal(7)]),
        one_node("Clip", [X, np.float32(0), np.float32(1)]),
        one_node("Max", [X, normal(7)]),
        one_node("Min", [X, normal(7)]),
        one_node("TopK", [X, ints(3)], 2, constant=[1]),
    ],
}


def spoilt(x, place, number):
    x = x.copy()
    x.flat[int(place * (x.size - 1))] = number
    return x


@pytest.mark.parametrize("family", FAMILIES)
def test_against_onnxruntime(family, device):
    proto, feed = side_by_side(FAMILIES[family])
    model, oracle = anydnn.load(proto, device=device), onnxruntime_session(proto)
    for number in (np.nan, np.inf, -np.inf):
        for place in (0, 0.59, 1):
            given = {
                n: spoilt(x, place, number) if n.endswith("x0") else x for n, x in feed.items()
            }
            results = zip(model.run(given).items(), oracle.run(None, given), strict=True)
            for (name, actual), wanted in results:
                np.testing.assert_allclose(
                    actual, wanted, 1e-4, 1e-4, err_msg=f"{name} {number} {place}"
                )


def test_what_is_never_read_changes_nothing(device):
    """onnxruntime is no oracle here: it reads some of these at weight zero."""
    beyond_lengths, everything = np.s_[3:], np.s_[:]
    rois = [X, REGIONS, ints(0, 1, 1)]
    deformed = [X, normal(4, 3, 2, 2), 4 + abs(normal(2, 8, 4, 6)) / 2]
    unread = [
        (one_node("DeformConv", deformed), "x0", np.s_[:, :, :4]),
        (recurrent("RNN", 1), "x0", beyond_lengths),
        (recurrent("GRU", 3), "x0", beyond_lengths),
        (recurrent("LSTM", 4), "x0", beyond_lengths),
        (one_node("Gemm", [normal(2, 3), normal(3, 4), normal(4)], beta=0.0), "x2", everything),
        (one_node("RoiAlign", rois, output_height=2, output_width=3), "x0", np.s_[1, :, 0, 0]),
        (one_node("MaxPool", [X], kernel_shape=[2, 2], strides=[3, 3]), "x0", np.s_[:, :, 2]),
        (
            one_node("SoftmaxCrossEntropyLoss", [X, LABELS], ignore_index=-1),
            "x0",
            np.s_[0, :, 0, 0],
        ),
        (one_node("OneHot", [ints(7, 9), ints(4), np.float32([0, 1])]), "x2", np.s_[1]),
    ]
    proto, feed = side_by_side(case for case, _, _ in unread)
    model, wanted = anydnn.load(proto, device=device), onnxruntime_session(proto).run(None, feed)
    for number in (np.nan, np.inf):
        given = {name: x.copy() for name, x in feed.items()}
        for row, (_, name, places) in enumerate(unread):
            given[f"{row}.{name}"][places] = number
        for (name, actual), clean in zip(model.run(given).items(), wanted, strict=True):
            np.testing.assert_allclose(actual, clean, 1e-4, 1e-4, err_msg=name)


@pytest.mark.parametrize("mode", MODES)
def test_a_point_far_outside_is_zero_whatever_the_corner_holds(mode, each_device):
    x, grid = X.copy(), np.float32([[-9, -9], [9, 9], [-1e30, 0], [0, np.inf]])
    x[:, :, 0, 0], x[:, :, -1, -1] = np.nan, np.inf
    case = one_node("GridSample", [x, np.tile(grid, (2, 1, 1, 1))], mode=mode)
    assert not by_anydnn(*case, each_device)[0].any()


def test_a_point_however_far_beyond_the_border_reads_the_border(device):
    grid = np.tile(np.float32([[-1e10, -np.inf], [np.inf, 1e10]]), (2, 1, 1, 1))
    (y,) = by_anydnn(*one_node("GridSample", [X, grid], padding_mode="border"), device)
    np.testing.assert_allclose(y[:, :, 0], X[:, :, [0, -1], [0, -1]], 1e-6)


def test_the_samplers_among_the_ops(device):
    t = anydnn.Topology()
    x = t.input("x", X.shape)
    t.output("rows kept", ops.interpolate(x, (5, 4), "linear"))
    t.output("middles", ops.upsampling(x, 3, "bilinear")[:, :, 1::3, 1::3])
    t.output("outside", ops.roi_pooling(x, np.float32([[0, -3, -3, -2, -2]]), 2, "bilinear"))
    given = X.copy()
    given[0, 0, 0, 0] = given[0, 1, 2, 3] = np.nan
    y = anydnn.Network(t, device=device).run({"x": given})
    assert np.array_equal(np.isnan(y["rows kept"]).any(3), np.isnan(given).any(3))
    np.testing.assert_array_equal(y["middles"], given)
    assert not y["outside"].any()


@pytest.mark.parametrize(
    "scaling",
    [
        "y = Mul(p, factor)",
        "c = Constant<value = float[3] {1, 0, 2}>()  r = Reciprocal(c)  y = Mul(p, r)",
        "y = BatchNormalization<epsilon = 0.0>(p, one, one, one, variance)",
        "row = Constant<value_int = 1>()  picked = Gather(factors, row)  y = Mul(p, picked)",
    ],
)
def test_an_infinite_factor_after_a_product_gives_infinities(scaling, device):
    weights = {
        "w": normal(5, 3),
        "factor": np.float32([2, np.inf, 1]),
        "factors": np.float32([[1, 1, 1], [2, np.inf, 1]]),
        "variance": np.float32([2, 0, 1]),
        "one": np.ones(3, np.float32),
    }
    model = parse(
        f"g (float[4, 5] x) => (float[4, 3] y) {{ p = MatMul(x, w)  {scaling} }}", **weights
    )
    x = normal(4, 5)
    y = anydnn.load(model.SerializeToString(), device=device).run({"x": x})["y"]
    centred = x @ weights["w"] - ("Batch" in scaling)
    assert np.isfinite(y[:, ::2]).all() and (y[:, 1] == np.sign(centred[:, 1]) * np.inf).all()


def test_an_infinity_that_is_written_into_a_normalization_gives_infinities(device):
    graph = """g (float[2, 3, 5, 7] x) => (float[2, 4, 5, 7] y) {
        c = Conv(x, w)  y = BatchNormalization(c, scale, zero, zero, one)
    }"""
    ones, w = np.ones(4, np.float32), normal(4, 3, 1, 1)
    proto = parse(graph, w=w, scale=ones, zero=0 * ones, one=ones)
    product, scale = np.einsum("nchw,oc->nohw", X, w[..., 0, 0]), np.float32([2, np.inf, 1, 3])
    for _ in range(2):  # The second may find the first's programs in the cache.
        model = anydnn.load(proto, device=device)
        np.testing.assert_allclose(model(X), product, 1e-4, 1e-5)
        model.write("scale", scale)
        np.testing.assert_allclose(model(X), product * scale[:, None, None], 1e-4, 1e-5)
