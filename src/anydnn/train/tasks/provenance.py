"""What a run started from, which its checkpoint notes so that only that run resumes from it."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterable, Mapping
from itertools import chain
from pathlib import Path

import numpy as np

from anydnn.errors import InputError
from anydnn.onnx.serving.model import Model
from anydnn.tensor.dtype import Array
from anydnn.train.tasks.data import Samples
from anydnn.train.tasks.images import ImageSamples


def provenance(model: Model, samples: Samples) -> dict[str, str]:
    """It reads the samples and the weights once. The model must be as it was loaded."""
    weights = model.body.initializers
    graph = np.frombuffer(model.skeleton, np.uint8), np.array(list(weights))
    names = np.frombuffer(json.dumps(samples.class_names).encode(), np.uint8)
    notes = {
        "source model": _digest(chain(graph, weights.values())),
        "samples": _digest(samples.contents()),
        "labels": _digest([samples.targets, names]),
    }
    if isinstance(samples, ImageSamples):
        notes["preprocessing"] = samples.preprocessing.to_json()
    return notes


def check_unchanged(path: Path, earlier: Mapping[str, str], present: Mapping[str, str]) -> None:
    """A checkpoint that lacks a note cannot be held to it."""
    if changed := [name for name, note in present.items() if earlier.get(name, note) != note]:
        raise InputError(
            f"{path} cannot be resumed, because the {' and the '.join(changed)} "
            "changed since that run began; delete it to start again"
        )


def _digest(arrays: Iterable[Array]) -> str:
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(f"{array.dtype}{array.shape}".encode())
        if array.dtype == object:
            digest.update(ascii(array.tolist()).encode())
        else:
            digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return digest.hexdigest()
