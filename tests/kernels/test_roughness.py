"""The hardware's own exponentials, where a result has 16 bits."""

import math

import numpy as np
import pytest

import anydnn
from anydnn import ops

erf = np.vectorize(math.erf)
FUNCTIONS = {
    "exp": (ops.exp, np.exp),
    "sigmoid": (ops.sigmoid, lambda x: 1 / (1 + np.exp(-x))),
    "silu": (lambda x: x / (1 + ops.exp(-x)), lambda x: x / (1 + np.exp(-x))),
    "tanh": (ops.tanh, np.tanh),
    "tanh plus one": (lambda x: ops.tanh(x) + 1, lambda x: np.tanh(x) + 1),
    "gelu": (ops.gelu, lambda x: x / 2 * (1 + erf(x / 2**0.5))),
    "reciprocal": (lambda x: 1 / x, lambda x: 1 / x),
}


def network_of(device, dtype):
    topology = anydnn.Topology()
    x = topology.input("x", (2**16,), "float16").astype("float32")
    for name, (function, _) in FUNCTIONS.items():
        topology.output(name, function(x).astype(dtype))
    return anydnn.Network(topology, device=device)


def test_every_float16_comes_out_within_one_step(cores):
    x = np.arange(2**16, dtype=np.uint16).view(np.float16)
    results = network_of(cores[0], "float16").run({"x": x})
    for name, (_, formula) in FUNCTIONS.items():
        with np.errstate(all="ignore"):
            wanted = formula(x.astype(np.float64)).astype(np.float16)
        np.testing.assert_allclose(
            results[name], wanted, 2**-10, 5e-7 * (name == "gelu") + 2**-24, err_msg=name
        )


@pytest.mark.parametrize(("dtype", "is_rough"), [("float16", True), ("float32", False)])
def test_only_narrow_results_are_rough(pretended, dtype, is_rough):
    kernels = network_of(pretended, dtype).plan()["kernels"]
    assert any("= rough_" in kernel["source"] for kernel in kernels) == is_rough
