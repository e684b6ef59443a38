"""The CPU's rows, for `benchmarks.regression`. They use only what every release offers."""

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import torch

import anydnn
from benchmarks.models import Inputs, MiniLM, ResNet50
from benchmarks.resnet import ResNet, export
from benchmarks.vendor.race import Race

LARGE_BATCH, LEARNING_RATE, CHECKED_STEPS = 4, 1e-4, 3


def _resnet50() -> tuple[Path, Callable[[int], Inputs]]:
    return ResNet50().path, ResNet50().inputs


def _minilm() -> tuple[Path, Callable[[int], Inputs]]:
    return MiniLM().path, lambda batch: MiniLM().inputs(batch, 128 if batch <= LARGE_BATCH else 96)


def inference(
    source: Callable[[], tuple[Path, Callable[[int], Inputs]]],
    batch: int,
    options: dict[str, Any],
    *,
    is_symbolic: bool = False,
) -> Race:
    path, inputs_for = source()
    model, inputs = anydnn.load(path, exact_shapes=not is_symbolic, **options), inputs_for(batch)
    for other in (LARGE_BATCH + 1, LARGE_BATCH + 2) if is_symbolic else ():
        model.run(inputs_for(other))
    feed = {name: anydnn.to_device(array, model.device) for name, array in inputs.items()}

    def check() -> tuple[Any, Any]:
        return model(**inputs), onnxruntime.InferenceSession(path).run(None, inputs)[0]

    return Race(partial(model.run, feed), model, check, 1e-4, dict, 1)


def training(options: dict[str, Any]) -> Race:
    torch.manual_seed(0)
    module, x, labels = ResNet(18), torch.randn(LARGE_BATCH, 3, 224, 224), torch.arange(LARGE_BATCH)
    with tempfile.TemporaryDirectory() as folder:
        export(module, path := Path(folder, "resnet.onnx"))
        model = anydnn.load(path.read_bytes(), **options)
    trainer = anydnn.Trainer(model, "cross_entropy", anydnn.Adam(LEARNING_RATE))
    run = partial(trainer.step, *(anydnn.to_device(y.numpy(), model.device) for y in (x, labels)))
    optimizer = torch.optim.Adam(module.train().parameters(), LEARNING_RATE)

    def eager() -> float:
        optimizer.zero_grad()
        (loss := torch.nn.functional.cross_entropy(module(x), labels)).backward()
        optimizer.step()
        return loss.item()

    def check() -> tuple[Any, Any]:
        return tuple(np.array([(float(run()), eager()) for _ in range(CHECKED_STEPS)]).T)

    return Race(run, trainer, check, 1e-3, dict, 1)


RACES = {"cpu-training": training} | {
    f"cpu-{name}{'-symbolic' * is_symbolic}-{batch}": partial(
        inference, source, batch, is_symbolic=is_symbolic
    )
    for name, source in (("resnet50", _resnet50), ("minilm", _minilm))
    for is_symbolic in (False, True)
    for batch in (1, LARGE_BATCH)
}
