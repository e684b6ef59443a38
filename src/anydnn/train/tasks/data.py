"""Samples, and their batches."""

from __future__ import annotations

import hashlib
import math
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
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
from anydnn.train.tasks.lazy import chunks

LOADING_THREADS = 4


class Samples(ABC):
    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def batch(self, indices: Array) -> Batch:
        """Several threads call it at once. Under MPI there may be no indices."""

    @abstractmethod
    def contents(self) -> Iterable[Array]:
        """What tells any change to any sample."""

    def in_epoch(self, seed: int, epoch: int) -> Samples:
        """As that epoch trains on them, where they are varied at random."""
        return self


class LabelledSamples(Samples):
    """Their `contents` may leave the targets out."""

    targets: Array
    class_names: Sequence[str] | None = None

    def __len__(self) -> int:
        return len(self.targets)

    @abstractmethod
    def inputs(self, indices: Array) -> dict[str, Array]: ...

    def batch(self, indices: Array) -> Batch:
        return self.inputs(indices), self.targets[indices]

    def renumber(self, numbers: Sequence[int], class_names: Sequence[str]) -> None:
        """Class n becomes class `numbers[n]` of these."""
        if self.targets.ndim == 1:
            targets = np.array(numbers)[self.targets]
        else:  # A column for each class.
            targets = np.zeros((len(self), len(class_names)), self.targets.dtype)
            targets[:, list(numbers)] = self.targets
        self.targets, self.class_names = targets, class_names

    def target_chunks(self) -> Iterator[tuple[int, Array]]:
        """Runs of samples' targets, each with the index of its first."""
        return chunks(self.targets)

    def place(self, index: int) -> str:
        """Where a user finds the sample."""
        return f"sample {index}"

    def check(self, start: int, targets: Array, is_bad: Array, rule: str) -> None:
        """Names the first sample with a bad target, among those from `start` on."""
        if is_bad.any():
            where = tuple(np.argwhere(is_bad)[0].tolist())
            found = np.array2string(np.asarray(targets[where]), threshold=8)
            raise InputError(f"{self.place(start + where[0])} has the target {found}, but {rule}")

    def _numbers_of(self, names: Sequence[str], part: Path) -> list[int]:
        places = places_among(names, self.class_names or ())
        for name, found in zip(names, places, strict=True):
            if len(found) != 1:
                raise InputError(f"{part} has the class {name!r}, which the training data has not")
        return [found[0] for found in places]

    def fingerprint(self) -> str:
        """Of the targets and two samples: all that a checkpoint of format 1 need have noted."""
        digest = hashlib.sha256()
        for _, targets in self.target_chunks():
            digest.update(targets.tobytes())
        for array in self.inputs(np.array([0, len(self) - 1])).values():
            digest.update(array.tobytes())
        return f"{len(self)} samples, {digest.hexdigest()[:12]}"


def split(count: int, validation: float, seed: int) -> tuple[Array, Array]:
    """The indices to train on, and those held out: a random share, or for an int the last ones."""
    if isinstance(validation, int):
        return np.arange(count - validation), np.arange(count - validation, count)
    if not 0 <= validation < 1:
        raise InputError(f"the validation share must be at least 0 and below 1, not {validation}")
    order = np.random.default_rng(seed).permutation(count)
    held_out = min(math.ceil(round(count * validation, 6)), count - 1)
    return np.sort(order[held_out:]), np.sort(order[:held_out])


def in_batches(order: Array, size: int) -> list[Array]:
    return [order[start : start + size] for start in range(0, len(order), size)]


@dataclass(frozen=True)
class Loader(Sequence[Batch]):
    """This rank's share of each batch. While it is iterated, threads load the next few."""

    samples: Samples
    batches: Sequence[Array]

    @staticmethod
    def of(samples: Samples, batches: Iterable[Array], ranks: Ranks) -> Loader:
        return Loader(samples, [ranks.share(batch) for batch in batches])

    def __len__(self) -> int:
        return len(self.batches)

    def __getitem__(self, place: Any) -> Any:
        if isinstance(place, slice):
            return replace(self, batches=self.batches[place])
        return self.samples.batch(self.batches[place])

    def __iter__(self) -> Iterator[Batch]:
        with ThreadPoolExecutor(LOADING_THREADS) as pool:
            loading: deque[Future[Batch]] = deque()
            for place in range(len(self)):
                loading.append(pool.submit(self.__getitem__, place))
                if len(loading) > LOADING_THREADS:
                    yield loading.popleft().result()
            yield from (future.result() for future in loading)
