"""From a classifier's scores to its best classes."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from anydnn.errors import InputError
from anydnn.images import labels_of, read_labels
from anydnn.images.configs import config_beside
from anydnn.images.labels import class_count
from anydnn.onnx import Model
from anydnn.onnx.serving.heads import last_operator
from anydnn.tensor.dtype import Array, is_float

_UNNAMED = "none found; --labels names the classes"
_LINEAR = ("Gemm", "MatMul", "Conv")


class Ranking:
    def __init__(self, model: Model, file: Path | None) -> None:
        self._file, self._last_operator = file, last_operator(model.body)
        self._names, self.origin = (
            (read_labels(file, class_count(model)), str(file)) if file else labels_of(model)
        )
        config = {} if "labels" in model.metadata else config_beside(model, "config.json")[0]
        problem = model.metadata.get("problem_type", config.get("problem_type"))
        self._are_independent = problem == "multi_label_classification"
        self.are_numbers = model.metadata.get("problem_type") == "regression"

    def numbers(
        self, records: Sequence[dict[str, Any]], key: str, rows: Iterable[Array]
    ) -> tuple[Sequence[str], list[Sequence[str]]]:
        """Gives each record its row by name, and returns a table of them under their `key`."""
        names = self._names
        for record, row in zip(records, rows, strict=True):
            if not np.isfinite(row).all():
                raise InputError("the model's numbers are not finite; `anydnn verify` finds where")
            names = names if len(names) == row.size else [f"number {n}" for n in range(row.size)]
            record["numbers"] = dict(zip(names, row.ravel().tolist(), strict=True))
        return (key, *names), [
            (record[key], *(f"{x:.6g}" for x in record["numbers"].values())) for record in records
        ]

    def rank(self, scores: Array, top: int) -> list[list[dict[str, Any]]]:
        """The best classes of each sample; none if the output is not one vector for each."""
        is_by_sample = scores.ndim >= 2 and scores.size == np.prod(scores.shape[:2])
        if not (is_by_sample and is_float(scores.dtype)):
            return []
        if not (scores < np.inf).all():
            raise InputError("the model's scores are not finite; `anydnn verify` finds where")
        names = self._names_for(scores.shape[1])
        rows = self._probabilities(scores.reshape(scores.shape[:2]).astype(np.float64))
        return [
            [
                {"index": index, "label": names[index], "probability": float(row[index])}
                for index in np.argsort(-row, kind="stable")[:top].tolist()
            ]
            for row in rows
        ]

    def _names_for(self, classes: int) -> list[str]:
        if len(self._names) == classes:
            return self._names
        problem = f"{self.origin} names {len(self._names)} classes, but the model has {classes}"
        if classes == len(self._names) + 1:
            problem += "; if its first is a background class, the labels must start with that"
        if self._file:
            raise InputError(problem)
        if self._names:
            warnings.warn(problem, stacklevel=1)
        self.origin = _UNNAMED
        return [f"class {index}" for index in range(classes)]

    def _probabilities(self, scores: Array) -> Array:
        is_single = self._are_independent or scores.shape[1] == 1
        is_in_range = ((scores >= 0) & (scores <= 1)).all()
        is_whole = is_single or np.allclose(scores.sum(1), 1, atol=0.01)
        last = self._last_operator
        if is_in_range and (last == "Sigmoid" or (is_whole and last not in _LINEAR)):
            return scores
        total = np.logaddexp(0, scores) if is_single else np.logaddexp.reduce(scores, 1)[:, None]
        return np.exp(scores - total)  # type: ignore[no-any-return]


def class_rows(records: Sequence[Mapping[str, Any]], key: str) -> Iterator[tuple[str, str, str]]:
    """A table's, for records that have a name under `key` and ranked `classes`."""
    for record in records:
        for place, item in enumerate(record["classes"]):
            yield "" if place else record[key], f"{item['probability']:6.1%}", item["label"]
