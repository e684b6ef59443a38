"""The settings of a run that every kind of task has."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any, Literal

from anydnn.onnx.serving.model import Model
from anydnn.train import schedules
from anydnn.train.optimizers import SGD, Adam, AdamW, Optimizer, Schedule, check_range
from anydnn.train.preparing.quantised import attached_to, layers_of

_USUAL_RANK = 8


def usual_adapters(model: Model) -> dict[str, Any]:
    """A TrainingRecipe's, for a quantised model, which learns nothing much without adapters."""
    if present := attached_to(model.body):
        return {"lora": present[0].rank, "lora_alpha": present[0].rank * present[0].scale}
    return {"lora": _USUAL_RANK} if layers_of(model.body) else {}


@dataclass(frozen=True)
class TrainingRecipe:
    """What decides a run's result, besides its model and its samples."""

    epochs: int = 3
    batch_size: int = 32
    lr: float | None = None
    optimizer: str = "adamw"
    weight_decay: float | None = None
    schedule: str = "cosine"
    validation: float = 0.1
    """The share to hold out, or as an int, the number of samples at the end."""
    loss: str | None = None
    keep_head: bool = False
    batch_norm: Literal["train", "frozen"] = "train"
    lora: int | None = None
    lora_alpha: float | None = None
    lora_dropout: float = 0.0
    trainable: list[str] | None = None
    clip_norm: float | None = None
    accumulate: int = 1
    seed: int = 0
    keep: Literal["best", "last"] = "best"
    patience: int | None = None

    def with_lr(self, model: Model) -> TrainingRecipe:
        """Without batch norm to rescale them, a rate of 0.001 wrecks pretrained weights."""
        if self.lr is not None:
            return self
        operators = {step.operator for step in model.body.steps}
        is_normalised = self.batch_norm == "train" and "BatchNormalization" in operators
        return replace(self, lr=1e-3 if is_normalised or self.lora else 1e-4)

    def optimizer_for(self, batches: int) -> Optimizer:
        """For epochs of so many batches."""
        assert self.lr is not None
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
