"""What `anydnn evaluate` finds, from sums that add up over batches and ranks."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from anydnn.tensor.dtype import Array

Report = dict[str, Any]


def confusion(labels: Array, predictions: Array, classes: int) -> Array:
    """A row for each true class, and a column for each predicted one."""
    pairs = labels.astype(np.int64).ravel() * classes + predictions.ravel()
    return np.bincount(pairs, minlength=classes**2).reshape(classes, classes)


def of_classes(matrix: Array, names: Sequence[str], *, with_overlap: bool) -> Report:
    """Classes that are neither present nor predicted are left out."""
    right, present, predicted = matrix.diagonal(), matrix.sum(1), matrix.sum(0)
    shown = np.flatnonzero(present + predicted).tolist()
    rows: list[Report] = [
        {
            "class": names[n],
            "count": int(present[n]),
            "accuracy": _ratio(right[n], present[n]),
            "precision": _ratio(right[n], predicted[n]),
        }
        for n in shown
    ]
    report: Report = {"accuracy": _ratio(right.sum(), present.sum())}
    if with_overlap:
        for row, n in zip(rows, shown, strict=True):
            row["iou"] = _ratio(right[n], present[n] + predicted[n] - right[n])
        report["mean_iou"] = _ratio(sum(row["iou"] for row in rows), len(rows))
    return report | {"classes": rows, "confusion": matrix[np.ix_(shown, shown)].tolist()}


def label_sums(present: Array, predicted: Array) -> Array:
    """A column for each label. The last row counts the samples with no label wrong."""
    is_exact = np.broadcast_to((present == predicted).all(1, keepdims=True), present.shape)
    return _summed(np.ones_like(present), present & predicted, present, predicted, is_exact)


def of_labels(sums: Array, names: Sequence[str]) -> Report:
    samples, found, present, predicted, exact = sums
    rows = [
        {
            "label": name,
            "count": int(present[n]),
            "precision": _ratio(found[n], predicted[n]),
            "recall": _ratio(found[n], present[n]),
            "f1": _ratio(2 * found[n], present[n] + predicted[n]),
        }
        for n, name in enumerate(names)
    ]
    overall = _ratio(2 * found.sum(), present.sum() + predicted.sum())
    return {"accuracy": _ratio(exact[0], samples[0]), "micro_f1": overall, "labels": rows}


def error_sums(targets: Array, predictions: Array, centre: Array) -> Array:
    """A column for each target. `centre` is their mean over all samples."""
    errors = predictions - targets
    return _summed(np.ones_like(errors), abs(errors), errors**2, (targets - centre) ** 2)


def of_numbers(sums: Array, names: Sequence[str]) -> Report:
    def errors(count: float, absolute: float, squared: float, spread: float) -> Report:
        return {
            "mean_absolute_error": float(absolute / count),
            "root_mean_squared_error": float(np.sqrt(squared / count)),
            "r_squared": _ratio(spread - squared, spread),
        }

    rows = [{"target": name} | errors(*x) for name, x in zip(names, sums.T, strict=True)]
    return errors(*sums.sum(1)) | ({"targets": rows} if len(rows) > 1 else {})


def _summed(*terms: Array) -> Array:
    return np.stack([x.sum(0) for x in terms])


def _ratio(part: float, whole: float) -> float | None:
    return float(part / whole) if whole else None
