"""How a kernel's bad index becomes an error, for those whom it concerns and no one else."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple, Protocol

import numpy as np

from anydnn.errors import InputError
from anydnn.runtime.memory import Memory
from anydnn.tensor.dtype import Array


class _Reader(Protocol):
    def read(self, memory: Memory, out: Array) -> None: ...


class FaultWord:
    """Where one thread's runs of one program report. Once it is set, it is never used again."""

    def __init__(self, memory: Memory, device: _Reader, messages: Sequence[str]) -> None:
        self.memory = memory
        self.thread = threading.current_thread()
        self.queued = 0
        self.cleared = 0
        """So many of the queued runs are known to have met no fault."""
        self.message: str | None = None
        """The fault, once it has been raised."""
        self.is_awaited = False
        """Whether the only run in doubt is one whose caller waits for it."""
        self._device, self._messages = device, messages

    def doubt(self) -> Doubt:
        """Counts a run whose kernels have all been queued."""
        self.queued += 1
        return Doubt(self, self.queued)

    def check(self, runs: int) -> None:
        """Waits, and raises unless the first so many runs are sound."""
        if runs > self.cleared and self.message is None:
            queued, code = self.queued, np.empty((), np.int32)
            self._device.read(self.memory, code)
            if code:
                self.message = self._messages[int(code) - 1]
            else:
                self.cleared = max(self.cleared, queued)
        if runs > self.cleared:
            raise InputError(self.message)

    def dismiss(self) -> None:
        """For a run whose caller was interrupted while waiting. Its fault concerns no one else."""
        with suppress(InputError):
            self.check(self.queued)

    @property
    def is_ours(self) -> bool:
        """What a thread left behind falls to whoever comes next."""
        return self.thread is threading.current_thread() or not self.thread.is_alive()


class Doubt(NamedTuple):
    """A result is sound only if the first `runs` runs left `word` alone."""

    word: FaultWord
    runs: int


def unsettled(doubts: Iterable[Doubt]) -> tuple[Doubt, ...]:
    """The latest for each word, so that a chain of runs does not gather ever more."""
    latest: dict[FaultWord, int] = {}
    for word, runs in doubts:
        if runs > latest.get(word, word.cleared):
            latest[word] = runs
    return tuple(map(Doubt._make, latest.items()))


def settle(doubts: Iterable[Doubt]) -> None:
    for word, runs in doubts:
        word.check(runs)


def unreported(words: Iterable[FaultWord]) -> list[Doubt]:
    return [Doubt(x, x.queued) for x in words if x.queued > x.cleared and not x.message]
