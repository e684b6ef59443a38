"""A Trainer's own variables. They lie in the model's store, and leave it with the Trainer."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import replace

import numpy as np

from anydnn.graph.node import Value
from anydnn.network.store import WeightStore
from anydnn.runtime import Device
from anydnn.tensor.dtype import Array, computed_as
from anydnn.tensor.layout import Layout


class State:
    """A key names a variable in checkpoints. In the store, a prefix keeps Trainers apart."""

    def __init__(self, store: WeightStore) -> None:
        self.store = store
        self.names: dict[str, str] = {}
        """By key."""
        self._prefix = f"trainer {next(store.serials)}/"
        self._added: list[str] = []
        self._leaving = store.removing(self._added)

    def __getitem__(self, key: str) -> Value:
        return self.store.variable(self.names[key])

    def add(self, key: str, array: Array, layout: Layout | None = None) -> str:
        """Returns the variable's name in the store."""
        self._added.append(self._prefix + key)
        self.store.add(self._prefix + key, array, layout, owner=self._prefix)
        self.names[key] = self._prefix + key
        return self.names[key]

    def add_beside(self, weight: str, role: str) -> None:
        """Zeros that are laid out as the weight is, in float32 or better."""
        key, layout = self.key(weight, role), self.store.layout(weight)
        layout = replace(layout, dtype=computed_as(layout.dtype))
        self.add(key, np.zeros([int(size) for size in layout.shape], layout.dtype), layout)

    def remember(self, names: Iterable[str], device: Device) -> Callable[[], None]:
        """Copies variables of the store within the device, and gives what writes them back."""
        copies = {name: self.store.snapshot(name, device) for name in names}

        def write_back() -> None:
            for name, copy in copies.items():
                self.store.write(name, copy())

        return write_back

    def key(self, weight: str, role: str) -> str:
        return f"{role}/{weight.removeprefix(self._prefix)}"
