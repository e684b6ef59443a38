"""Random bits as a pure function of a counter, which each run advances."""

from __future__ import annotations

import secrets
from collections.abc import Sequence

import numpy as np

from anydnn import ops
from anydnn.expr.size import Size
from anydnn.graph.leaves import constant
from anydnn.graph.node import Value
from anydnn.network.store import WeightStore
from anydnn.ops.random import mixed

STATE = "anydnn random state"
"""The variable that holds the count of runs, and the seed of the nodes that name none."""


def add_state(store: WeightStore) -> None:
    if STATE not in store.names:
        store.add(STATE, np.array([0, secrets.randbits(64)], np.uint64))


class RandomStream:
    """The random numbers of one graph."""

    def __init__(self, store: WeightStore) -> None:
        self._store = store
        self._state: Value | None = None
        self.draws = 0
        self.steps: list[Value] = []
        """The step numbers of the loops that are being traced."""

    def key(self, seed: float | None) -> Value:
        if self._state is None:
            add_state(self._store)
            self._state = self._store.variable(STATE)
        self.draws += 1
        key = self._state[1] if seed is None else constant(np.float64(seed).view(np.uint64))
        for counter in (self._state[0], constant(self.draws), *self.steps):
            key = mixed(key, counter)
        return key

    def updates(self) -> dict[str, Value]:
        return {} if self._state is None else {STATE: self._state + constant([1, 0], np.uint64)}

    def uniform(self, shape: Sequence[Size], seed: float | None) -> Value:
        """float32 strictly between 0 and 1."""
        return ops.uniform(self.key(seed), shape)
