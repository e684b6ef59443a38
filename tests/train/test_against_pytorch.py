"""Pretrained models' gradients and losses, and the optimisers, against PyTorch in float64."""

import copy
from itertools import cycle, islice

import numpy as np
import onnx
import pytest
from safetensors.numpy import load_file

import anydnn
from anydnn import ops
from tests.support import error, noise
from tests.support.train_helpers import with_constant_nodes

TOKENS = np.random.default_rng(0).integers(1000, 30000, (2, 12))
TOLERANCE = 1e-3
# Of its layer's spread: a ReLU's input that float32's rounding may put on either side of zero.
TIE = 5e-7


def crops(count, side):
    """Parts of scikit-image's photos, as an ImageNet classifier takes them."""
    from PIL import Image
    from skimage import data

    random, parts = np.random.default_rng(0), []
    for photo in islice(cycle([data.chelsea, data.coffee, data.astronaut, data.rocket]), count):
        left, top = random.integers(0, 44, 2)
        box = (left, top, left + 256, top + 256)
        parts.append(Image.fromarray(photo()).resize((side, side), box=box))
    pixels = (np.stack(parts) / 255 - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)
    return np.ascontiguousarray(pixels.transpose(0, 3, 1, 2), np.float32)


def resnet18(path, *, folded):
    import torch

    from benchmarks.resnet import export, pretrained_resnet18

    module = pretrained_resnet18().eval()
    layers = [m for m in module.modules() if isinstance(m, torch.nn.Conv2d | torch.nn.BatchNorm2d)]
    for convolution, norm in zip(layers[::2], layers[1::2], strict=True) if folded else ():
        fused = torch.nn.utils.fuse_conv_bn_eval(convolution, norm).requires_grad_()
        convolution.weight, convolution.bias = fused.weight, fused.bias
        norm.weight = norm.bias = None
        norm.__class__ = torch.nn.Identity
    # Under ImageNet's head these steps overshoot, and rounding decides even PyTorch's losses.
    # So a new head learns which photo a crop is from. Without batch norm it must start smaller.
    torch.manual_seed(0)
    module.fc = torch.nn.Linear(module.fc.in_features, 4)
    module.fc.weight.data /= 4 if folded else 1
    export(module, path, 96)
    return module.train(), crops(8, 96), np.arange(8) % 4


def transformer(path, kind, repository, x, targets, **options):
    import torch
    import transformers

    class FirstOutput(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = getattr(transformers, kind).from_pretrained(
                repository, attn_implementation="eager", **options
            )

        def forward(self, x):
            return self.inner(x)[0]

    module = FirstOutput().eval()
    # Optimising would rename the weights that it transposes.
    torch.onnx.export(module, (torch.from_numpy(x),), path, optimize=False, verbose=False)
    return module, x, targets


MODELS = {
    "resnet18": lambda path: resnet18(path, folded=False),
    "folded resnet18": lambda path: resnet18(path, folded=True),
    "vit": lambda path: transformer(
        path,
        "ViTForImageClassification",
        "google/vit-base-patch16-224",
        noise(2, 3, 224, 224),
        np.array([3, 700]),
    ),
    "minilm": lambda path: transformer(
        path,
        "BertModel",
        "sentence-transformers/all-MiniLM-L6-v2",
        TOKENS,
        TOKENS % 3,
        add_pooling_layer=False,
    ),
    "distilgpt2": lambda path: transformer(
        path,
        "GPT2LMHeadModel",
        "distilbert/distilgpt2",
        TOKENS,
        np.roll(TOKENS, -1, 1),
        use_cache=False,
    ),
}
LARGE = ("vit", "distilgpt2")


def by_pytorch(module, x, labels, dtype, steps):
    """The first step's gradients by name, and each step's loss."""
    import torch

    module = copy.deepcopy(module).to(getattr(torch, dtype))
    x = torch.from_numpy(x.astype(dtype) if x.dtype.kind == "f" else x)
    optimizer, losses, gradients = torch.optim.SGD(module.parameters(), 1e-4), [], None
    for _ in range(steps):
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(
            module(x).flatten(0, -2), torch.from_numpy(labels).flatten()
        )
        loss.backward()
        gradients = gradients or {
            name: p.grad.numpy().copy() for name, p in module.named_parameters()
        }
        optimizer.step()
        losses.append(loss.item())
    aliases = dict(module.named_parameters(remove_duplicate=False))
    first_names = {p: name for name, p in module.named_parameters()}
    return gradients, losses, {name: first_names[p] for name, p in aliases.items()}


def with_ties_as_in(found, exact, module, x, labels):
    """The exact gradients, with each tied ReLU on the side that is nearer to `found`."""
    import torch

    class Gates(torch.overrides.TorchFunctionMode):
        def __init__(self, flipped=None):
            self.flipped, self.ties, self.count = flipped, [], 0

        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function is not torch.Tensor.relu_:
                return function(*args, **kwargs or {})
            z, self.count = args[0].detach(), self.count + 1
            self.ties += [(self.count, *at.tolist()) for at in (z.abs() < TIE * z.std()).nonzero()]
            is_open = z > 0
            if self.flipped and self.flipped[0] == self.count:
                is_open[self.flipped[1:]] ^= True
            return args[0] * is_open

    def gradients_under(gates):
        with gates:
            return joined(by_pytorch(module, x, labels, "float64", 1)[0])

    gradients_under(survey := Gates())
    nearest = exact
    for tie in survey.ties:
        flipped = nearest + gradients_under(Gates(tie)) - exact
        nearest = min(nearest, flipped, key=lambda side: error(found, side))
    return nearest


def strayed(losses, exact):
    return np.abs(np.divide(losses, exact) - 1).max()


def joined(gradients):
    return np.concatenate([gradients[name] for name in sorted(gradients)], None)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=pytest.mark.large if name in LARGE else pytest.mark.peers)
        for name in MODELS
    ],
)
def test_gradients_and_ten_steps(name, device, tmp_path):
    module, x, labels = MODELS[name](tmp_path / "model.onnx")
    exact, losses, first_names = by_pytorch(module, x, labels, "float64", 10)
    rounded, rounded_losses, _ = by_pytorch(module, x, labels, "float32", 10)
    their_error, moved = error(joined(rounded), joined(exact)), strayed(losses[-1], losses[0])
    print(f"PyTorch: gradients {their_error:.1e}, losses {strayed(rounded_losses, losses):.1e}")
    print(f"the loss goes from {losses[0]:.4f} to {losses[-1]:.4f}")
    assert strayed(rounded_losses, losses) <= TOLERANCE, "the input is ill-conditioned"
    assert moved > 10 * TOLERANCE, "steps that change nothing would nearly pass"

    # After one step, the momentum is the gradient.
    model = anydnn.load(tmp_path / "model.onnx", device=device)
    probe = anydnn.Trainer(model, optimizer=anydnn.SGD(0.0, momentum=0.9), dropout=False)
    probe.step(x, labels)
    probe.save(tmp_path / "run.safetensors")
    state = load_file(tmp_path / "run.safetensors")
    gradients = {
        first_names[weight]: state[f"trainer/momentum/{weight}"] for weight in probe.weights
    }
    assert gradients.keys() == exact.keys()
    found = joined(gradients)
    our_error = error(found, with_ties_as_in(found, joined(exact), module, x, labels))

    trainer = anydnn.Trainer(model, optimizer=anydnn.SGD(1e-4), dropout=False)
    our_losses = [float(trainer.step(x, labels)) for _ in losses]
    print(f"anydnn: gradients {our_error:.1e}, losses {strayed(our_losses, losses):.1e}")
    assert our_error <= TOLERANCE
    assert strayed(our_losses, losses) <= TOLERANCE


@pytest.mark.peers
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SGD", {"momentum": 0.9, "weight_decay": 0.1}),
        ("Adam", {}),
        ("Adam", {"weight_decay": 0.1}),
        ("AdamW", {}),
    ],
    ids=str,
)
def test_optimizers_on_identical_gradients(name, options, device):
    import torch

    t, start = anydnn.Topology(), noise(300)
    t.output("y", t.variable("w", start) * t.input("gradient", (300,)))
    network, theirs = anydnn.Network(t, device=device), torch.tensor(start, dtype=torch.float64)
    trainer = anydnn.Trainer(
        network, lambda outputs, _: ops.sum(outputs["y"]), getattr(anydnn, name)(0.01, **options)
    )
    optimizer = getattr(torch.optim, name)([theirs], 0.01, **options)
    for step in range(50):
        gradient = noise(300, seed=step) * np.logspace(-10, 1, 300, dtype="f")
        trainer.step(gradient)
        theirs.grad = torch.tensor(gradient, dtype=torch.float64)
        optimizer.step()
    assert error(network.read("w") - start, theirs.numpy() - start) < 1e-5


ARCHITECTURES = (
    *("llama", "qwen2", "gemma", "gpt2", "bloom", "bert", "t5", "whisper", "vit", "swin"),
    *("resnet", "convnext", "mobilenet", "lstm", "gru", "tutorial", "filters"),
)
QUICK = ("llama-dynamo-fixed", "filters-dynamo-fixed", "llama-script-free", "tutorial-script-fixed")
EXPORTS = [
    f"{name}-{exporter}-{sizes}"
    for name in ARCHITECTURES
    for exporter in ("dynamo", "script")
    for sizes in ("fixed", "free")
]


def assert_parameters_learn(model, parameters):
    """Exporters rename, transpose, slice and fold parameters, but their random values stay."""
    learning = anydnn.Trainer(model).weights
    values = np.concatenate(list(parameters.values()), None)
    values = np.setdiff1d([values, values + 1], [0, 1])  # Gemma's gains are stored less 1.
    wanted = {name for name, x in model.weights.items() if np.isin(x, values).mean() > 0.3}
    if has_batch_norm := any("normalization" in name for name in parameters):
        wanted |= {n for s in model.body.steps if s.operator == "Conv" for n in s.inputs[1:]}
    # A tied matrix that is stored twice learns through one of its names.
    tied = [model.weights[name].T for name in learning]
    copies = {n for n in wanted if any(np.array_equal(model.weights[n], x) for x in tied)}
    assert set(learning) <= wanted
    assert wanted - set(learning) <= copies
    learned = np.concatenate(tied, None)
    for name, x in parameters.items():
        is_folded = has_batch_norm and "classifier" not in name
        assert is_folded or np.isin([x, x + 1], learned).any(), name


@pytest.mark.parametrize(
    "export",
    [
        pytest.param(x, marks=pytest.mark.peers if x in QUICK else pytest.mark.large)
        for x in EXPORTS
    ],
)
def test_what_pytorch_calls_parameters_learns_and_nothing_else(export, device, tmp_path):
    from tests.support.train_architectures import exported

    (name, exporter, sizes), path = export.split("-"), tmp_path / "model.onnx"
    parameters, inputs = exported(name, path, dynamo=exporter == "dynamo", free=sizes == "free")
    model, bare = anydnn.load(path, device=device), with_constant_nodes(onnx.load(path))
    bare.graph.ClearField("metadata_props")
    bare.ClearField("producer_name")
    assert_parameters_learn(anydnn.load(bare, device=device), parameters)
    assert_parameters_learn(model, parameters)
    if export in QUICK:
        feed, start = dict(zip("xy", inputs, strict=False)), model.weights
        trainer = anydnn.Trainer(model, optimizer=anydnn.AdamW(0.01))
        trainer.step(feed, np.ones(model(*inputs).shape[:-1], np.int64))
        moved = {name for name, x in model.weights.items() if (x != start[name]).any()}
        assert moved == set(trainer.weights)
