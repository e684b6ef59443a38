"""Labelled samples, and their batches in an order that a seed fixes."""

from __future__ import annotations

import hashlib
import math
import unicodedata
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from anydnn.errors import InputError
from anydnn.images.labels import places_among
from anydnn.tensor.dtype import Array
from anydnn.train.fitting import Batch
from anydnn.train.ranks import Ranks

_LOADING_THREADS = 4
_TARGET_NAMES = ("labels", "targets", "y")


class Samples(ABC):
    targets: Array
    class_names: Sequence[str] | None = None

    def __len__(self) -> int:
        return len(self.targets)

    @abstractmethod
    def inputs(self, indices: Array) -> dict[str, Array]: ...

    @abstractmethod
    def contents(self) -> Iterable[Array]:
        """What tells any change to any sample's inputs."""

    def renumber(self, numbers: Sequence[int], class_names: Sequence[str]) -> None:
        """Class n becomes class `numbers[n]` of these."""
        self.targets, self.class_names = np.array(numbers)[self.targets], class_names

    def _numbers_of(self, names: Sequence[str], part: Path) -> list[int]:
        places = places_among(names, self.class_names or ())
        for name, found in zip(names, places, strict=True):
            if len(found) != 1:
                raise InputError(f"{part} has the class {name!r}, which the training data has not")
        return [found[0] for found in places]

    def fingerprint(self) -> str:
        """Of the targets and two samples: all that a checkpoint of format 1 need have noted."""
        digest = hashlib.sha256(np.ascontiguousarray(self.targets).tobytes())
        for array in self.inputs(np.array([0, len(self) - 1])).values():
            digest.update(array.tobytes())
        return f"{len(self)} samples, {digest.hexdigest()[:12]}"


class ArraySamples(Samples):
    """An array for each input by its name (or `x` for the only one), and one for the targets."""

    def __init__(self, arrays: Mapping[str, Array], names: Sequence[str]) -> None:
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
        self.targets = arrays[target]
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
        self._arrays = {n: np.concatenate([x, other._arrays[n]]) for n, x in self._arrays.items()}
        self.targets = np.concatenate([self.targets, other.targets])
        return len(other)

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


def split(count: int, validation: float, seed: int) -> tuple[Array, Array]:
    """The indices to train on, and those held out: a random share, or for an int the last ones."""
    if isinstance(validation, int):
        return np.arange(count - validation), np.arange(count - validation, count)
    if not 0 <= validation < 1:
        raise InputError(f"the validation share must be at least 0 and below 1, not {validation}")
    order = np.random.default_rng(seed).permutation(count)
    held_out = min(math.ceil(round(count * validation, 6)), count - 1)
    return np.sort(order[held_out:]), np.sort(order[:held_out])


@dataclass(frozen=True)
class Loader(Sequence[Batch]):
    """This rank's share of each batch. While it is iterated, threads load the next few."""

    samples: Samples
    batches: Sequence[Array]

    @staticmethod
    def of(samples: Samples, order: Array, size: int, ranks: Ranks) -> Loader:
        starts = range(0, len(order), size)
        return Loader(samples, [ranks.share(order[start : start + size]) for start in starts])

    def __len__(self) -> int:
        return len(self.batches)

    def __getitem__(self, place: Any) -> Any:
        if isinstance(place, slice):
            return replace(self, batches=self.batches[place])
        return self.samples.inputs(self.batches[place]), self.samples.targets[self.batches[place]]

    def __iter__(self) -> Iterator[Batch]:
        with ThreadPoolExecutor(_LOADING_THREADS) as pool:
            loading: deque[Future[Batch]] = deque()
            for place in range(len(self)):
                loading.append(pool.submit(self.__getitem__, place))
                if len(loading) > _LOADING_THREADS:
                    yield loading.popleft().result()
            yield from (future.result() for future in loading)
