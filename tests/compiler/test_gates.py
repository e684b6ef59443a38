"""A gated activation is stored in 16 bits, and a product that outgrows them stays right."""

import numpy as np
import pytest

import anydnn
from anydnn import ops
from tests.support import convolve, error, noise

PRODUCTS = {
    "silu": (ops.silu, lambda x: x * np.exp(-np.logaddexp(0, -x)), True),
    "hard swish": (ops.hard_swish, lambda x: x * np.clip(x / 6 + 0.5, 0, 1), True),
    "tanh": (lambda x: x * ops.tanh(x), lambda x: x * np.tanh(x), True),
    "a wide clip": (lambda x: x * ops.clip(x, 0, 900), lambda x: x * np.clip(x, 0, 900), False),
    "half a clip": (lambda x: x * ops.minimum(x, 1), lambda x: x * np.minimum(x, 1), False),
    "a large quotient": (
        lambda x: x * (900 / (1 + ops.exp(-x))),
        lambda x: 900 * x * np.exp(-np.logaddexp(0, -x)),
        False,
    ),
}


@pytest.mark.parametrize("name", PRODUCTS)
def test_before_a_depthwise_convolution(device, name):
    traced, formula, is_gated = PRODUCTS[name]
    t, x = anydnn.Topology(), noise(2, 32, 12, 12) * 300
    mixing, taps, last = noise(32, 32, 1, 1) / 6, noise(32, 1, 3, 3) / 1000, noise(8, 32, 1, 1) / 6
    hidden = traced(ops.convolution(t.input("x", x.shape), mixing))
    t.output("y", ops.convolution(ops.convolution(hidden, taps, groups=32), last))
    network = anydnn.Network(t, device=device, precision="float16")
    plain = (1, 1), ((0, 0), (0, 0)), (1, 1)
    wanted = convolve(
        convolve(formula(convolve(x, mixing, *plain, 1)), taps, *plain, 32), last, *plain, 1
    )
    assert error(network.run({"x": x})["y"], wanted) < 3e-3
    kernels = network.runner.inspection.executable.program.kernels
    (stored,) = next(x for x in kernels if x.source.template.startswith("gemm")).written
    assert stored.dtype == np.float16 or not is_gated
