"""A whole fine-tuning run: from a task to its saved result, resumably."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from anydnn.errors import InputError
from anydnn.files import check_writable, replacing
from anydnn.tensor.dtype import Array
from anydnn.train import checkpoint
from anydnn.train.ranks import Ranks
from anydnn.train.tasks import curves
from anydnn.train.tasks.data import Loader, split
from anydnn.train.tasks.provenance import check_unchanged, digest, model_digest
from anydnn.train.tasks.recipe import TrainingRecipe
from anydnn.train.tasks.task import Task
from anydnn.train.trainer import Trainer

_FOR_TRAINER = (
    *("batch_norm", "trainable", "clip_norm", "accumulate", "seed"),
    *("lora", "lora_alpha", "lora_dropout"),
)


def _checkpoint_of(output: Path) -> Path:
    return output.parent / f"{output.name}.checkpoint.safetensors"


def earlier_notes(output: Path) -> dict[str, str] | None:
    """Those of the unfinished run that would write `output`, if there is one."""
    path = _checkpoint_of(output)
    return checkpoint.read(path)[1].notes if path.exists() else None


class Job:
    """`chosen` holds the fields of the TrainingRecipe that the user gave."""

    def __init__(self, task: Task, chosen: Mapping[str, Any], output: Path) -> None:
        self.task, self.output = task, output
        self.checkpoint = _checkpoint_of(output)
        self.picture = output.parent / f"{output.name}.curves.svg"
        self._check_outputs()
        notes = {"source model": model_digest(task.model)}
        self.recipe = recipe = task.prepare(self._recipe(chosen))
        notes |= {"samples": digest(task.samples.contents())} | task.notes()
        settings = self._settings(recipe, task.request.options)
        if (earlier := task.request.earlier) is not None:
            check_unchanged(self.checkpoint, earlier, notes)
            self._check_settings(earlier, settings)
        self.training, self.held_out = split(len(task.samples), recipe.validation, recipe.seed)
        if recipe.patience and not len(self.held_out):
            raise InputError("--patience needs samples to validate on, and none is held out")
        self.keeps_best = recipe.keep == "best" and len(self.held_out) > 0
        optimizer = recipe.optimizer_for(len(self.batches(0)))
        keywords = {name: getattr(recipe, name) for name in _FOR_TRAINER}
        self.trainer = Trainer(task.model, task.loss, optimizer, shapes=task.shapes, **keywords)
        if earlier is not None:
            self.trainer.restore(self.checkpoint)
        self.trainer.progress.notes = notes | settings

    def _check_outputs(self) -> None:
        if not self.output.parent.is_dir():
            raise InputError(f"{self.output} cannot be written: it must be in a folder that exists")
        with Ranks.world().together():
            if Ranks.world().rank == 0:
                self.task.check_output(self.output)
                check_writable(self.checkpoint)
                check_writable(self.picture)
        if self.checkpoint.exists() and self.task.request.earlier is None:
            raise InputError(f"{self.checkpoint} holds an unfinished run: resume it, or delete it")

    def _recipe(self, chosen: Mapping[str, Any]) -> TrainingRecipe:
        fields = {**self.task.defaults, **chosen}
        if self.task.part:
            fields["validation"] = self.task.part_size
        elif self.task.request.validation is not None:
            fields["validation"] = self.task.request.validation
        return TrainingRecipe(**fields).with_lr(self.task.model)

    def _settings(self, recipe: TrainingRecipe, options: Mapping[str, Any]) -> dict[str, str]:
        own = {option.name: options.get(option.name) for option in self.task.options}
        settings = asdict(recipe) | own | {"precision": self.task.model.options.precision}
        return {name: str(value) for name, value in settings.items()}

    def _check_settings(self, earlier: Mapping[str, str], settings: Mapping[str, str]) -> None:
        """A setting that a checkpoint does not note had its default."""
        for name, value in (self._settings(TrainingRecipe(), {}) | dict(earlier)).items():
            if settings.get(name, value) != value:
                raise InputError(
                    f"{self.checkpoint} is of a run whose {name} was {value}, not {settings[name]}"
                )

    def batches(self, epoch: int) -> list[Array]:
        """The samples that each of its steps learns from, over all ranks."""
        random = np.random.default_rng([self.recipe.seed, epoch + 1])
        return self.task.batches(self.training, self.recipe.batch_size, random)

    def _epoch(self, number: int) -> Loader:
        samples = self.task.samples.in_epoch(self.recipe.seed, number)
        return Loader.of(samples, self.batches(number), self.trainer.ranks)

    def run(
        self, checkpoint_seconds: float, on_batch: Callable[[checkpoint.Progress], None]
    ) -> list[dict[str, float]]:
        task, ranks = self.task, self.trainer.ranks
        held_out = task.batches(self.held_out, self.recipe.batch_size, None)
        history = self.trainer.fit(
            self._epoch,
            self.recipe.epochs,
            validation=Loader.of(task.samples, held_out, ranks) or None,
            checkpoint=self.checkpoint,
            checkpoint_seconds=checkpoint_seconds,
            on_batch=on_batch,
            keep_best=self.keeps_best,
            patience=self.recipe.patience,
        )
        if ranks.rank == 0:
            task.save(self.output)
            with replacing(self.picture) as file:
                file.write(curves.as_svg(history).encode())
            self.checkpoint.unlink(missing_ok=True)
        return history
