"""An output of probabilities is not taken for logits, by a loss or by `replace_head`."""

import json

import numpy as np
import onnx
import pytest

import anydnn
from anydnn import SGD, Trainer, ops
from anydnn.images import labels_of
from tests.support.onnx_helpers import by_onnxruntime, ints, parse
from tests.support.train_helpers import (
    assert_saved_file_agrees,
    assert_weights,
    batch_of,
    cross_entropy,
    draws,
    load,
    perceptron,
    perceptron_gradients,
)

SHIFTED = "m = ReduceMax(z, last)  d = Sub(z, m)  e = Exp(d)  s = ReduceSum(e, last)"
SOFTMAXES = {
    "divided": f"{SHIFTED}  y = Div(e, s)",
    "reciprocal": f"{SHIFTED}  r = Reciprocal(s)  y = Mul(r, e)",
    "unshifted": "e = Exp(z)  s = ReduceSum(e, last)  y = Div(e, s)",
    "as JAX has it": """m = ReduceMax<keepdims = 0>(z, last)  n = Max(lowest, m)
        o = Reshape(n, column)  size = Shape<end = 1>(x)  shape = Concat<axis = 0>(size, classes)
        b = Expand(o, shape)  d = Sub(z, b)  e = Exp(d)  s = ReduceSum<keepdims = 0>(e, last)
        t = Reshape(s, column)  y = Div(e, t)""",
    "behind views": """u = Reshape(z, maps)  s = Softmax<axis = 1>(u)  f = Flatten(s)
        c = Cast<to = 11>(f)  i = Identity(c)  y = Cast<to = 1>(i)""",
    "transposed": "t = Transpose(z)  s = Softmax<axis = 0>(t)  y = Transpose(s)",
    "in a function": "y = local.normalise(z)",
    "from its logarithm": "l = LogSoftmax(z)  y = Exp(l)",
    "by log-sum-exp": "l = ReduceLogSumExp(z, last)  d = Sub(z, l)  y = Exp(d)",
    "LogSoftmax": "y = LogSoftmax(z)",
    "its logarithm": "s = Softmax(z)  y = Log(s)",
    "its logarithm spelled": f"{SHIFTED}  l = Log(s)  y = Sub(d, l)",
}
SIGMOIDS = {
    "divided": "n = Neg(z)  e = Exp(n)  s = Add(one, e)  y = Div(one, s)",
    "reciprocal": "n = Mul(z, minus)  e = Exp(n)  s = Add(e, one)  y = Reciprocal(s)",
    "as odds": "e = Exp(z)  s = Add(e, one)  y = Div(e, s)",
    "by tanh": "a = Mul(z, half)  t = Tanh(a)  s = Add(t, one)  y = Mul(s, half)",
    "behind views": "u = Reshape(z, maps)  s = Sigmoid(u)  y = Flatten(s)",
    "its logarithm": "n = Neg(z)  s = Softplus(n)  y = Neg(s)",
}
POOLED = """u = Reshape(z, maps)  s = Sigmoid(u)
    a = AveragePool<kernel_shape = [2, 2], pads = [0, 0, 1, 1], count_include_pad = 1>(s)
    y = Flatten(a)"""
CONSTANTS = {"last": ints(-1), "column": ints(-1, 1), "maps": ints(-1, 3, 1, 1), "classes": ints(3)}
CONSTANTS |= {"one": np.ones(1, "f"), "minus": np.array(-1, "f"), "half": np.array(0.5, "f")}
CONSTANTS |= {"lowest": np.array(-np.inf, "f")}
WEIGHTS = load(perceptron(), "reference").weights


def ending_in(end, **weights):
    graph = f"""g (float[N, 5] x) => (float[N, 3] y) {{
        p = MatMul(x, w1)  q = Add(p, b1)  h = Tanh(q)  z = Gemm<transB = 1>(h, w2, b2)  {end}
    }}
    <domain: "local", opset_import: ["" : 21]>
    normalise (x) => (y) {{ y = Softmax(x) }}"""
    used = {name: array for name, array in CONSTANTS.items() if name in end}
    return parse(graph, **WEIGHTS | weights, **used)


def scores(x, weights=WEIGHTS):
    return (
        np.tanh(x.astype(np.float64) @ weights["w1"] + weights["b1"]) @ weights["w2"].T
        + weights["b2"]
    )


@pytest.mark.parametrize("name", SOFTMAXES)
def test_a_softmax_is_applied_once(name, device):
    # Its probabilities underflow, so taking their logarithm afterwards would not do.
    start, batch = WEIGHTS | {"b2": np.array([0, 150, -20], "f")}, batch_of(6)
    model = load(ending_in(SOFTMAXES[name], **start), device)
    loss, grads = perceptron_gradients(start, *batch)
    assert float(Trainer(model, optimizer=SGD(1.0)).step(*batch)) == pytest.approx(loss, 1e-5)
    assert_weights({n: model.read(n) for n in start}, {n: start[n] - grads[n] for n in start}, 1e-4)


@pytest.mark.parametrize("name", SIGMOIDS)
def test_a_sigmoid_is_applied_once(name, device):
    (x, labels), model = batch_of(6), load(ending_in(SIGMOIDS[name]), device)
    targets, z = np.eye(3, dtype="f")[labels], scores(x)
    trainer = Trainer(model, "binary_cross_entropy")
    wanted = np.mean(np.logaddexp(0, z) - targets * z)
    assert float(trainer.step(x, targets)) == pytest.approx(wanted, 1e-5)
    assert trainer.weights == list(WEIGHTS)


def test_the_mean_of_two_softmaxes_has_the_loss_of_its_probabilities(each_device):
    end = "a = Softmax(z)  n = Neg(z)  b = Softmax(n)  s = Add(a, b)  y = Mul(s, half)"
    (x, labels), proto = batch_of(6), ending_in(end)
    wanted = -np.log(by_onnxruntime(proto, {"x": x})[0][range(len(x)), labels]).mean()
    loss = Trainer(load(proto, each_device)).step(x, labels)
    assert float(loss) == pytest.approx(wanted, 1e-5)


@pytest.mark.parametrize(
    "end", ["y = Relu(z)", "y = Tanh(z)", "s = Sigmoid(z)  y = Mul(z, s)", "a = Abs(z)  y = Neg(a)"]
)
def test_other_outputs_are_logits(end):
    (x, labels), proto = batch_of(6), ending_in(end)
    wanted = cross_entropy(by_onnxruntime(proto, {"x": x})[0], labels)
    assert float(Trainer(load(proto, "reference")).step(x, labels)) == pytest.approx(wanted, 1e-5)


@pytest.mark.parametrize(
    ("end", "loss", "message"),
    [
        ("a = Abs(z)  s = ReduceSum(a, last)  y = Div(a, s)", "cross_entropy", "cannot be found"),
        ("y = Softmax<axis = 0>(z)", "cross_entropy", "over axis 0"),
        (POOLED, "binary_cross_entropy", "no sigmoid's"),
        ("y = HardSigmoid(z)", "binary_cross_entropy", "no sigmoid's"),
        ("y = Softmax(z)", "binary_cross_entropy", "no sigmoid's"),
    ],
)
def test_probabilities_with_no_logits_are_refused(end, loss, message):
    x, labels = batch_of(6)
    targets = labels if loss == "cross_entropy" else np.eye(3, dtype="f")[labels]
    with pytest.raises(anydnn.ModelError, match=message):
        Trainer(load(ending_in(end), "reference"), loss).step(x, targets)


@pytest.mark.parametrize(
    "end",
    [
        lambda z: ops.exp(z) / ops.sum(ops.exp(z), -1, keepdims=True),
        lambda z: ops.softmax(z.T, 0).T.astype("float64"),
        lambda z: ops.log(ops.softmax(z)),
    ],
)
def test_a_network_may_spell_its_softmax(end, device):
    t, (x, labels) = anydnn.Topology(), batch_of(6)
    t.output("y", end(t.input("x", ("N", 5)) @ t.variable("w", WEIGHTS["w1"])))
    loss = Trainer(anydnn.Network(t, device=device)).step(x, labels)
    assert float(loss) == pytest.approx(cross_entropy(x @ WEIGHTS["w1"], labels), 1e-5)


@pytest.mark.parametrize("end", [*SOFTMAXES.values(), *SIGMOIDS.values()])
def test_a_head_is_replaced_behind_any_of_them(end, tmp_path):
    model, (x, labels) = load(ending_in(end), "reference"), batch_of(6)
    model.replace_head(8)
    assert model.outputs[0].shape == ("N", 8)
    assert_saved_file_agrees(model, tmp_path / "new.onnx", {"x": x})
    wanted = cross_entropy(scores(x, model.weights), labels + 5)
    assert float(Trainer(model).step(x, labels + 5)) == pytest.approx(wanted, 1e-5)


@pytest.mark.parametrize(
    "end",
    [
        "y = Tanh(z)",
        "s = Sigmoid(z)  y = Mul(z, s)",
        "y = LpNormalization(z)",
        "m = ReduceMean(z, last)  y = Sub(z, m)",
    ],
)
def test_features_are_no_head(end):
    with pytest.raises(anydnn.ModelError, match="add_head"):
        load(ending_in(end), "reference").replace_head(8)


@pytest.mark.parametrize("edit", ["replace_head", "add_head"])
def test_the_old_labels_go_with_the_old_head(edit, device, tmp_path):
    proto, names = perceptron(), ["cat", "dog", "eel"]
    notes = {"labels": json.dumps(names), "names": repr(dict(enumerate(names))), "author": "me"}
    onnx.helper.set_model_props(proto, notes | {"id2label": json.dumps(dict(enumerate(names)))})
    model = load(proto, device)
    with pytest.raises(anydnn.InputError):
        getattr(model, edit)(0)
    assert "labels" in model.metadata
    getattr(model, edit)(3)
    model.save(tmp_path / "new.onnx")
    assert load(tmp_path / "new.onnx", "reference").metadata == {"author": "me"}


def test_a_config_beside_the_source_does_not_name_a_new_head(tmp_path):
    onnx.save(perceptron(), tmp_path / "model.onnx")
    (tmp_path / "config.json").write_text(json.dumps({"id2label": dict(enumerate("abc"))}))
    model = load(tmp_path / "model.onnx", "reference")
    assert labels_of(model)[0] == ["a", "b", "c"]
    model.replace_head(3)
    assert labels_of(model)[0] == []


@pytest.mark.parametrize(
    "end",
    [
        "s = Softmax<axis = 1>(p)  y = Flatten(s)",
        "f = Flatten(p)  e = Exp(f)  t = ReduceSum(e, last)  y = Div(e, t)",
    ],
)
def test_a_softmax_straight_after_a_pooling_is_found(end):
    """As SqueezeNet ends."""
    graph = f"""g (float[n, 3, 6, 5] x) => (float[n, 3] y) {{
        c = Conv(x, w)  p = GlobalAveragePool(c)  {end}
    }}"""
    proto = parse(graph, w=draws()(3, 3, 1, 1, scale=9), last=np.array([1]))
    model, (x, labels) = load(proto, "reference"), batch_of(4, (3, 6, 5))
    expected = -np.log(model(x)[np.arange(4), labels]).mean()
    assert float(anydnn.Trainer(model).step(x, labels)) == pytest.approx(expected, 1e-5)
