"""A whole fine-tuning run: from a model and samples to a saved file, resumably."""

from __future__ import annotations

import json
import math
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Literal

import numpy as np

from anydnn.errors import InputError
from anydnn.files import check_writable, replacing
from anydnn.onnx.serving.model import Model
from anydnn.tensor.dtype import is_integer
from anydnn.train import checkpoint, schedules
from anydnn.train.optimizers import SGD, Adam, AdamW, Optimizer, Schedule, check_range
from anydnn.train.ranks import Ranks
from anydnn.train.tasks import curves
from anydnn.train.tasks.data import Loader, Samples, split
from anydnn.train.tasks.images import ImageSamples
from anydnn.train.trainer import Trainer


@dataclass(frozen=True)
class Recipe:
    """What decides a run's result, besides its model and its samples."""

    epochs: int
    batch_size: int
    lr: float
    optimizer: str
    weight_decay: float | None
    schedule: str
    validation: float
    loss: str
    keep_head: bool
    batch_norm: Literal["train", "frozen"]
    lora: int | None
    trainable: list[str] | None
    clip_norm: float | None
    accumulate: int
    seed: int

    def with_usual_lr(self, model: Model) -> Recipe:
        """Without batch norm to rescale them, a rate of 0.001 wrecks pretrained weights."""
        operators = {step.operator for step in model.body.steps}
        is_normalised = self.batch_norm == "train" and "BatchNormalization" in operators
        return replace(self, lr=1e-3 if is_normalised or self.lora else 1e-4)

    def optimizer_for(self, batches: int) -> Optimizer:
        check_range("lr", self.lr)
        steps = self.epochs * math.ceil(batches / self.accumulate)
        lr: float | Schedule = self.lr
        if self.schedule == "cosine":
            lr = schedules.cosine(self.lr, steps, warmup=steps // 20)
        if self.optimizer == "sgd":
            return SGD(lr, 0.9, self.weight_decay or 0.0)
        kind = AdamW if self.optimizer == "adamw" else Adam
        return kind(
            lr, weight_decay=kind.weight_decay if self.weight_decay is None else self.weight_decay
        )


def _fit_head(model: Model, samples: Samples, seed: int) -> int | None:
    """Gives the model a head for the samples' classes if it has none, and returns their number."""
    if samples.targets.ndim != 1 or not is_integer(samples.targets.dtype):
        return None
    classes, shape = int(samples.targets.max()) + 1, model.outputs[0].shape or ()
    names = model.metadata.get("labels")
    is_for_others = samples.class_names and names and names != _labels(samples)
    if len(shape) > 2:
        model.add_head(classes, seed=seed)
    elif is_for_others or (shape and shape[-1] != classes):
        model.replace_head(classes, seed=seed)
    else:
        return None
    model.metadata.pop("labels", None)
    return classes


def _labels(samples: Samples) -> str:
    return json.dumps(samples.class_names)


class Job:
    def __init__(
        self, model: Model, samples: Samples, recipe: Recipe, output: Path, *, resume: bool
    ) -> None:
        self.model, self.samples, self.recipe, self.output = model, samples, recipe, output
        self.checkpoint = output.with_name(f"{output.name}.checkpoint.safetensors")
        self.picture = output.with_name(f"{output.name}.curves.svg")
        if output.is_dir() or not output.parent.is_dir():
            raise InputError(
                f"{output} cannot be written: it must be a file in a folder that exists"
            )
        with Ranks.world().together():
            for path in (output, self.checkpoint, self.picture) * (Ranks.world().rank == 0):
                check_writable(path)
        if self.checkpoint.exists() and not resume:
            raise InputError(f"{self.checkpoint} holds an unfinished run: resume it, or delete it")
        is_classifying = recipe.loss == "cross_entropy" and not recipe.keep_head
        self.new_classes = _fit_head(model, samples, recipe.seed) if is_classifying else None
        self.training, self.held_out = split(len(samples), recipe.validation, recipe.seed)
        self.batches = math.ceil(len(self.training) / recipe.batch_size)
        self.trainer = Trainer(
            model,
            recipe.loss,
            recipe.optimizer_for(self.batches),
            batch_norm=recipe.batch_norm,
            lora=recipe.lora,
            trainable=recipe.trainable,
            clip_norm=recipe.clip_norm,
            accumulate=recipe.accumulate,
            seed=recipe.seed,
        )
        settings = asdict(recipe) | {
            "data": samples.fingerprint(),
            "precision": model.options.precision,
        }
        self.trainer.progress.notes = {name: str(value) for name, value in settings.items()}
        if self.checkpoint.exists():
            self._resume()

    def _resume(self) -> None:
        earlier = checkpoint.read(self.checkpoint)[1].notes
        for name, value in self.trainer.progress.notes.items():
            if earlier.get(name) != value:
                raise InputError(
                    f"{self.checkpoint} is of a run whose {name} was {earlier.get(name)}, "
                    f"not {value}"
                )
        self.trainer.restore(self.checkpoint)

    def _epoch(self, number: int) -> Loader:
        order = np.random.default_rng([self.recipe.seed, number + 1]).permutation(self.training)
        return Loader.of(self.samples, order, self.recipe.batch_size, self.trainer.ranks)

    def run(
        self, checkpoint_seconds: float, on_batch: Callable[[checkpoint.Progress], None]
    ) -> list[dict[str, float]]:
        ranks = self.trainer.ranks
        history = self.trainer.fit(
            self._epoch,
            self.recipe.epochs,
            validation=Loader.of(self.samples, self.held_out, self.recipe.batch_size, ranks)
            or None,
            checkpoint=self.checkpoint,
            checkpoint_seconds=checkpoint_seconds,
            on_batch=on_batch,
        )
        if ranks.rank == 0:
            self._save(history)
        return history

    def _save(self, history: list[dict[str, float]]) -> None:
        if isinstance(self.samples, ImageSamples):
            self.model.metadata["labels"] = _labels(self.samples)
            self.model.metadata["preprocessing"] = self.samples.preprocessing.to_json()
        self.model.save(self.output)
        with replacing(self.picture) as file:
            file.write(curves.as_svg(history).encode())
        self.checkpoint.unlink(missing_ok=True)
