"""Labelled samples, and their batches in an order that a seed fixes."""

from __future__ import annotations

import hashlib
import math
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from anydnn.errors import InputError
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

    def fingerprint(self) -> str:
        """Tells a resumed run whether these are the samples that it started with."""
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

    def inputs(self, indices: Array) -> dict[str, Array]:
        return {name: array[indices] for name, array in self._arrays.items()}


def split(count: int, validation: float, seed: int) -> tuple[Array, Array]:
    """The indices to train on, and those held out."""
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
