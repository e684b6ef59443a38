"""Whether `anydnn train --augment` helps ResNet-18 on Fashion-MNIST, with the default recipe.

python -m benchmarks.augmentation /usr/share/datasets/fashion-mnist
"""

import argparse
import contextlib
import io
import json
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from anydnn.cli import app
from benchmarks.fashion import read, write_images
from benchmarks.resnet import export, pretrained_resnet18


def command(*words: object) -> Any:
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        app([*map(str, words), "--json"], standalone_mode=False)
    return json.loads(printed.getvalue())


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.augmentation", description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of the data set's four .gz files")
    parser.add_argument("--augment", nargs="+", default=["none", "crop,flip"])
    parser.add_argument("--images", type=int, default=480, help="to fine-tune on")
    parser.add_argument("--test-images", type=int, default=992)
    parser.add_argument("--size", type=int, default=64, help="of the images that ResNet-18 sees")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        source, tuned, train, test = (Path(folder, x) for x in ("a.onnx", "b.onnx", "c", "d"))
        export(pretrained_resnet18(), source, arguments.size)
        parts = ("train", train, arguments.images), ("t10k", test, arguments.test_images)
        for part, root, count in parts:
            images, labels = read(arguments.data, part)
            write_images((images[:count], labels[:count]), root)
        scores: dict[str, list[float]] = {kind: [] for kind in arguments.augment}
        for seed in range(arguments.seeds):
            for kind, found in scores.items():
                recipe = "--epochs", arguments.epochs, "--seed", seed, "--augment", kind
                command("train", source, train, "-o", tuned, "--validation", 0, *recipe)
                found.append(command("evaluate", tuned, test)["accuracy"])
                print(f"seed {seed}, {kind}: {found[-1]:.1%}", flush=True)
    for kind, found in scores.items():
        print(f"{kind}: {np.mean(found):.1%} on average, from {min(found):.1%} to {max(found):.1%}")


if __name__ == "__main__":
    main()
