"""A detector and a stacked LSTM made of clDNN's primitives: run, trained and exported."""

import numpy as np
import pytest

import anydnn
from anydnn import ops
from tests.support import cldnn_formulas as formulas, convolve, error, noise
from tests.support.cldnn_formulas import channels
from tests.support.export_helpers import Exported

CLASSES, VARIANCES = 5, [0.1, 0.1, 0.2, 0.2]
SIZES = [(8, 16), (16, 28)]  # each level's least and greatest prior
DECODING = {
    "num_classes": CLASSES,
    "keep_top_k": 20,
    "code_type": "center_size",
    "nms_threshold": 0.45,
    "top_k": 50,
    "confidence_threshold": 0.3,
}


def detector():
    t = anydnn.Topology()

    def convolved(name, x, features, stride=1):
        weights = t.variable(name, shape=(features, x.shape[1], 3, 3), filler="xavier")
        bias = t.variable(f"{name} bias", shape=(1, features, 1, 1), filler="xavier")
        return ops.convolution(x, weights, bias, stride, padding=1)

    def by_prior(x):
        return ops.flatten(ops.permute(x, (0, 2, 3, 1)), 1)

    image = t.input("image", ("batch", 3, "height", "width"), "uint8", format="byxf")
    x = ops.reorder(image, mean=[104, 117, 123]) / 64
    x = ops.pooling(ops.activation(convolved("stem", x, 8), "relu"), "max", 2, ceil_mode=True)
    fine = ops.activation(convolved("fine", x, 12, 2), "relu_negative_slope", 0.1)
    coarse = ops.relu(convolved("coarse", fine, 16, 2))
    levels = [ops.normalize(fine, 10, across_spatial=False), coarse]
    locations, confidences, priors = [], [], []
    for n, (level, sizes) in enumerate(zip(levels, SIZES, strict=True)):
        locations.append(by_prior(convolved(f"locations {n}", level, 4 * 4)))
        confidences.append(by_prior(convolved(f"confidences {n}", level, 4 * CLASSES)))
        priors.append(ops.prior_box(level, image.shape[2:], *sizes, [2], variances=VARIANCES))
    scores = ops.reshape(ops.concatenation(confidences, 1), (0, -1, CLASSES), zero_keeps=True)
    operands = ops.concatenation(locations, 1), ops.softmax(scores), ops.concatenation(priors, 2)
    t.output("detections", ops.detection_output(*operands, **DECODING))
    return t


def detections(image, read):
    def convolved(name, x, stride=1):
        return convolve(x, read(name), [stride] * 2, [(1, 1)] * 2, [1, 1], 1) + read(f"{name} bias")

    x = np.maximum(convolved("stem", (image - channels([104, 117, 123])) / 64), 0)
    x = formulas.pooling(x, "max", (2, 2), (2, 2), (0, 0), [(n + 1) // 2 for n in x.shape[2:]])
    fine = np.maximum(fine := convolved("fine", x, 2), 0.1 * fine)
    levels = [
        10 * fine / np.linalg.norm(fine, axis=1, keepdims=True),
        convolved("coarse", fine, 2).clip(0),
    ]
    locations, confidences = (
        np.hstack(
            [
                np.moveaxis(convolved(f"{head} {n}", level), 1, 3).reshape(len(image), -1)
                for n, level in enumerate(levels)
            ]
        )
        for head in ("locations", "confidences")
    )
    priors = []
    for level, (small, large) in zip(levels, SIZES, strict=True):
        side, wide, narrow = (small * large) ** 0.5, small * 2**0.5, small / 2**0.5
        boxes = [(small, small), (side, side), (wide, narrow), (narrow, wide)]
        priors.append(formulas.prior_box(level.shape[2:], image.shape[2:], boxes, VARIANCES))
    scores = formulas.softmax(confidences.reshape(len(image), -1, CLASSES), 2)
    return formulas.detection_output(locations, scores, np.concatenate(priors, 2), **DECODING)


def test_a_single_shot_detector(device, tmp_path):
    network = anydnn.Network(detector(), device=device)
    elsewhere = Exported(tmp_path / "model.onnx", network)
    for shape in [(2, 3, 38, 45), (3, 3, 50, 33), (1, 3, 29, 41)]:
        image = np.random.default_rng(shape).integers(0, 256, shape, np.uint8)
        wanted = detections(image, network.read)
        assert len(set(wanted[:, 1])) > 2
        for run in (network.run, elsewhere):
            np.testing.assert_allclose(run({"image": image})["detections"], wanted, atol=2e-5)
    assert network.stats.host_nodes == 0


FEATURES, UNITS = 6, 10


def stacked_lstm():
    t = anydnn.Topology()
    x, lengths = t.input("x", ("batch", "time", FEATURES)), t.input("lengths", ("batch",), "int32")
    for layer in range(2):
        shapes = {"W": (4 * UNITS, x.shape[2]), "R": (4 * UNITS, UNITS), "B": (4 * UNITS,)}
        parameters = [
            t.variable(f"{kind}{layer}", noise(2, *shape, seed=[layer, len(shape)]) * 0.3)
            for kind, shape in shapes.items()
        ]
        result = ops.lstm(x, *parameters, lengths=lengths, gate_order="ifzo", name=f"lstm{layer}")
        x = ops.flatten(result.sequence, 2)
    t.output("sequence", x)
    t.output("hidden", result.hidden)
    t.output("cell", result.cell)
    return t


def lstm_results(feed, read):
    x = feed["x"].astype(float)
    for layer in range(2):
        parameters = (read(f"{kind}{layer}") for kind in "WRB")
        x, hidden, cell = formulas.lstm(x, *parameters, lengths=feed["lengths"], order="ifzo")
        x = x.reshape(*x.shape[:2], -1)
    return {"sequence": x, "hidden": hidden, "cell": cell}


def sentences(*lengths):
    return {"x": noise(len(lengths), max(lengths), FEATURES), "lengths": np.int32(lengths)}


def test_a_two_layer_bidirectional_lstm(device, tmp_path):
    network = anydnn.Network(stacked_lstm(), device=device)
    elsewhere = Exported(tmp_path / "model.onnx", network)
    assert elsewhere.types.count("LSTM") == 2
    assert "Loop" not in elsewhere.types
    for feed in [sentences(7, 3, 5), sentences(12, 12), sentences(1), sentences(4, 0, 2, 9)]:
        wanted = lstm_results(feed, network.read)
        for run in (network.run, elsewhere):
            assert max(error(got, wanted[name]) for name, got in run(feed).items()) <= 1e-5
    assert network.stats.compilations == 2
    with pytest.raises(anydnn.InputError, match=r"lstm[01].*exceeds the time axis"):
        network.run(sentences(4, 2) | {"lengths": np.int32([5, 2])})


def test_the_lstm_learns_and_its_export_has_learned_too(tmp_path):
    network, feed = anydnn.Network(stacked_lstm(), device="reference"), sentences(5, 5, 5)
    target = np.full((3, 5, 2 * UNITS), 0.5, np.float32)
    trainer = anydnn.Trainer(network, loss="mse", optimizer=anydnn.Adam(0.05))
    losses = [float(trainer.step(feed, target)) for _ in range(12)]
    got = Exported(tmp_path / "model.onnx", network)(feed)["sequence"]
    assert np.mean((got - target) ** 2) < losses[0] / 10
    assert error(got, lstm_results(feed, network.read)["sequence"]) <= 1e-5


@pytest.mark.peers
def test_the_lstm_and_its_gradients_equal_pytorch(device):
    import torch

    topology, feed = stacked_lstm(), sentences(6, 6, 6)
    module = torch.nn.LSTM(FEATURES, UNITS, 2, batch_first=True, bidirectional=True)
    for name, parameter in module.named_parameters():
        kind = {"weight_ih": "W", "weight_hh": "R", "bias_ih": "B"}.get(name.split("_l")[0])
        own = topology.variables[f"{kind or 'B'}{name.split('_l')[1][0]}"][1]
        parameter.data = torch.tensor(own[int("reverse" in name)]) * bool(kind)
    x = torch.tensor(feed["x"], requires_grad=True)
    (wanted := module(x)[0]).square().sum().backward()

    def loss(outputs, targets):
        return ops.sum(outputs["sequence"] ** 2)

    network = anydnn.Network(topology, device=device)
    assert error(network.run(feed)["sequence"], wanted.detach()) <= 1e-5
    anydnn.Trainer(network, loss=loss, optimizer=anydnn.SGD(1)).step(feed, np.zeros(3))
    step = topology.variables["R0"][1] - network.read("R0")
    assert (
        error(step, torch.stack([module.weight_hh_l0.grad, module.weight_hh_l0_reverse.grad]))
        <= 1e-5
    )
