"""Which tensors learn, and what a Trainer says of those that do not."""

import numpy as np
import onnx
import pytest
from onnx import helper

import anydnn
from anydnn import SGD, Trainer
from tests.support.onnx_helpers import ints, parse
from tests.support.train_helpers import (
    assert_saved_file_agrees,
    assert_weights,
    batch_of,
    convnet,
    draws,
    load,
    perceptron,
    perceptron_gradients,
    with_constant_nodes,
)


@pytest.mark.parametrize("inlined", [None, ("w", "mean", "head")], ids=["all", "some"])
@pytest.mark.parametrize("edit", ["replace_head", "add_head"])
def test_every_layer_in_constant_nodes_learns_under_a_new_head(inlined, edit, device, tmp_path):
    model, twin = (
        load(with_constant_nodes(convnet(), inlined), device),
        load(convnet(), "reference"),
    )
    x, labels = batch_of(6, (3, 6, 5))
    start = twin.weights
    for subject in (model, twin):
        getattr(subject, edit)(4)
        Trainer(subject, optimizer=SGD(0.5)).step(x, labels)
    weights = {name.removesuffix("_new"): array for name, array in model.weights.items()}
    assert_weights(weights, twin.weights, 1e-4)
    assert all((weights[name] != start[name]).any() for name in ("w", "scale", "mean"))
    assert_saved_file_agrees(model, tmp_path / "tuned.onnx", {"x": x})


def subgraph(text, **weights):
    return parse(text, **weights).graph


def perceptron_within(place):
    """The first layer lies in a branch, a loop or a function, and its weights with it."""
    weights = load(perceptron(), "reference").weights
    inner = {name: weights.pop(name) for name in ("w1", "b1")}
    layer = "p = MatMul(x, w1)  r = Add(p, b1)"
    graph = """g (float[N, 5] x) => (float[N, 3] y) {{
        {}  h = Tanh(q)  y = Gemm<transB = 1>(h, w2, b2)
    }}"""
    if place == "function":
        call = graph.format("q = local.layer(x)")
        call += f'<domain: "local", opset_import: ["" : 21]> layer (x) => (r) {{ {layer} }}'
        proto = parse(call, **weights)
        constants = with_constant_nodes(parse("g () => () {}", **inner)).graph.node
        for node in constants:
            proto.functions[0].node.insert(0, node)
        return proto
    if place == "If":
        branch = f"b () => (float[N, 7] r) {{ {layer} }}"
        other = {name: -array for name, array in inner.items()}
        branches = {"then_branch": subgraph(branch, **inner)}
        branches["else_branch"] = with_constant_nodes(parse(branch, **other)).graph
        proto = parse(graph.format(""), **weights, yes=np.array(True))
        proto.graph.node.insert(0, helper.make_node("If", ["yes"], ["q"], **branches))
        return proto
    body = f"b (int64 i, bool go) => (bool on, float[N, 7] r) {{ on = Identity(go)  {layer} }}"
    extra = {"once": np.array(1), "first": ints(0)}
    proto = parse(graph.format("q = Squeeze(all, first)"), **weights, **extra)
    loop = helper.make_node("Loop", ["once", ""], ["all"], body=subgraph(body, **inner))
    proto.graph.node.insert(0, loop)
    return proto


@pytest.mark.parametrize("place", ["If", "Loop", "function"])
def test_weights_inside_subgraphs_learn(place, device, tmp_path):
    model, (x, labels) = load(perceptron_within(place), device), batch_of(6)
    start = load(perceptron(), "reference").weights
    Trainer(model, optimizer=SGD(1.0)).step(x, labels)
    grads = perceptron_gradients(start, x, labels)[1]
    twin = load(
        perceptron(**{name: (w - grads[name]).astype("f") for name, w in start.items()}),
        "reference",
    )
    np.testing.assert_allclose(model(x), twin(x), 1e-4, 1e-4)
    assert_saved_file_agrees(model, tmp_path / "tuned.onnx", {"x": x})


RATES = (1e4 ** -(np.arange(4) / 4)).astype("f")
ANGLES = np.arange(9, dtype="f")[:, None] * RATES
DISTANCES = np.abs(np.arange(9, dtype="f")[:, None] - np.arange(8, dtype="f"))
BUFFERS = {
    "cosines": ("Mul", np.cos(np.tile(ANGLES, 2))),
    "scaled sines": ("Mul", 1.2 * np.sin(np.tile(ANGLES, 2))),
    "sinusoids from position 2": (
        "Add",
        np.hstack([f(ANGLES + 2 * RATES) for f in (np.sin, np.cos)]),
    ),
    "distances": ("Add", -0.37 * DISTANCES),
    "a causal mask": ("Add", np.triu(np.full((9, 8), -np.inf, "f"), 1)),
    "a grid": ("Add", np.arange(8, dtype="f") + 0.5),
    "a window": ("Mul", np.hamming(8).astype("f")),
}


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("name", BUFFERS)
def test_formulas_are_told_from_noise_with_no_help_from_the_exporter(name, dtype):
    operator, buffer = BUFFERS[name]
    kind = dtype.removesuffix("32")
    graph = f"""g ({kind}[N, 9, 5] x) => ({kind}[N, 9, 8] y) {{
        p = MatMul(x, w)  h = Tanh(p)  y = {operator}(h, t)
    }}"""
    w, noise = draws()(5, 8).astype(dtype), draws()(*buffer.shape, scale=0.02)
    for tensor, learning in ((buffer, ["w"]), (noise, ["w", "t"]), (1 + noise, ["w", "t"])):
        assert (
            Trainer(load(parse(graph, w=w, t=tensor.astype(dtype)), "reference")).weights
            == learning
        )


def test_rotary_rates_stay_and_a_sine_layer_learns(device):
    graph = """g (float[N, 5] x, int64[1, N] positions) => (float[N, 4] y) {
        at = Cast<to = 1>(positions)  outer = MatMul(rates, at)  angles = Transpose(outer)
        c = Cos(angles)  p = MatMul(x, w)  s = Sin(p)  y = Mul(s, c)
    }"""
    model = load(parse(graph, rates=RATES[:, None], w=draws()(5, 4)), device)
    (x, labels), start = batch_of(6), model.weights
    trainer = Trainer(model)
    trainer.step({"x": x, "positions": np.arange(6)[None]}, labels)
    assert [name for name, w in model.weights.items() if (w != start[name]).any()] == ["w"]
    assert "rates of rotation: 1 tensor ('rates')" in trainer.summary


def test_a_number_added_after_a_pointwise_convolution_is_no_bias():
    graph = "g (float[N, 3, 4, 5] x) => (float[N, 2, 4, 5] y) { c = Conv(x, w)  y = Add(c, three) }"
    proto = parse(graph, w=draws()(2, 3, 1, 1), three=np.array([3], "f"))
    assert Trainer(load(proto, "reference")).weights == ["w"]


def quantised(path, form):
    from onnxruntime import quantization

    onnx.save(perceptron(), path)
    if form == "dynamic":
        quantization.quantize_dynamic(path, path, per_channel=True)
        return path

    class Samples(quantization.CalibrationDataReader):
        feeds = iter([{"x": batch_of(20)[0]}])

        def get_next(self):
            return next(self.feeds, None)

    quantization.quantize_static(path, path, Samples(), per_channel=True)
    return path


def test_a_quantised_model_says_that_only_a_new_head_learns(device, tmp_path):
    model, (x, labels) = load(quantised(tmp_path / "m.onnx", "static"), device), batch_of(6)
    with pytest.raises(anydnn.ModelError, match="because it is quantised"):
        Trainer(model)
    model.replace_head(4)
    trainer = Trainer(model, optimizer=SGD(0.5))
    assert "Learning: 2 tensors with 32 numbers" in trainer.summary
    assert "Only the new head can learn" in trainer.summary
    assert float(trainer.step(x, labels)) > float(trainer.step(x, labels))
    assert_saved_file_agrees(model, tmp_path / "tuned.onnx", {"x": x}, 0.05)


def test_scales_and_what_lies_before_a_quantiser_do_not_learn(tmp_path):
    trainer = Trainer(load(quantised(tmp_path / "m.onnx", "dynamic"), "reference"))
    assert trainer.weights == ["b2"]
    assert "they are quantised: 2 tensors" in trainer.summary
    assert "quantisers after them: 1 tensor ('b1')" in trainer.summary
