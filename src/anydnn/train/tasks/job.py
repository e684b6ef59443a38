"""A whole fine-tuning run: from a model and samples to a saved file, resumably."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Mapping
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
from anydnn.train.tasks.classes import match_classes
from anydnn.train.tasks.data import Loader, Samples, split
from anydnn.train.tasks.images import ImageSamples
from anydnn.train.tasks.provenance import check_unchanged, provenance
from anydnn.train.trainer import Trainer

_BY_NAME = "classes by name"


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
    is_for_others = samples.class_names and names and names != json.dumps(samples.class_names)
    if len(shape) > 2:
        model.add_head(classes, seed=seed)
    elif is_for_others or (shape and shape[-1] != classes):
        model.replace_head(classes, seed=seed)
    else:
        return None
    model.metadata.pop("labels", None)
    return classes


def _checkpoint_of(output: Path) -> Path:
    return output.parent / f"{output.name}.checkpoint.safetensors"


def earlier_notes(output: Path) -> dict[str, str] | None:
    """Those of the unfinished run that would write `output`, if there is one."""
    path = _checkpoint_of(output)
    return checkpoint.read(path)[1].notes if path.exists() else None


def matches_by_name(earlier: Mapping[str, str] | None) -> bool:
    """Whether a run looks for split folders and for the model's own labels. One that is resumed
    goes on with the numbers that it gave its classes."""
    return earlier is None or _BY_NAME in earlier


class Job:
    """It resumes the run whose notes are `earlier`."""

    def __init__(
        self,
        model: Model,
        samples: Samples,
        recipe: Recipe,
        output: Path,
        earlier: Mapping[str, str] | None,
    ) -> None:
        notes, has_names = {}, "names" in model.metadata
        if matches_by_name(earlier):
            notes[_BY_NAME] = "yes"
            if recipe.loss == "cross_entropy":
                notes["choice of --keep-head"] = str(recipe.keep_head)
                keeps = match_classes(model, samples, keep_head=recipe.keep_head)
                recipe = replace(recipe, keep_head=keeps)
        notes |= provenance(model, samples)
        self.model, self.samples, self.recipe, self.output = model, samples, recipe, output
        self.checkpoint = _checkpoint_of(output)
        check_unchanged(self.checkpoint, earlier or {}, notes)
        self.picture = output.parent / f"{output.name}.curves.svg"
        if output.is_dir() or not output.parent.is_dir():
            raise InputError(
                f"{output} cannot be written: it must be a file in a folder that exists"
            )
        with Ranks.world().together():
            for path in (output, self.checkpoint, self.picture) * (Ranks.world().rank == 0):
                check_writable(path)
        if self.checkpoint.exists() and earlier is None:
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
        if earlier is not None:
            self._resume(earlier)
        self.trainer.progress.notes |= notes
        self._name_classes(has_names)

    def _resume(self, earlier: Mapping[str, str]) -> None:
        for name, value in self.trainer.progress.notes.items():
            if earlier.get(name) != value:
                raise InputError(
                    f"{self.checkpoint} is of a run whose {name} was {earlier.get(name)}, "
                    f"not {value}"
                )
        self.trainer.restore(self.checkpoint)

    def _name_classes(self, for_ultralytics: bool) -> None:
        metadata, names = self.model.metadata, self.samples.class_names
        if names is not None:
            metadata["labels"] = json.dumps(names)
        if for_ultralytics and names:
            metadata["names"] = repr(dict(enumerate(names)))
        elif self.new_classes:
            metadata.pop("names", None)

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
            self.model.metadata["preprocessing"] = self.samples.preprocessing.to_json()
        self.model.save(self.output)
        with replacing(self.picture) as file:
            file.write(curves.as_svg(history).encode())
        self.checkpoint.unlink(missing_ok=True)
