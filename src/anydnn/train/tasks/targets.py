"""Tells the problem from the targets, and puts them in the form that its loss takes."""

from __future__ import annotations

import numpy as np

from anydnn.errors import InputError
from anydnn.onnx.serving.model import Model
from anydnn.tensor.dtype import Array, is_float
from anydnn.train.tasks.data import LabelledSamples
from anydnn.train.tasks.outputs import output_sizes
from anydnn.train.tasks.problems import Classes, Labels, LearningProblem, Numbers, Positions

_LOSSES = {kind.problem_type: kind.loss_name for kind in (Labels, Numbers)}


def saved_loss(model: Model) -> str | None:
    """That which the model was trained with, if its metadata tells."""
    return _LOSSES.get(model.metadata.get("problem_type", ""))


def problem_of(
    model: Model, samples: LabelledSamples, loss: str | None, ignored: int | None
) -> LearningProblem:
    if not is_float(samples.targets.dtype) and samples.targets.dtype.kind not in "biu":
        raise InputError(f"the targets must be numbers or names, not {samples.targets.dtype}")
    for start, x in samples.target_chunks() if is_float(samples.targets.dtype) else ():
        samples.check(start, x, ~np.isfinite(x), "targets must be finite")
    chosen = loss or _usual_loss(model, samples)
    if chosen == "mse":
        return Numbers(model, samples, is_asked_for=loss is not None)
    if chosen == "binary_cross_entropy":
        for start, x in samples.target_chunks():
            samples.check(start, x, (x < 0) | (x > 1), f"{chosen} takes targets from 0 to 1")
        return Labels(model, samples)
    if _is_by_position(model, samples):
        return Positions(model, samples, ignored)
    samples.targets = _as_classes(samples)
    return Classes(model, samples, ignored)


def _is_by_position(model: Model, samples: LabelledSamples) -> bool:
    """An encoder's tokens are pooled, unless there is a label for each."""
    targets, shape = samples.targets, model.outputs[0].shape
    if targets.ndim != 2 or samples.class_names or targets.dtype.kind not in "iu":
        return targets.ndim > 2
    sizes = output_sizes(model, samples) if shape is None or len(shape) == 3 else ()
    return len(sizes) == 2 and targets.shape[1] in sizes


def _are_probabilities(rows: Array) -> Array:
    return np.asarray((rows >= 0).all(1) & (abs(rows.sum(1, np.float64) - 1) < 1e-3))


def _usual_loss(model: Model, samples: LabelledSamples) -> str:
    targets, shape = samples.targets, model.outputs[0].shape or ()
    is_whole = not is_float(targets.dtype)
    if targets.ndim > 2 and len(shape) == targets.ndim:
        is_binary = all(np.isin(x, (0, 1)).all() for _, x in samples.target_chunks())
        return "binary_cross_entropy" if is_binary else "mse"
    if samples.class_names and targets.ndim == 2:
        return "binary_cross_entropy" if is_whole else "mse"
    if targets.shape[1:] in ((), (1,)) or _is_by_position(model, samples):
        return "cross_entropy" if is_whole else "mse"
    if _are_probabilities(targets).all():
        return "cross_entropy"
    return "binary_cross_entropy" if np.isin(targets, (0, 1)).all() else "mse"


def _as_classes(samples: LabelledSamples) -> Array:
    """Their numbers, or a row of shares for each sample."""
    targets = samples.targets
    if targets.shape[1:] in ((), (1,)):
        labels = targets.reshape(-1)
        if labels.dtype.kind in "iu":
            return labels
        samples.check(0, labels, labels % 1 != 0, "a class is a whole number")
        return labels.astype(np.int64)
    cause = "cross_entropy takes one class, or shares that add up to 1"
    samples.check(0, targets, ~_are_probabilities(targets), cause)
    return targets.astype(np.float32)
