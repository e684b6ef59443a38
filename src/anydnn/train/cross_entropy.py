"""Cross-entropy as a Trainer's loss: where the classes lie, and the forms that labels take."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from anydnn import ops
from anydnn.errors import InputError, ShapeError
from anydnn.expr.size import count
from anydnn.graph.compute import cast, require, select, widen
from anydnn.graph.leaves import as_value
from anydnn.graph.node import Value
from anydnn.images.labels import labels_of, places_among
from anydnn.onnx.serving.model import Model
from anydnn.ops.losses import IGNORED
from anydnn.tensor import dtype as dtypes

CHANNEL_SOFTMAX = "softmax over axis 1"
_NO_PROBABILITY = "targets of the logits' shape are probabilities, but one is not from 0 to 1"


@dataclass(frozen=True)
class CrossEntropy:
    """The loss "cross_entropy", with the classes on `axis`: the last, or 1 as in segmentation.

    The targets are the classes' numbers, of which -100 and `ignored` count for nothing. With the
    logits' own shape, they are each class's probability, as one-hot labels are.
    """

    axis: int = -1
    ignored: int = IGNORED

    def __post_init__(self) -> None:
        if self.axis not in (-1, 1):
            raise InputError(f"the classes' axis must be -1 or 1, not {self.axis!r}")
        if type(self.ignored) is not int or not -(2**31) <= self.ignored < 2**31:
            raise InputError(f"the ignored label must be a whole number, not {self.ignored!r}")

    @property
    def activation(self) -> str:
        """What the loss applies, so that it must get the logits."""
        return "softmax" if self.axis == -1 else CHANNEL_SOFTMAX

    def of(self, logits: Value, targets: Value) -> Value:
        """The mean over the labels that count."""
        logits, targets = self._aligned(logits, targets)
        if targets.ndim < logits.ndim:
            return ops.cross_entropy(logits, targets)
        logs = ops.log_softmax(widen(logits))
        shares = cast(targets, logs.dtype)
        shares = shares + require((shares >= 0) & (shares <= 1), _NO_PROBABILITY)
        # A class that is ruled out has a logit of minus infinity.
        total = ops.sum(ops.sum(select(shares > 0, -logs, as_value(0.0)) * shares, -1))
        return total / ops.maximum(self._count(logits, targets), 1.0)

    def terms(self, logits: Value, targets: Value) -> Value:
        """How many labels count."""
        return self._count(*self._aligned(logits, targets))

    def correct(self, logits: Value, targets: Value) -> Value:
        """How many of the labels are the highest-scoring class."""
        logits, targets = self._aligned(logits, targets)
        labels = targets if targets.ndim < logits.ndim else ops.argmax(targets, -1)
        return ops.sum(ops.argmax(logits, -1) == labels)

    def _count(self, logits: Value, targets: Value) -> Value:
        if targets.ndim < logits.ndim:
            return ops.sum(targets != IGNORED).astype(np.float32)
        return as_value(count(targets.shape[:-1])).astype(np.float32)

    def _aligned(self, logits: Value, targets: Value) -> tuple[Value, Value]:
        """With the classes last, and -100 for each ignored label."""
        if logits.ndim < (2 if self.axis == 1 else 1):
            raise ShapeError(f"logits {logits.shape} have no axis {self.axis} for the classes")
        last = logits if self.axis == -1 else ops.moveaxis(logits, 1, -1)
        if targets.ndim == logits.ndim and targets.shape == logits.shape:
            return last, targets if self.axis == -1 else ops.moveaxis(targets, 1, -1)
        if targets.shape != last.shape[:-1]:
            is_first = self.axis == -1 and targets.shape == (logits.shape[0], *logits.shape[2:])
            raise ShapeError(
                f"logits {logits.shape} need labels {last.shape[:-1]}, got {targets.shape}"
                + ". For classes on axis 1, give loss=anydnn.CrossEntropy(axis=1)" * is_first
            )
        if not dtypes.is_integer(targets.dtype):
            raise ShapeError(f"the labels must be integers, not {targets.dtype}")
        labels = cast(targets, dtypes.int64)
        if self.ignored != IGNORED:
            labels = ops.where(labels == self.ignored, IGNORED, labels)
        return last, labels


def numbered(targets: Any, model: object) -> Any:
    """Names become the numbers that the model's labels give them. Other targets stay."""
    if isinstance(targets, list | tuple):
        is_named = bool(targets) and all(isinstance(x, str) for x in targets)
    else:
        is_named = isinstance(targets, np.ndarray) and targets.dtype.kind in "USTO"
    if not is_named:
        return targets
    if not (labels := labels_of(model)[0] if isinstance(model, Model) else []):
        raise InputError(
            "the targets are names, but the model has none for its classes; "
            "replace_head and add_head take a list of them"
        )
    spellings = np.asarray(targets).ravel().tolist()
    names = [x.decode(errors="replace") if isinstance(x, bytes) else str(x) for x in spellings]
    places = places_among(names, labels)
    for name, found in zip(names, places, strict=True):
        if len(found) != 1:
            raise InputError(f"{name!r} names {len(found) or 'none'} of the model's classes")
    return np.array(places, np.int64).reshape(np.shape(targets))
