"""Which saved batches of kernels a process will want, going by the last that started alike."""

from __future__ import annotations

from collections.abc import Sequence

from anydnn.runtime.cache import DiskCache

_MOST_BATCHES = 8


class Forecast:
    """A wrong one costs only time: kernels are still found by their digests."""

    def __init__(self, disk: DiskCache, occasion: str) -> None:
        self._disk, self._key = disk, f"forecast {occasion!a}"
        self.batches = (disk.get(self._key) or b"").decode().split()
        self._used: list[str] = []

    def note(self, loaded: Sequence[str], compiled: Sequence[str]) -> None:
        """What was compiled last comes first, since a later process may skip earlier programs."""
        self._used = list(dict.fromkeys([*compiled, *self._used, *loaded]))[:_MOST_BATCHES]
        if self._used != self.batches[: len(self._used)]:
            self.batches = self._used
            self._disk.put(self._key, " ".join(self._used).encode())
