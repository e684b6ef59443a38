"""Products that lead to one token alone are computed for that token."""

import numpy as np
import pytest

import anydnn
from anydnn import ops
from anydnn.compiler.passes import narrowing
from anydnn.expr.size import Scope
from anydnn.program.plan import plan
from tests.support import error, noise

WIDTH = 24
FIRST, SECOND = noise(2, WIDTH, WIDTH) / 5


def block(module, x):
    y = x + module.tanh(x @ FIRST)
    return y, y * module.sum(y * y, -1, keepdims=True) @ SECOND


USES = {
    "the last": (lambda y, z: z[:, -1], 0),
    "the first, and of its input": (lambda y, z: z[:, 0] + y[:, 0], 0),
    "with the tokens leading": (lambda y, z: (z.transpose(1, 0, 2) @ FIRST)[-1], 3),
    "another of its input": (lambda y, z: z[:, -1] + y[:, 0], 1),
    "all of its input": (lambda y, z: z[:, -1] + y[:, ::-1][:, 0], 1),
    "mixed by a reshape": (lambda y, z: z.reshape(-1, WIDTH, z.shape[1])[..., -1], 2),
    "one of the batch": (lambda y, z: z[-1], 2),
}
"""With how many products must still take every token."""


@pytest.mark.parametrize("name", USES)
def test_only_what_one_token_needs_is_narrowed(device, name):
    (use, whole), t = USES[name], anydnn.Topology()
    t.output("y", use(*block(ops, t.input("x", ("batch", "tokens", WIDTH)))))
    network = anydnn.Network(t, device=device)
    network.prepare({"x": ("batch", "tokens", WIDTH)})
    for shape in (3, 5), (1, 1), (2, 40):
        x = noise(*shape, WIDTH)
        assert error(network.run({"x": x})["y"], use(*block(np, x.astype(float)))) < 1e-5
    sizes = Scope({"batch": 2, "tokens": 40})
    kernels = plan(network.runner.inspection.executable.program, sizes)["kernels"]
    of_all = [x for x in kernels if "gemm" in x["kernel"] and x["flops"] == 2 * 80 * WIDTH**2]
    assert len(of_all) == whole


@pytest.mark.parametrize("name", USES)
def test_a_fixed_number_of_tokens_is_narrowed_too(device, name, monkeypatch):
    monkeypatch.setattr(narrowing, "_FEWEST_ON_A_GPU", 0)
    (use, whole), t, x = USES[name], anydnn.Topology(), noise(2, 40, WIDTH)
    t.output("y", use(*block(ops, t.input("x", x.shape))))
    network = anydnn.Network(t, device=device)
    assert error(network.run({"x": x})["y"], use(*block(np, x.astype(float)))) < 1e-5
    assert sum(x["flops"] == 2 * 80 * WIDTH**2 for x in network.plan()["kernels"]) == whole


@pytest.mark.parametrize(("batch", "tokens_multiplied"), [(1, 128), (64, 1)])
def test_a_gpu_narrows_only_what_repays_it(pretended, batch, tokens_multiplied):
    t = anydnn.Topology()
    t.output("y", (t.input("x", (batch, 128, 1024)) @ noise(1024, 1024))[:, 0])
    kernels = anydnn.Network(t, device=pretended).plan()["kernels"]
    assert max(x["flops"] for x in kernels) == 2 * batch * tokens_multiplied * 1024**2
