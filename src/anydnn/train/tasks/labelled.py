"""Tasks in which each sample has a target for the model's first output."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from anydnn.tensor.dtype import Array, is_integer
from anydnn.train.fitting import Batch
from anydnn.train.tasks.classes import match_classes
from anydnn.train.tasks.data import LabelledSamples
from anydnn.train.tasks.provenance import digest
from anydnn.train.tasks.recipe import Recipe
from anydnn.train.tasks.task import Task
from anydnn.train.trainer import Trainer

_BY_NAME = "classes by name"


class LabelledTask(Task):
    """The samples' targets choose the head, the loss and the measures."""

    samples: LabelledSamples
    _new_outputs: int | None = None

    @property
    def matches_by_name(self) -> bool:
        """Whether the run looks for split folders and for the model's own labels. One that is
        resumed goes on with the numbers that it gave its classes."""
        return self.request.earlier is None or _BY_NAME in self.request.earlier

    def prepare(self, recipe: Recipe) -> Recipe:
        recipe = replace(recipe, loss=recipe.loss or "cross_entropy")
        self._notes, self._is_ultralytics = {}, "names" in self.model.metadata
        if self.matches_by_name:
            self._notes[_BY_NAME] = "yes"
            if recipe.loss == "cross_entropy":
                self._notes["choice of --keep-head"] = str(recipe.keep_head)
                keeps = match_classes(self.model, self.samples, keep_head=recipe.keep_head)
                recipe = replace(recipe, keep_head=keeps)
        if recipe.loss == "cross_entropy" and not recipe.keep_head:
            self._fit_head(recipe.seed)
        return recipe

    def _fit_head(self, seed: int) -> None:
        model, samples = self.model, self.samples
        if samples.targets.ndim != 1 or not is_integer(samples.targets.dtype):
            return
        classes, shape = int(samples.targets.max()) + 1, model.outputs[0].shape or ()
        names = model.metadata.get("labels")
        is_for_others = samples.class_names and names and names != json.dumps(samples.class_names)
        if len(shape) > 2:
            self.add_head(classes, seed)
        elif is_for_others or (shape and shape[-1] != classes):
            model.replace_head(classes, seed=seed)
        else:
            return
        model.metadata.pop("labels", None)
        self._new_outputs = classes

    def add_head(self, outputs: int, seed: int) -> None:
        """For an encoder, which has none."""
        self.model.add_head(outputs, seed=seed)

    def evaluate(self, batches: Iterable[Batch]) -> dict[str, Any]:
        match_classes(self.model, self.samples, keep_head=True)
        return dict(Trainer(self.model).evaluate(batches))

    def notes(self) -> dict[str, str]:
        names = np.frombuffer(json.dumps(self.samples.class_names).encode(), np.uint8)
        labels = digest([self.samples.targets, names])
        return self._notes | {"labels": labels, "data": self.samples.fingerprint()}

    def description(self, training: Array, held_out: Array) -> Iterator[str]:
        for row in self._class_counts(training, held_out):
            yield f"  {row['name']}: {row['training']:,} ({row['held_out']:,} held out)"
        if self._new_outputs:
            yield f"The model has a new head, for {self._new_outputs} classes"

    def record(self, training: Array, held_out: Array) -> dict[str, Any]:
        counts = self._class_counts(training, held_out)
        return {"labels": self.samples.class_names, "classes": counts}

    def _class_counts(self, *parts: Array) -> list[dict[str, Any]]:
        if not (names := self.samples.class_names):
            return []
        training, held_out = (
            np.bincount(self.samples.targets[part], minlength=len(names)).tolist() for part in parts
        )
        return [
            {"name": name, "training": count, "held_out": others}
            for name, count, others in zip(names, training, held_out, strict=True)
            if count or others
        ]

    def save(self, trainer: Trainer, output: Path) -> None:
        metadata, names = self.model.metadata, self.samples.class_names
        if names is not None:
            metadata["labels"] = json.dumps(names)
        if self._is_ultralytics and names:
            metadata["names"] = repr(dict(enumerate(names)))
        elif self._new_outputs:
            metadata.pop("names", None)
        super().save(trainer, output)
