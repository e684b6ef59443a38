"""What a run started from, which its checkpoint notes so that only that run resumes from it."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Mapping
from itertools import chain
from pathlib import Path

import numpy as np

from anydnn.errors import InputError
from anydnn.onnx.serving.model import Model
from anydnn.tensor.dtype import Array
from anydnn.train.tasks.lazy import chunks


def model_digest(model: Model) -> str:
    """It reads the weights once. The model must be as it was loaded."""
    weights = model.body.initializers
    graph = np.frombuffer(model.skeleton, np.uint8), np.array(list(weights))
    return digest(chain(graph, weights.values()))


def check_unchanged(path: Path, earlier: Mapping[str, str], present: Mapping[str, str]) -> None:
    """A checkpoint that lacks a note cannot be held to it."""
    if changed := [name for name, note in present.items() if earlier.get(name, note) != note]:
        raise InputError(
            f"{path} cannot be resumed, because the {' and the '.join(changed)} "
            "changed since that run began; delete it to start again"
        )


def digest(arrays: Iterable[Array]) -> str:
    hashed = hashlib.sha256()
    for array in arrays:
        hashed.update(f"{array.dtype}{array.shape}".encode())
        if array.dtype == object:
            hashed.update(ascii(array.tolist()).encode())
        else:
            for _, part in [(0, array)] if isinstance(array, np.ndarray) else chunks(array):
                hashed.update(np.ascontiguousarray(part).reshape(-1).view(np.uint8).data)
    return hashed.hexdigest()
