"""Gradients at zero rows and behind masks, where the chain rule alone gives 0 times infinity."""

import warnings

import numpy as np
import pytest

import anydnn
from anydnn import SGD, Trainer, ops
from tests.support.onnx_helpers import parse
from tests.support.train_helpers import draws, load

ROWS = draws()(4, 5) * np.array([[1], [0], [1], [1]], np.float32)


def gradient_of(model, x, mix):
    """Of sum(y * mix) with respect to `w`, which the model adds to its input."""
    trainer = Trainer(model, lambda outputs, t: ops.sum(outputs["y"] * t), SGD(1.0), trainable="w")
    before = model.read("w")
    float(trainer.step(x, mix))
    return before - model.read("w")


def _unit(x):
    lengths = np.linalg.norm(x, axis=1, keepdims=True)
    return x / np.where(lengths, lengths, np.inf)


def _centred(x):
    return x - x.mean(1, keepdims=True)


NORMS = {
    "y = ReduceL2(h, axis)": _unit,
    "s = ReduceSumSquare(h, axis)  y = Sqrt(s)": _unit,
    "p = Pow(h, two)  s = ReduceSum(p, axis)  y = Pow(s, half)": _unit,
    """m = ReduceMean(h, axis)  c = Sub(h, m)  p = Mul(c, c)  v = ReduceMean(p, axis)
       y = Sqrt(v)""": lambda x: _unit(_centred(x)) / 5**0.5,
}


@pytest.mark.parametrize(("body", "slope"), NORMS.items(), ids=range(len(NORMS)))
def test_a_norm_has_no_slope_at_zero(body, slope, device):
    graph = f"g (float[4, 5] x) => (float[4, 1] y) {{ h = Add(x, w)  {body} }}"
    numbers = {"axis": np.array([1]), "two": np.float32(2), "half": np.float32(0.5)}
    model = load(parse(graph, w=np.zeros((4, 5), np.float32), **numbers), device)
    np.testing.assert_allclose(gradient_of(model, ROWS, np.ones((4, 1))), slope(ROWS), atol=1e-6)


def test_what_a_mask_hides_has_no_gradient(device):
    t, x = anydnn.Topology(), np.array([-200.0, -1, 0, 0.5, 200], np.float32)
    v = t.input("x", (5,))
    inside = (v > 0) & (v < 1)
    slopes = {
        "log": (ops.log, 2),
        "x log x": (lambda v: v * ops.log(v), np.log(0.5) + 1),
        "sqrt": (ops.sqrt, 0.5**0.5),
        "quotient": (lambda v: 1 / v, -4),
        "power": (lambda v: v**-1.5, -1.5 * 0.5**-2.5),
        "exp": (lambda v: 3 * ops.exp(v), 3 * np.exp(0.5)),
        "acos": (ops.acos, -(0.75**-0.5)),
    }
    for name, (function, _) in slopes.items():
        t.output(name, anydnn.grad(ops.sum(ops.where(inside, function(v), 0.0)), [v])[0])
    t.output("bare", anydnn.grad(ops.sum(ops.sqrt(v)), [v])[0])
    got = anydnn.Network(t, device=device).run({"x": x})
    for name, (_, slope) in slopes.items():
        np.testing.assert_allclose(got[name], [0, 0, 0, slope, 0], 1e-5, err_msg=name)
    assert got["bare"][2] == np.inf


def test_kinks_at_zero_have_pytorchs_slopes(device):
    t = anydnn.Topology()
    x = t.input("x", (1,))
    kinked = [ops.elu(x), ops.celu(x, 2.0), ops.clip(x, 0), ops.clip(x, -1, 0), ops.clip(x, 0, 6)]
    t.output("slopes", ops.concatenate([anydnn.grad(y, [x])[0] for y in kinked], 0))
    assert anydnn.Network(t, device=device).run({"x": [0.0]})["slopes"].tolist() == [1, 1, 1, 1, 0]


def torch_cases():
    import torch
    from torch.nn import functional

    # Exports bound the product of two norms by epsilon, and PyTorch each. With a 1 they agree.
    other = torch.from_numpy(_unit(draws(1)(4, 5)))
    return {
        "normalize": lambda h: functional.normalize(h, eps=1e-3),
        "normalize, p=1": lambda h: functional.normalize(h, 1.0, eps=1e-3),
        "norm": lambda h: h.norm(dim=1),
        "norm, p=3": lambda h: torch.linalg.vector_norm(h, 3, 1),
        "norm, p=1.5": lambda h: torch.linalg.vector_norm(h, 1.5, 1),
        "norm of a matrix": lambda h: torch.linalg.norm(h[1:2]),
        "std": lambda h: h.std(1),
        "standardised": lambda h: (h - h.mean(1, True)) / (h.std(1, keepdim=True) + 0.1),
        "cosine_similarity": lambda h: functional.cosine_similarity(h, other, eps=1e-3),
        "pairwise_distance": lambda h: functional.pairwise_distance(h, h * 0.5, eps=0.0),
        "powers": lambda h: h**2 + h**3 + h.abs() ** 1.5,
        "a learned power": lambda h: h.abs() ** (2 + h.tanh()),
        "clamped root": lambda h: (h * h).sum(1).clamp(min=1e-6).sqrt() + h.relu().sqrt().sum(1),
        "elu": lambda h: functional.elu(h * 200) + functional.selu(h * 200),
        "celu": lambda h: functional.celu(h * 200),
        "softplus": lambda h: functional.softplus(h * 200) + functional.mish(h * 200),
        "gelu": lambda h: functional.gelu(h * 200, approximate="tanh") + functional.silu(h * 200),
        # Apart, since the exporter writes an invalid file for two clamps of one value.
        "clamp from zero": lambda h: h.clamp(0, 1),
        "clamp to zero": lambda h: h.clamp(-1, 0),
        "relu6": lambda h: functional.relu6(h * 4),
        "leaky_relu": lambda h: functional.leaky_relu(h) + functional.hardswish(h),
        "logsumexp": lambda h: (h * 200).logsumexp(1),
        "prod": lambda h: h.prod(1),
    }


@pytest.mark.peers
@pytest.mark.parametrize("dynamo", [False, True], ids=["torchscript", "dynamo"])
def test_exported_functions_have_pytorchs_gradient_at_a_zero_row(dynamo, device, tmp_path):
    torch, cases = pytest.importorskip("torch"), torch_cases()

    class Functions(torch.nn.Module):
        def __init__(self):
            super().__init__()
            # The sum with the input is exact, and no exporter can drop the weight as all zeros.
            self.w = torch.nn.Parameter(torch.ones(len(cases), 4, 5))

        def forward(self, x):
            inputs = (x + self.w).unbind()
            return torch.cat([f(h).flatten() for f, h in zip(cases.values(), inputs, strict=True)])

    module, x = Functions().eval(), torch.from_numpy(ROWS - 1)
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(module, (x,), tmp_path / "m.onnx", output_names=["y"], dynamo=dynamo)
    y = module(x)
    mix = draws(2)(len(y))
    y.backward(torch.from_numpy(mix))
    got = gradient_of(load(tmp_path / "m.onnx", device), x.numpy(), mix)
    agree = np.isclose(got, module.w.grad.numpy(), 1e-4, 1e-4).all((1, 2))
    assert [name for name, agrees in zip(cases, agree, strict=True) if not agrees] == []
