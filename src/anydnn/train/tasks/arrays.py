"""Training on the arrays of an .npz file."""

from __future__ import annotations

import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np

from anydnn.errors import InputError
from anydnn.onnx import load
from anydnn.tensor.dtype import Array
from anydnn.tensor.npy import read_arrays
from anydnn.train.tasks.data import LabelledSamples
from anydnn.train.tasks.labelled import IGNORE_LABEL, LabelledTask
from anydnn.train.tasks.lazy import joined, spooled
from anydnn.train.tasks.task import Request

_TARGET_NAMES = ("labels", "targets", "y")


class ArraySamples(LabelledSamples):
    """An array for each input by its name (or `x` for the only one), and one for the targets."""

    def __init__(self, arrays: Mapping[str, Array], names: Sequence[str], path: Path) -> None:
        self._parts = [(0, path)]
        """The first sample of each file."""
        keys = {name: "x" if len(names) == 1 and name not in arrays else name for name in names}
        target = next((key for key in _TARGET_NAMES if key in arrays and key not in names), None)
        if target is None or any(key not in arrays for key in keys.values()):
            raise InputError(
                f"the data must hold the model's inputs {list(names)} and one of "
                f"{list(_TARGET_NAMES)}, but it holds {list(arrays)}"
            )
        lengths = {key: arrays[key].shape[:1] for key in (*keys.values(), target)}
        if len(set(lengths.values())) > 1 or lengths[target] in ((), (0,)):
            shapes = {key: arrays[key].shape for key in lengths}
            raise InputError(f"each array needs one row for each sample, but they are {shapes}")
        self._arrays = {name: arrays[key] for name, key in keys.items()}
        self.targets = arrays[target] if arrays[target].ndim > 2 else arrays[target][:]
        if self.targets.dtype.kind in "SU":
            self.class_names, self.targets = _numbered(self.targets, target)

    def append(self, other: ArraySamples, part: Path) -> int:
        """Adds the samples that came from the file `part`, and returns how many."""
        if (self.class_names is None) != (other.class_names is None):
            raise InputError(f"{part} and the training data must both name classes, or neither")
        if other.class_names is not None:
            other.renumber(self._numbers_of(other.class_names, part), self.class_names or ())
        pairs = {f"input {name!r}": (x, other._arrays[name]) for name, x in self._arrays.items()}
        for what, (own, added) in (pairs | {"target": (self.targets, other.targets)}).items():
            if own.shape[1:] != added.shape[1:]:
                raise InputError(
                    f"each {what} of {part} has the shape {added.shape[1:]}, not {own.shape[1:]}"
                )
        self._parts.append((len(self), part))
        self._arrays = {n: joined(x, other._arrays[n]) for n, x in self._arrays.items()}
        self.targets = joined(self.targets, other.targets)
        return len(other)

    def place(self, index: int) -> str:
        start, path = max(part for part in self._parts if part[0] <= index)
        return f"{path}, row {index - start} (from 0),"

    def contents(self) -> Iterable[Array]:
        return self._arrays.values()

    def inputs(self, indices: Array) -> dict[str, Array]:
        return {name: array[indices] for name, array in self._arrays.items()}


def _numbered(names: Array, key: str) -> tuple[list[str], Array]:
    if names.size != len(names):
        raise InputError(f"{key!r} must name one class for each sample, but is {names.shape}")
    spellings, places = np.unique(names.reshape(-1), return_inverse=True)
    texts = (x.decode(errors="replace") if isinstance(x, bytes) else x for x in spellings.tolist())
    classes, merged = np.unique(
        [unicodedata.normalize("NFC", x) for x in texts], return_inverse=True
    )
    return classes.tolist(), merged[places]


class ArrayTask(LabelledTask):
    data_kind = "an .npz file"
    options = (IGNORE_LABEL,)

    @staticmethod
    def takes(source: str, data: Path) -> bool:
        return data.suffix.lower() == ".npz" and not data.is_dir()

    def __init__(self, request: Request) -> None:
        super().__init__(request)
        self.model = load(request.source, **request.loading)
        self.samples = samples = self._read(request.data)
        if isinstance(part := request.validation, Path):
            self.part, self.part_size = part, samples.append(self._read(part), part)

    def _read(self, path: Path) -> ArraySamples:
        arrays, names = read_arrays(path, spooled), [port.name for port in self.model.inputs]
        return ArraySamples(arrays if isinstance(arrays, dict) else {"x": arrays}, names, path)
