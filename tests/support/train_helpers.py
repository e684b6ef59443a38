"""Small models to train, and gradients and losses that share no code with the product."""

import numpy as np
import onnx

import anydnn
from tests.support.onnx_helpers import by_onnxruntime, parse


def draws(seed=0):
    random = np.random.default_rng(seed)
    return lambda *shape, scale=1.0: (scale * random.standard_normal(shape)).astype(np.float32)


def perceptron(batch="N", end="Identity(z)", **weights):
    noise = draws()
    weights = {
        "w1": noise(5, 7, scale=0.5),
        "b1": noise(7),
        "w2": noise(3, 7),
        "b2": noise(3),
    } | weights
    graph = f"""g (float[{batch}, 5] x) => (float[{batch}, 3] y) {{
        p = MatMul(x, w1)  q = Add(p, b1)  h = Tanh(q)
        z = Gemm<transB = 1>(h, w2, b2)  y = {end}
    }}"""
    return parse(graph, **weights)


def convnet(batch="N", activation="Relu"):
    noise = draws(1)
    graph = f"""g (float[{batch}, 3, 6, 5] x) => (float[{batch}, 3] y) {{
        c = Conv<pads = [1, 1, 1, 1]>(x, w)
        n = BatchNormalization<momentum = 0.8>(c, scale, shift, mean, variance)
        r = {activation}(n)  p = GlobalAveragePool(r)  f = Flatten(p)
        y = Gemm<transB = 1>(f, head, bias)
    }}"""
    norm = {name: noise(4) for name in ("scale", "shift", "mean")} | {"variance": 1 + noise(4) ** 2}
    return parse(graph, w=noise(4, 3, 3, 3, scale=0.3), head=noise(3, 4), bias=noise(3), **norm)


def batch_of(size, shape=(5,), seed=0):
    return draws(100 + seed)(size, *shape), np.random.default_rng(seed).integers(3, size=size)


def load(proto, device, **options):
    return anydnn.load(proto, device=device, **options)


def cross_entropy(logits, labels):
    logits = logits.astype(np.float64)
    surprise = np.logaddexp.reduce(logits, -1, keepdims=True) - logits
    return np.take_along_axis(surprise, np.maximum(labels, 0)[..., None], -1)[labels >= 0].mean()


def perceptron_gradients(weights, x, labels):
    """Backpropagation by hand, in float64. It gives the loss too."""
    w = {name: array.astype(np.float64) for name, array in weights.items()}
    h = np.tanh(x @ w["w1"] + w["b1"])
    z = h @ w["w2"].T + w["b2"]
    dz = (np.exp(z - np.logaddexp.reduce(z, 1, keepdims=True)) - np.eye(3)[labels]) / len(x)
    dq = dz @ w["w2"] * (1 - h * h)
    return cross_entropy(z, labels), {
        "w1": x.T @ dq,
        "b1": dq.sum(0),
        "w2": dz.T @ h,
        "b2": dz.sum(0),
    }


def assert_weights(actual, expected, tolerance=1e-5):
    assert actual.keys() == expected.keys()
    for name, array in expected.items():
        np.testing.assert_allclose(actual[name], array, tolerance, tolerance, err_msg=name)


def assert_saved_file_agrees(model, path, feed, tolerance=1e-5):
    model.save(path)
    onnx.checker.check_model(path, full_check=True)
    for ours, theirs in zip(model.run(feed).values(), by_onnxruntime(path, feed), strict=True):
        np.testing.assert_allclose(ours, theirs, tolerance, tolerance)


def with_constant_nodes(proto, names=None):
    """These initializers, or all, become Constant nodes, as Paddle's exporter has them."""
    for tensor in list(proto.graph.initializer):
        if names is None or tensor.name in names:
            node = onnx.helper.make_node("Constant", [], [tensor.name], value=tensor)
            proto.graph.node.insert(0, node)
            proto.graph.initializer.remove(tensor)
    return proto
