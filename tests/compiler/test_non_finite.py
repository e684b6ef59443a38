"""NaN and infinity reach exactly the outputs that the definition gives them, in each fast form."""

import numpy as np
import pytest

import anydnn
from anydnn import ops
from tests.support import assert_alike, convolve, noise
from tests.support.onnx_helpers import by_onnxruntime, parse

SPECIALS = [np.nan, np.inf, -np.inf]


def convolved(x, weights, stride, padding, **options):
    t = anydnn.Topology()
    given = t.input("x", x.shape)
    t.output("y", ops.convolution(given, t.variable("w", weights), None, stride, padding))
    with np.errstate(invalid="ignore"):
        wanted = convolve(x, weights, stride, padding, [1] * len(stride), 1)
    network = anydnn.Network(t, **options)
    return network, network.run({"x": x})["y"], wanted


@pytest.mark.parametrize("portable", [False, True])
def test_a_causal_convolution_does_not_see_a_nan_in_the_future(each_device, portable):
    x = noise(1, 1, 40)
    x[0, 0, 16] = np.nan
    _, y, wanted = convolved(
        x, noise(5, 1, 3), [1], [(2, 0)], device=each_device, portable=portable
    )
    assert np.isnan(y).any((0, 1)).nonzero()[0].tolist() == [16, 17, 18]
    assert_alike(y, wanted, 1e-5)


@pytest.mark.parametrize("precision", [None, "float16"])
@pytest.mark.parametrize(
    ("features", "taps", "stride"), [(3, 7, 2), (3, 3, 1), (1, 5, 4), (6, 3, 2)]
)
def test_convolutions_over_few_features(device, features, taps, stride, precision):
    x = noise(3, features, 21, 26)
    x[range(3), -1, 9, [0, 12, 25]] = SPECIALS
    weights, padding = noise(24, features, taps, taps), [(taps // 2, taps // 2)] * 2
    _, y, wanted = convolved(x, weights, [stride] * 2, padding, device=device, precision=precision)
    assert_alike(y, wanted, 2e-3 if precision else 1e-5)


@pytest.mark.parametrize("spoilt", ["input", "weights", "neither"])
def test_winograds_form(each_device, spoilt):
    x, weights = noise(2, 128, 13, 11), noise(132, 128, 3, 3)
    if spoilt == "input":
        x[0, 7, 4, 5], x[0, 9, 5, 7], x[1, 0, 12, 10], x[1, 3, 0, 0] = np.inf, *SPECIALS
        weights[5, 7, 1, 1] = 0
    elif spoilt == "weights":
        weights[[0, 64, 131], 3, 1, [0, 1, 2]] = SPECIALS
    else:  # The transforms overflow, though no term or sum of the definition does.
        x[0, 0, 4, 4], x[0, 0, 4, 6], weights = 3e38, -3e38, weights / 64
    network, y, wanted = convolved(x, weights, [1, 1], [(1, 1)] * 2, device=each_device)
    assert_alike(y, wanted, 1e-5)
    flops = sum(kernel["flops"] for kernel in network.plan()["kernels"])
    assert each_device.kind != "cpu" or flops < 0.6 * 2 * wanted.size * 128 * 9


@pytest.mark.parametrize("when", ["at the start", "before the first run", "after a run"])
def test_a_factor_that_is_given_an_infinity_is_not_folded_into_weights(device, when):
    x, weights, spoilt = noise(4, 5), noise(5, 3), np.float32([2, -np.inf, 1])
    t = anydnn.Topology()
    factor = t.variable("factor", spoilt if when == "at the start" else noise(3))
    t.output("y", t.input("x", x.shape) @ t.variable("w", weights) * factor)
    network = anydnn.Network(t, device=device)
    if when == "after a run":
        network.run({"x": x})
    for contents in (spoilt, noise(3), -spoilt):
        if when != "at the start" or contents is not spoilt:
            network.write("factor", contents)
        assert_alike(network.run({"x": x})["y"], x @ weights * contents, 1e-5)
    assert network.stats.compilations == 2


OUTSIZED = {
    "a scale": ("y = Mul(p, k)", 3e38),
    "an exponential": ("e = Exp(k)  y = Mul(p, e)", 100),
    "several scales": (
        "q = Mul(p, k)  r = Mul(q, k)  s = Mul(r, k)  t = Mul(s, k)  y = Mul(t, k)",
        5e7,
    ),
    "a scale before a size": (
        "q = Mul(p, k)  b = IsNaN(q)  n = NonZero(b)  s = Size(n)  f = Cast<to = 1>(s)"
        " y = Add(q, f)",
        3e38,
    ),
}


@pytest.mark.parametrize("how", ["loaded", "written", "trained"])
@pytest.mark.parametrize("name", OUTSIZED)
def test_a_finite_weight_whose_factor_overflows_the_terms(device, name, how):
    """The sums of the first row are 1/4, and those of the second 8. Their terms are larger."""
    scaling, large = OUTSIZED[name]
    x, weights = np.float32([[4.25, -4], [12, -4]]), np.ones((2, 3), np.float32)
    # A Trainer would give each reader of an all-equal vector its own.
    sound, spoilt = np.float32([1, 1, 2]), np.float32([1, large, 2])

    def proto(k):
        text = f"g (float[2, 2] x) => (float[2, 3] y) {{ p = MatMul(x, w)  {scaling} }}"
        return parse(text, w=weights, k=k)

    model = anydnn.load(proto(spoilt if how == "loaded" else sound), device=device)
    model(x)
    if how == "written":
        model.write("k", spoilt)
    elif how == "trained":
        trainer = anydnn.Trainer(model, "mse", _Jump(large), trainable=["k"])
        trainer.step(x, model(x) + np.float32([0, 1, 0]))
    (wanted,) = by_onnxruntime(proto(spoilt), {"x": x})
    assert wanted[1, 1] == np.inf
    assert_alike(model(x), wanted, 1e-5)


class _Jump(anydnn.SGD):
    """Sets each weight that is clearly too small to the rate."""

    def rule(self, lr, step):
        return lambda weight, grad, moments: [ops.where(grad < -0.1, lr, weight)]


def test_pads_with_zeros_of_either_sign_stay_apart(device):
    t = anydnn.Topology()
    x = t.input("x", (2,))
    t.output("plus", 1 / ops.pad(x, [(1, 0)], value=0.0))
    t.output("minus", 1 / ops.pad(x, [(1, 0)], value=-0.0))
    results = anydnn.Network(t, device=device).run({"x": [1.0, 1.0]})
    assert (results["plus"][0], results["minus"][0]) == (np.inf, -np.inf)
