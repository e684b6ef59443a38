"""Tasks in which each sample has a target for the model's first output."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from anydnn.tensor.dtype import Array, is_float
from anydnn.train.fitting import Batch
from anydnn.train.ranks import Ranks
from anydnn.train.tasks.data import LabelledSamples
from anydnn.train.tasks.outputs import first_output
from anydnn.train.tasks.problems import LearningProblem
from anydnn.train.tasks.provenance import digest
from anydnn.train.tasks.recipe import TrainingRecipe
from anydnn.train.tasks.targets import problem_of, saved_loss
from anydnn.train.tasks.task import Option, Task

_BY_NAME = "classes by name"
IGNORE_LABEL = Option(
    "ignore_label", int, "A label that counts for nothing. Default: 255 in masks."
)


class LabelledTask(Task):
    """The samples' targets choose the head, the loss and the measures."""

    samples: LabelledSamples
    problem: LearningProblem

    @property
    def matches_by_name(self) -> bool:
        """Whether the run looks for split folders and for the model's own labels. One that is
        resumed goes on with the numbers that it gave its classes."""
        return self.request.earlier is None or _BY_NAME in self.request.earlier

    def prepare(self, recipe: TrainingRecipe) -> TrainingRecipe:
        self._is_ultralytics = "names" in self.model.metadata
        self.problem, keeps = self._problem(recipe.loss), recipe.keep_head
        self._notes: dict[str, str] = {}
        if self.matches_by_name:
            self._notes = {_BY_NAME: "yes", "choice of --keep-head": str(keeps)}
            keeps = self.problem.match(keep_head=keeps)
        names = np.frombuffer(json.dumps(self.samples.class_names).encode(), np.uint8)
        self._notes["labels"] = digest([self.samples.targets, names])
        self._notes["data"] = self.samples.fingerprint()
        if keeps:
            self.problem.check_head()
        else:
            self.problem.fit_head(recipe.seed)
        self.loss = self.problem.loss
        return replace(recipe, loss=self.problem.loss_name, keep_head=keeps)

    def _problem(self, loss: str | None) -> LearningProblem:
        return problem_of(self.model, self.samples, loss, self.request.options.get("ignore_label"))

    def evaluate(self, batches: Iterable[Batch]) -> dict[str, Any]:
        problem = self._problem(saved_loss(self.model))
        problem.match(keep_head=True)
        sums: Any = 0
        with Ranks.world().together():
            for inputs, targets in batches:
                if len(targets):
                    sums = sums + problem.sums(first_output(self.model, inputs), targets)
        return problem.report(np.asarray(sum(Ranks.world().gathered(sums))))

    def notes(self) -> dict[str, str]:
        return self._notes

    def description(self, training: Array, held_out: Array) -> Iterator[str]:
        for row in self._class_counts(training, held_out):
            yield f"  {row['name']}: {row['training']:,} ({row['held_out']:,} held out)"
        yield f"Predicting {self.problem}"
        if outputs := self.problem.new_outputs:
            noun = "classes" if self.problem.loss_name == "cross_entropy" else "outputs"
            yield f"The model has a new head, for {outputs} {noun}"

    def record(self, training: Array, held_out: Array) -> dict[str, Any]:
        counts = self._class_counts(training, held_out)
        return {"labels": self.samples.class_names, "classes": counts}

    def _class_counts(self, *parts: Array) -> list[dict[str, Any]]:
        names, targets = self.samples.class_names, self.samples.targets
        if not names or targets.ndim > 2 or is_float(targets.dtype):
            return []
        training, held_out = (
            (x.sum(0, int) if x.ndim == 2 else np.bincount(x, minlength=len(names))).tolist()
            for x in (targets[part] for part in parts)
        )
        return [
            {"name": name, "training": count, "held_out": others}
            for name, count, others in zip(names, training, held_out, strict=True)
            if count or others
        ]

    def save(self, output: Path) -> None:
        metadata, names = self.model.metadata, self.samples.class_names
        self.problem.finish()
        metadata.pop("problem_type", None)
        if (kind := self.problem.problem_type) and self.samples.targets.ndim <= 2:
            metadata["problem_type"] = kind
        if names is not None:
            metadata["labels"] = json.dumps(names)
        if self._is_ultralytics and names:
            metadata["names"] = repr(dict(enumerate(names)))
        elif self.problem.new_outputs:
            metadata.pop("names", None)
        super().save(output)
