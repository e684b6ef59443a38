"""The epoch of a fit that has validated best so far, and what had been learned by then."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from anydnn.tensor.dtype import Array
from anydnn.tensor.layout import Layout
from anydnn.train.checkpoint import fitted
from anydnn.train.forward import Forward
from anydnn.train.state import State

_ROLE, _EPOCH = "best", "best/"
"""No weight has an empty name."""


def _rank(record: Mapping[str, float]) -> tuple[float, float]:
    """Lower is better: accuracy decides, where there is one, and then the loss."""
    loss = record["validation_loss"]
    return -record.get("validation_accuracy", 0), math.inf if math.isnan(loss) else loss


class Best:
    def __init__(self, state: State, forward: Forward) -> None:
        self._store, self._forward = state.store, forward
        self._names = {state.key(n, _ROLE): n for n in (*forward.weights, *forward.statistics)}
        self.arrays: dict[str, Array] = {}
        """Its part of a checkpoint. It is replaced whole, so that no interrupt can split it."""

    @property
    def epoch(self) -> int:
        """From 1, or 0 if there is none yet."""
        return int(self.arrays.get(_EPOCH, 0))

    def consider(self, history: Sequence[Mapping[str, float]], *, with_weights: bool) -> None:
        """The last of the history is the epoch that has just ended."""
        if not 0 < self.epoch < len(history) or _rank(history[-1]) < _rank(history[self.epoch - 1]):
            names = self._names if with_weights else {}
            weights = {key: self._store.read(name) for key, name in names.items()}
            self.arrays = weights | {_EPOCH: np.array(len(history), np.int64)}

    def put_back(self) -> None:
        def write() -> None:
            for key in self._names.keys() & self.arrays.keys():
                self._store.write(self._names[key], self.arrays[key])
            self._forward.weights_changed()

        self._store.wholly(write)

    def forget_weights(self) -> None:
        self.arrays = {key: x for key, x in self.arrays.items() if key == _EPOCH}

    def taken_from(self, arrays: dict[str, Array], path: Path) -> dict[str, Array]:
        """Removes its part from a checkpoint's arrays, and gives it if it fits."""
        own = {key: arrays.pop(key) for key in list(arrays) if key.startswith(f"{_ROLE}/")}
        names = self._names if len(own) > 1 else {}
        layouts = {key: self._store.layout(name) for key, name in names.items()}
        layouts[_EPOCH] = Layout.plain(np.dtype(np.int64), ())
        return own and fitted(path, own, layouts)
