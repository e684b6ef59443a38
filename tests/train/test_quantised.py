"""Adapters beside quantised weights."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import anydnn
from anydnn import SGD, Adam, Trainer
from tests.support import error, quantised_models
from tests.support.onnx_helpers import by_onnxruntime, one_node, parse
from tests.support.quantised_models import FORMS, SHAPES
from tests.support.train_helpers import batch_of, cross_entropy, draws, load

CASES = [
    *(("layers", form) for form in FORMS),
    ("convolutions", "dynamic"),
    ("convolutions", "static"),
]


def made(kind, form, folder):
    x, labels = batch_of(5, SHAPES[kind])
    proto = getattr(quantised_models, kind)()
    # Ranges from smaller samples, so that some activations saturate.
    return quantised_models.quantised(proto, form, folder / "model.onnx", x * 0.7), x, labels


def initializers(path):
    return {t.name: numpy_helper.to_array(t) for t in onnx.load(path).graph.initializer}


def stir(trainer):
    """New adapters are half zeros, which would hide the other half's gradients."""
    noise = draws(3)
    for name in trainer.weights:
        trainer.model.write(name, noise(*trainer.model.read(name).shape, scale=0.05))


def by_pytorch(path, x, labels, names):
    """The file's loss and gradients in float64. Codes are floats, whose rounding has slope 1."""
    import torch
    from torch.nn import functional

    def rounded(y):
        return y + (y.round() - y).detach()

    def along(p, y, axis):
        return p.reshape([-1 if n == axis % y.ndim else 1 for n in range(y.ndim)]) if p.ndim else p

    def quantise(y, scale, zero, low):
        codes = rounded(y / scale) + zero
        return torch.where(
            (codes < low) | (codes > low + 255), codes.detach().clamp(low, low + 255), codes
        )

    def dynamic(y):
        low, high = y.min().clamp(max=0).detach(), y.max().clamp(min=0).detach()
        scale = (high - low) / 255
        zero = (-low / scale).round()
        return quantise(y, scale, zero, 0), scale, zero

    def integers_to_float(a, b, a_scale, b_scale, a_zero, b_zero, bias=0):
        return (a - a_zero) @ (b - b_zero) * a_scale * b_scale + bias

    def wholly_fused(y, b, b_scale, *rest):
        a, a_scale, a_zero = dynamic(y)
        return integers_to_float(a, b, a_scale, b_scale, a_zero, *rest)

    def convolve(y, w, b=None, pads=(0, 0), strides=1, **_):
        return functional.conv2d(y, w, b, strides, pads[:2])

    def packed(node, y, options):
        """onnxruntime gives the matrix, as its product with the identity."""
        given = [np.eye(options["K"], dtype=np.float32), *(stored[n] for n in node.input[1:])]
        model, feed = one_node(f"com.microsoft.{node.op_type}", given, **options)
        return y @ torch.tensor(by_onnxruntime(model, feed)[0]).double()

    rules = {
        "MatMul": torch.matmul, "Add": torch.add, "Mul": torch.mul, "Tanh": torch.tanh,
        "Relu": torch.relu, "Conv": convolve, "DynamicQuantizeLinear": dynamic,
        "MatMulIntegerToFloat": integers_to_float, "DynamicQuantizeMatMul": wholly_fused,
        "Cast": lambda y, to: y,
        "Flatten": lambda y: y.flatten(1),
        "Reshape": lambda y, shape, **_: y.reshape(shape.long().tolist()),
        "Gemm": lambda y, w, b, transB: functional.linear(y, w, b),
        "MatMulInteger": lambda a, b, a_zero, b_zero: (a - a_zero) @ (b - b_zero),
        "ConvInteger": lambda a, b, a_zero, b_zero, **o: convolve(a - a_zero, b - b_zero, **o),
        "QuantizeLinear": lambda y, scale, zero: quantise(y, scale, zero, -128),
        "DequantizeLinear": lambda y, s, z, axis=1: (y - along(z, y, axis)) * along(s, y, axis),
    }  # fmt: skip
    stored = initializers(path)
    values = {n: torch.tensor(a.astype(np.float64)) for n, a in (stored | {"x": x}).items()}
    leaves = [values[name].requires_grad_() for name in names]
    for node in onnx.load(path).graph.node:
        options = {a.name: helper.get_attribute_value(a) for a in node.attribute}
        inputs = [values[name] for name in node.input if name]
        if node.op_type in ("MatMulNBits", "MatMulBnb4"):
            results = packed(node, inputs[0], options)
        else:
            results = rules[node.op_type](*inputs, **options)
        values.update(zip(node.output, results if len(node.output) > 1 else [results], strict=True))
    loss = functional.cross_entropy(values["y"], torch.tensor(labels))
    return loss.item(), [g.numpy() for g in torch.autograd.grad(loss, leaves)]


@pytest.mark.peers
@pytest.mark.parametrize(("kind", "form"), CASES)
def test_gradients_agree_with_float64_pytorch(kind, form, device, tmp_path):
    path, x, labels = made(kind, form, tmp_path)
    model = load(path, device)
    trainer = Trainer(model, optimizer=SGD(1.0), lora=4, lora_alpha=8)
    stir(trainer)
    model.save(path)
    start = model.weights
    loss, grads = by_pytorch(path, x, labels, trainer.weights)
    # float32 may round an activation to the code beside float64's.
    tolerance = 1e-5 if form in ("4 bits", "bitsandbytes") else 3e-3
    assert float(trainer.step(x, labels)) == pytest.approx(loss, tolerance)
    assert len(grads) == {"layers": 8, "convolutions": 6}[kind]
    for name, grad in zip(trainer.weights, grads, strict=True):
        assert grad.any() and error(start[name] - model.read(name), grad) < tolerance, name


@pytest.mark.parametrize(("kind", "form"), CASES)
def test_the_saved_model_keeps_its_weights_and_runs_in_onnxruntime(kind, form, device, tmp_path):
    (path, x, labels), tuned = made(kind, form, tmp_path), tmp_path / "tuned.onnx"
    model = load(path, device if form == "4 bits" else "reference")
    trainer = Trainer(model, optimizer=Adam(0.01), lora=2, lora_alpha=4)
    losses = [float(trainer.step(x, labels)) for _ in range(14)]
    assert losses[0] == pytest.approx(
        cross_entropy(by_onnxruntime(path, {"x": x})[0], labels), 0.02
    )
    assert losses[-1] < losses[0] / 2
    model.save(tuned)
    onnx.checker.check_model(tuned)
    before, after = initializers(path), initializers(tuned)
    assert all(np.array_equal(array, after[name]) for name, array in before.items())
    operators = {node.op_type for node in onnx.load(tuned).graph.node}
    assert form != "fused" or {"DynamicQuantizeMatMul", "MatMulIntegerToFloat"} <= operators
    (theirs,) = by_onnxruntime(tuned, {"x": x})
    assert error(model(x), theirs) < (1e-5 if form in ("4 bits", "bitsandbytes") else 0.02)
    assert trainer.evaluate([(x, labels)])["loss"] == pytest.approx(
        cross_entropy(theirs, labels), 0.05
    )


def test_a_saved_model_goes_on_learning_with_its_adapters(tmp_path):
    path, x, labels = made("layers", "4 bits", tmp_path)
    first = Trainer(load(path, "reference"), optimizer=SGD(0.1), lora=2, lora_alpha=6)
    first.step(x, labels)
    first.model.save(path)
    wanted = float(first.step(x, labels))
    for options in ({}, {"lora": 2, "lora_alpha": 6}):
        second = Trainer(load(path, "reference"), **options)
        assert (second.weights, float(second.step(x, labels))) == (first.weights, wanted)
    with pytest.raises(anydnn.InputError, match="has adapters with lora=2 and lora_alpha=6"):
        Trainer(load(path, "reference"), lora=4)


def test_patterns_choose_among_quantised_layers(tmp_path):
    path, *_ = made("layers", "dynamic", tmp_path)
    trainer = Trainer(load(path, "reference"), lora=2, trainable=["w2*", "b1"])
    assert trainer.weights == ["b1", "w2_quantized.lora_A", "w2_quantized.lora_B"]
    assert "they are quantised: 3 tensors" in trainer.summary


def test_without_adapters_the_message_says_what_to_do(tmp_path):
    with pytest.raises(anydnn.ModelError, match=r"is quantised\. Give lora=8"):
        Trainer(load(made("layers", "static", tmp_path)[0], "reference"))
    assert (
        "Give lora=8" in Trainer(load(made("layers", "4 bits", tmp_path)[0], "reference")).summary
    )
    with pytest.raises(anydnn.ModelError, match="Adapters fit the forms"):
        Trainer(load(made("convolutions", "operators", tmp_path)[0], "reference"), lora=2)


def test_gradients_pass_fused_attention(tmp_path):
    """It takes no adapter itself. Against the float model, rounding makes the difference."""
    graph = """g (float[N, 6, 96] x) => (float[N, 3] y) {
        p = MatMul(x, w1)  a = com.microsoft.Attention<num_heads = 2>(p, qkv, bias)
        f = Flatten(a)  y = MatMul(f, w2)
    }"""
    noise, (x, labels) = draws(), batch_of(5, (6, 96))
    sizes = {"w1": (96, 32), "qkv": (32, 96), "bias": (96,), "w2": (192, 3)}
    proto = parse(graph, **{name: noise(*s, scale=s[0] ** -0.5) for name, s in sizes.items()})
    proto.graph.value_info.append(helper.make_tensor_value_info("a", 1, ["N", 6, 32]))
    path, changes = quantised_models.quantised(proto, "dynamic", tmp_path / "m.onnx", None), []
    assert "QAttention" in {node.op_type for node in onnx.load(path).graph.node}
    for source in (path, proto):
        trainer = Trainer(load(source, "reference"), optimizer=SGD(1.0), lora=2, trainable="w1*")
        stir(trainer)
        start = trainer.model.read(trainer.weights[0])
        trainer.step(x, labels)
        changes.append(start - trainer.model.read(trainer.weights[0]))
    assert error(*changes) < 0.1


def test_the_command_takes_the_adapters_options(command, tmp_path):
    path, x, labels = made("layers", "4 bits", tmp_path)
    np.savez("data.npz", x=x, labels=labels % 3)
    adapters = "--lora 2 --lora-alpha 5 --lora-dropout 0.1 --memory-limit 0.5"
    line = f"train {path.name} data.npz -o tuned.onnx -d reference --keep-head --validation 0"
    assert command(f"{line} {adapters}")[0] == 0
    tuned = initializers("tuned.onnx")
    assert tuned["w1_Q4.lora_scale"] == 2.5 and tuned["w1_Q4.lora_B"].any()
