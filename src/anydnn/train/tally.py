"""How many steps were really taken. The host counts a step when it queues it, but a fault or an
interrupt may void it later. The device's own count then sets the host right."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from anydnn.runtime import DeviceArray
from anydnn.runtime.faults import FaultWord
from anydnn.train.checkpoint import Progress
from anydnn.train.state import State

TALLY = "tally"
"""The key of the variable that holds `Progress.steps` and `Progress.gathered`."""


class Tally:
    def __init__(self, state: State) -> None:
        self._store = state.store
        self.name = state.add(TALLY, np.zeros(2, np.int64))
        self._words: set[FaultWord] = set()

    def watch(self, outputs: Mapping[str, DeviceArray]) -> None:
        """Notes where the run that gave these would report a fault."""
        self._words.update(doubt.word for doubt in next(iter(outputs.values())).doubts)

    @property
    def has_met_a_fault(self) -> bool:
        """Whether one has been raised since the host's count was last corrected."""
        return any(word.message for word in self._words)

    def steps_taken(self) -> int:
        """By the device's count. It waits."""
        return int(self._store.contents(self.name)[0])

    def correct(self, progress: Progress) -> None:
        """Gives the host the device's count. It waits."""
        progress.steps, progress.gathered = map(int, self._store.contents(self.name))
        self._words = {word for word in self._words if not word.message}

    def set(self, progress: Progress) -> None:
        """Gives the device the host's count."""
        self._store.write(self.name, np.array([progress.steps, progress.gathered], np.int64))
