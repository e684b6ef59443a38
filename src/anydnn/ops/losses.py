"""Losses. Each is a mean, computed and returned in float32 or better."""

from __future__ import annotations

from anydnn.errors import ShapeError
from anydnn.graph import compute
from anydnn.graph.compute import widen
from anydnn.graph.leaves import as_value
from anydnn.graph.node import Value
from anydnn.graph.primitive import primitive
from anydnn.ops import reductions
from anydnn.ops.activations import sigmoid
from anydnn.ops.elementwise import exp, log1p, maximum
from anydnn.ops.normalization import log_softmax
from anydnn.ops.shapes import arange
from anydnn.tensor import dtype as dtypes

IGNORED = -100
"""The label that counts for nothing."""


def checked_labels(logits: Value, labels: Value) -> Value:
    """The labels as int64. One that is neither ignored nor a class is a fault."""
    if not dtypes.is_integer(labels.dtype):
        raise ShapeError(f"the labels must be integers, not {labels.dtype}")
    if logits.ndim == 0 or labels.shape != logits.shape[:-1]:
        raise ShapeError(
            f"logits {logits.shape} need labels {logits.shape[:-1]}, got {labels.shape}"
        )
    classes, labels = logits.shape[-1], compute.cast(labels, dtypes.int64)
    return labels + compute.require(
        (labels == IGNORED) | ((labels >= 0) & (labels < classes)),
        f"a label is neither {IGNORED} nor one of the {classes} classes, which count from 0",
    )


@primitive
def cross_entropy(logits: Value, labels: Value, label_smoothing: float = 0.0) -> Value:
    """The mean of -log softmax(logits)[label], the classes being on the last axis.

    A label of -100 is left out, and the mean of none is 0. Any other must name a class.
    """
    if not 0 <= label_smoothing <= 1:
        raise ShapeError(f"label_smoothing must be from 0 to 1, got {label_smoothing}")
    is_counted = compute.cast(labels, dtypes.int64) != IGNORED
    labels, classes = checked_labels(logits, labels), logits.shape[-1]
    surprise, zero = -log_softmax(widen(logits)), as_value(0.0)
    terms = compute.select(labels[..., None] == arange(classes), surprise, zero)
    if label_smoothing:
        spread = compute.select(is_counted[..., None], surprise, zero) / classes
        terms = terms * (1 - label_smoothing) + spread * label_smoothing
    total = reductions.sum(reductions.sum(terms, -1))
    return total / maximum(reductions.sum(is_counted), 1)


def _aligned(predictions: Value, targets: Value) -> Value:
    """Broadcasting (n,) against (n, 1) would pair every prediction with every target."""
    if predictions.shape not in (targets.shape, (*targets.shape, 1)):
        raise ShapeError(
            f"the targets must have the shape {predictions.shape}, not {targets.shape}"
        )
    return compute.cast(targets, widen(predictions).dtype).reshape(predictions.shape)


@primitive
def mse(predictions: Value, targets: Value) -> Value:
    """The mean squared error."""
    difference = widen(predictions) - _aligned(predictions, targets)
    return reductions.mean(difference * difference)


@primitive
def _logistic_loss(x: Value, y: Value) -> Value:
    return maximum(x, 0.0) - x * y + log1p(exp(-abs(x)))


@_logistic_loss.define_gradient
def _(grad: Value, result: Value, x: Value, y: Value) -> dict[str, Value]:
    # The formula's two kinks at 0 cancel, which their separate gradients need not do.
    return {"x": grad * (sigmoid(x) - y), "y": -grad * x}


@primitive
def binary_cross_entropy(logits: Value, targets: Value) -> Value:
    """The mean of -t log(p) - (1 - t) log(1 - p), where p is sigmoid(logits)."""
    return reductions.mean(_logistic_loss(widen(logits), _aligned(logits, targets)))
