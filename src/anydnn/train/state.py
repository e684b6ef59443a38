"""A Trainer's own variables. They lie in the model's store, and leave it with the Trainer."""

from __future__ import annotations

import itertools
from dataclasses import replace

import numpy as np

from anydnn.graph.node import Value
from anydnn.network.store import WeightStore
from anydnn.tensor.dtype import Array, computed_as

_serials = itertools.count(1)


class State:
    """A key names a variable in checkpoints. In the store, a prefix keeps Trainers apart."""

    def __init__(self, store: WeightStore) -> None:
        self.store = store
        self.names: dict[str, str] = {}
        """By key."""
        self._prefix = f"trainer {next(_serials)}/"

    def __del__(self) -> None:
        for name in self.names.values():
            self.store.remove(name)

    def __getitem__(self, key: str) -> Value:
        return self.store.variable(self.names[key])

    def add(self, key: str, array: Array) -> str:
        """Returns the variable's name in the store."""
        self.names[key] = self._prefix + key
        self.store.add(self.names[key], array)
        return self.names[key]

    def add_beside(self, weight: str, role: str) -> None:
        """Zeros that are laid out as the weight is, in float32 or better."""
        key, layout = self.key(weight, role), self.store.layout(weight)
        layout = replace(layout, dtype=computed_as(layout.dtype))
        self.names[key] = self._prefix + key
        zeros = np.zeros([int(size) for size in layout.shape], layout.dtype)
        self.store.add(self.names[key], zeros, layout)

    def key(self, weight: str, role: str) -> str:
        return f"{role}/{weight.removeprefix(self._prefix)}"
