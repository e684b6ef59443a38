"""Each form of target, and each head, from Python and from the command, against PyTorch."""

import json

import numpy as np
import onnx
import pytest

import anydnn
from tests.support.onnx_helpers import by_onnxruntime
from tests.support.train_helpers import draws

pytestmark = pytest.mark.peers

COUNT, RATE, STEPS = 6, 0.1, 3
X = draws(5)(COUNT, 3, 4, 4)
CLASSES = np.array([0, 3, 1, 2, 3, 0])
NAMES = np.array(["ant", "bee", "cat", "dog"])
MASKS = np.random.default_rng(0).choice(np.array([0, 1, 2, 3, 255], np.uint8), (COUNT, 8, 8))
SHARES = np.random.default_rng(0).dirichlet(np.ones(4), COUNT).astype("f")
FLAGS = (draws(6)(COUNT, 4) > 0).astype(np.int64)
NUMBERS = draws(7)(COUNT, 4)


def exported(*, by_pixel, end=None, outputs=4, side=8):
    """The module gives logits, in float64. The file may have an activation after them."""
    import torch
    from torch import nn

    torch.manual_seed(0)
    first = nn.Conv2d(3, 5, 3, padding=1)
    pixels = [nn.Conv2d(5, outputs, 1), nn.Upsample(side, mode="bilinear")]
    whole = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(5, outputs)]
    module = nn.Sequential(first, nn.Tanh(), *(pixels if by_pixel else whole))
    ends = {"softmax": [nn.Softmax(1)], "sigmoid": [nn.Sigmoid()], None: []}
    options = {"input_names": ["x"], "dynamic_axes": {"x": {0: "n"}}, "dynamo": False}
    torch.onnx.export(nn.Sequential(*module, *ends[end]), (torch.tensor(X),), "m.onnx", **options)
    return module.double()


def by_pytorch(module, loss, targets, **options):
    """The losses of a few steps of SGD, and the outputs after them."""
    import torch

    name = loss.replace("mse", "mse_loss").replace("binary_cross_entropy", "{0}_with_logits")
    function = getattr(torch.nn.functional, name.format(loss))
    is_numbered = loss == "cross_entropy" and targets.dtype.kind in "iu"
    x, y = torch.tensor(X).double(), torch.tensor(targets.astype(int if is_numbered else float))
    optimizer, losses = torch.optim.SGD(module.parameters(), RATE, 0.9), []
    for _ in range(STEPS):
        optimizer.zero_grad()
        losses.append(function(module(x), y, **options))
        losses[-1].backward()
        optimizer.step()
    return [value.item() for value in losses], module(x).detach().numpy()


def activated(logits, end):
    exps = np.exp(logits)
    return {"softmax": exps / exps.sum(1, keepdims=True), "sigmoid": exps / (1 + exps)}.get(
        end, logits
    )


def by_command(command, targets, options=""):
    np.savez("data.npz", x=X, labels=targets)
    status, printed, errors = command(
        f"train m.onnx data.npz -o tuned.onnx --optimizer sgd --lr {RATE} --schedule constant "
        f"--epochs {STEPS} --validation 0 --json {options}"
    )
    assert status == 0, errors
    onnx.checker.check_model("tuned.onnx", full_check=True)
    losses = [row["loss"] for row in json.loads(printed)["history"]]
    return losses, by_onnxruntime("tuned.onnx", {"x": X})[0]


def assert_close(ours, theirs):
    for own, other in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(own, other, 2e-5, 2e-6)


@pytest.mark.parametrize(
    ("loss", "end", "targets", "theirs"),
    [
        ("cross_entropy", None, NAMES[CLASSES], CLASSES),
        ("cross_entropy", None, np.eye(4, dtype=np.uint8)[CLASSES], CLASSES),
        ("cross_entropy", "softmax", SHARES, SHARES),
        ("binary_cross_entropy", "sigmoid", FLAGS, FLAGS),
        ("mse", None, NUMBERS, NUMBERS),
        ("cross_entropy", None, MASKS, MASKS),
        ("cross_entropy", "softmax", MASKS, MASKS),
        ("cross_entropy", None, MASKS[:, :4, :4], MASKS[:, :4, :4]),
    ],
    ids=["names", "one-hot", "shares", "flags", "numbers", "masks", "softmax", "as many as pixels"],
)
def test_steps_follow_pytorch(command, device, loss, end, targets, theirs):
    by_pixel = targets.ndim == 3
    module = exported(by_pixel=by_pixel, end=end, side=targets.shape[-1])
    losses, logits = by_pytorch(module, loss, theirs, **{"ignore_index": 255} if by_pixel else {})
    expected = losses, activated(logits, end)
    assert_close(by_command(command, targets), expected)

    model = anydnn.load("m.onnx", device=device)
    model.metadata["labels"] = json.dumps(NAMES.tolist())
    own = anydnn.CrossEntropy(axis=1, ignored=255) if by_pixel else loss
    trainer = anydnn.Trainer(model, own, anydnn.SGD(RATE, 0.9))
    assert_close(([float(trainer.step(X, targets)) for _ in range(STEPS)], model(X)), expected)
    if by_pixel:
        right = (logits.argmax(1) == targets)[targets != 255].mean()
        assert trainer.evaluate([(X, targets)])["accuracy"] == pytest.approx(right)


@pytest.mark.parametrize(
    ("loss", "targets"),
    [
        ("mse", (NUMBERS[:, :2] * (1e4, 0.1) + (3e5, -1)).astype("f")),
        ("binary_cross_entropy", FLAGS),
        ("cross_entropy", MASKS),
    ],
    ids=["numbers", "flags", "masks"],
)
def test_a_new_head_follows_pytorch(command, loss, targets):
    """Numbers are learned in units of their deviation, and saved in their own."""
    import torch

    by_pixel, outputs = targets.ndim == 3, 2 if loss == "mse" else 4
    module = exported(by_pixel=by_pixel, outputs=outputs)
    exported(by_pixel=by_pixel, end=None if by_pixel else "softmax", outputs=7)
    model = anydnn.load("m.onnx", device="reference")
    model.replace_head(outputs, linear=not by_pixel)
    weight, bias = sorted(
        (model.read(n) for n in model.edition.fresh_weights), key=lambda x: -x.ndim
    )
    start = {"weight": torch.tensor(weight if by_pixel else weight.T), "bias": torch.tensor(bias)}
    module[2 if by_pixel else -1].load_state_dict(start)
    exact = targets.astype(np.float64)
    mean, std = (exact.mean(0), exact.std(0)) if loss == "mse" else (0, 1)
    scaled = targets if by_pixel else (targets - mean) / std
    losses, logits = by_pytorch(module, loss, scaled, **{"ignore_index": 255} if by_pixel else {})
    assert_close(by_command(command, targets), (losses, logits * std + mean))
