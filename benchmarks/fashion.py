"""Accuracy on Fashion-MNIST: a network from scratch, and ResNet-18 fine-tuned beside PyTorch.

python -m benchmarks.fashion /usr/share/datasets/fashion-mnist [--weights FOLDER]
"""

import argparse
import gzip
import math
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

import anydnn
from anydnn import ops
from anydnn.images import Preprocessing, preprocessing_of
from anydnn.runtime import Device, select_device
from anydnn.train import schedules
from anydnn.train.tasks.data import Loader, in_batches, split
from anydnn.train.tasks.images import ImageSamples
from benchmarks.report import Report

Dataset = tuple[np.ndarray, np.ndarray]

TUNING_BATCH, TUNING_EPOCHS, TUNING_LR, TUNING_VALIDATION = 50, 3, 1e-3, 0.1


def read(folder: Path, part: str) -> Dataset:
    images, labels = (
        np.frombuffer(gzip.decompress((folder / name).read_bytes()), np.uint8, offset=header)
        for name, header in (
            (f"{part}-images-idx3-ubyte.gz", 16),
            (f"{part}-labels-idx1-ubyte.gz", 8),
        )
    )
    return images.reshape(-1, 28, 28), labels.astype(np.int64)


def small_network() -> anydnn.Topology:
    t, random = anydnn.Topology(), np.random.default_rng(0)

    def layer(name: str, *shape: int) -> list[anydnn.Value]:
        weight = random.standard_normal(shape, np.float32) * math.sqrt(2 / math.prod(shape[1:]))
        return [
            t.variable(f"{name}.weight", weight),
            t.variable(f"{name}.bias", np.zeros(shape[0], "f")),
        ]

    x = t.input("images", ("batch", 1, 28, 28))
    for stage, features in enumerate((32, 64)):
        for place in range(2):
            weights = layer(f"conv{stage}{place}", features, x.shape[1], 3, 3)
            x = ops.relu(ops.convolution(x, *weights, padding=1))
        x = ops.pooling(x, "max", 2)
    x = ops.relu(ops.fully_connected(ops.dropout(x, 0.25), *layer("hidden", 128, 64 * 7 * 7)))
    t.output("logits", ops.linear(ops.dropout(x, 0.25), *layer("head", 10, 128)))
    return t


def from_scratch(
    train: Dataset, test: Dataset, epochs: int, device: Device, report: Report
) -> None:
    def batches(data: Dataset, order: np.ndarray) -> list[Dataset]:
        pixels = (data[0][:, None].astype(np.float32) - 73) / 90
        return [(pixels[rows], data[1][rows]) for rows in order.reshape(-1, 100)]

    count, start = len(train[0]), time.perf_counter()
    lr = schedules.cosine(2e-3, epochs * count // 100, warmup=count // 400)
    trainer = anydnn.Trainer(
        anydnn.Network(small_network(), device=device), optimizer=anydnn.AdamW(lr)
    )
    trainer.fit(lambda n: batches(train, np.random.default_rng(n).permutation(count)), epochs)
    accuracy = trainer.evaluate(batches(test, np.arange(len(test[0]))))["accuracy"]
    report.check("test accuracy, at least 91%", f"{accuracy:.2%}", passed=accuracy >= 0.91)
    report.measure(f"{epochs} epochs, with compiling", time.perf_counter() - start, "s")


def write_images(data: Dataset, root: Path) -> None:
    for number, (image, label) in enumerate(zip(*data, strict=True)):
        (root / str(label)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(root / str(label) / f"{number}.png")


def as_folder(data: Dataset, root: Path, preprocessing: Preprocessing) -> ImageSamples:
    write_images(data, root)
    return ImageSamples(root, "images", preprocessing)


def tuned_by_pytorch(module: Any, samples: ImageSamples) -> Any:
    """The command's recipe: its split, order of batches, schedule and optimiser."""
    import torch

    device = "cuda" if torch.cuda.is_available() else "cpu"
    training, _ = split(len(samples), TUNING_VALIDATION, seed=0)
    steps = TUNING_EPOCHS * math.ceil(len(training) / TUNING_BATCH)
    optimizer = torch.optim.AdamW(module.to(device).train().parameters(), TUNING_LR)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, schedules.cosine(1, steps, steps // 20))
    for epoch in range(TUNING_EPOCHS):
        order = np.random.default_rng([0, epoch + 1]).permutation(training)
        for inputs, labels in Loader(samples, in_batches(order, TUNING_BATCH)):
            optimizer.zero_grad()
            x, y = (torch.from_numpy(array).to(device) for array in (inputs["images"], labels))
            torch.nn.functional.cross_entropy(module(x), y).backward()
            optimizer.step()
            schedule.step()
    module.eval()
    return lambda feed: module(torch.from_numpy(feed["images"]).to(device)).detach().cpu().numpy()


def fine_tuned(
    train: Dataset, test: Dataset, arguments: argparse.Namespace, folder: Path, report: Report
) -> None:
    os.environ.update(ORT_DISABLE_TELEMETRY="1", CI="true")
    import onnxruntime
    import torch

    from benchmarks.resnet import export, pretrained_resnet18

    module = pretrained_resnet18(arguments.weights)
    source = folder / "resnet18.onnx"
    output = folder / "tuned.onnx"
    export(module, source, arguments.size)
    model = anydnn.load(source, device="reference")
    preprocessing = preprocessing_of(model)
    samples = as_folder(train, folder / "train", preprocessing)
    recipe = {
        "epochs": TUNING_EPOCHS,
        "batch-size": TUNING_BATCH,
        "lr": TUNING_LR,
        "validation": TUNING_VALIDATION,
        "keep": "last",
    }
    recipe |= {"device": arguments.device} if arguments.device else {}
    command = [sys.executable, "-m", "anydnn", "train", source, folder / "train", "-o", output]
    start = time.perf_counter()
    subprocess.run([*command, *(f"--{name}={x}" for name, x in recipe.items())], check=True)
    report.measure("the command", time.perf_counter() - start, "s")

    model.replace_head(10)  # PyTorch starts from the same head as the command did.
    module.fc = torch.nn.Linear(512, 10)
    module.fc.load_state_dict({n: torch.tensor(model.read(f"fc.{n}")) for n in ("weight", "bias")})
    tuned = anydnn.load(output, device=arguments.device)
    session = onnxruntime.InferenceSession(output, providers=["CPUExecutionProvider"])
    classifiers = {
        "anydnn": lambda feed: tuned(**feed),
        "onnxruntime": lambda feed: session.run(None, feed)[0],
        "PyTorch": tuned_by_pytorch(module, samples),
    }
    held_out = as_folder(test, folder / "test", preprocessing)
    scores = dict.fromkeys(classifiers, 0.0)
    for feed, labels in Loader(held_out, in_batches(np.arange(len(held_out)), 100)):
        for name, classify in classifiers.items():
            scores[name] += (classify(feed).argmax(1) == labels).sum() / len(held_out)
    for peer, margin in (("PyTorch", 0.01), ("onnxruntime", 0.0005)):
        text = f"{scores['anydnn']:.2%} / {peer} {scores[peer]:.2%}"
        report.check(
            f"test accuracy, within {margin:.2%}",
            text,
            passed=abs(scores["anydnn"] - scores[peer]) <= margin,
        )


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.fashion", description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of the data set's four .gz files")
    parser.add_argument("--only", choices=["scratch", "tuned"])
    parser.add_argument("--device", help="a kind, an index or part of a name")
    parser.add_argument("--epochs", type=int, default=5, help="from scratch")
    parser.add_argument("--weights", type=Path, help="a local copy of timm/resnet18.a1_in1k")
    parser.add_argument("--images", type=int, default=5000, help="to fine-tune on")
    parser.add_argument("--test-images", type=int, default=10000, help="to score the fine-tuning")
    parser.add_argument("--size", type=int, default=96, help="of the images that ResNet-18 sees")
    arguments = parser.parse_args()
    train, test = read(arguments.data, "train"), read(arguments.data, "t10k")
    device = select_device(arguments.device)
    report = Report(f"{device.name} ({device.driver})", None)
    if arguments.only != "tuned":
        report.begin("scratch", "Four convolutions and two linear layers, on all 60,000 images.")
        from_scratch(train, test, arguments.epochs, device, report)
    if arguments.only != "scratch":
        report.begin("tuned", f"ResNet-18 on {arguments.images} images, by `anydnn train`.")
        train = train[0][: arguments.images], train[1][: arguments.images]
        test = test[0][: arguments.test_images], test[1][: arguments.test_images]
        with tempfile.TemporaryDirectory() as folder:
            fine_tuned(train, test, arguments, Path(folder), report)
    return int(report.failed)


if __name__ == "__main__":
    sys.exit(main())
