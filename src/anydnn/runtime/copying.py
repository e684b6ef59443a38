"""Copies within the host on several cores, since one is many times slower than a GPU's link."""

from __future__ import annotations

import _thread
import os
import threading
from functools import cache
from queue import SimpleQueue

import numpy as np

from anydnn.runtime.locks import holding
from anydnn.tensor.dtype import Array

_MOST_THREADS, _LEAST_PIECE, _LONGEST_PIECE = 8, 2**19, 2**21
_THREADS = min(os.cpu_count() or 1, _MOST_THREADS)


class Piece:
    """Whichever thread comes first copies it. So `finish` may be called again after an exception,
    and serves even if no helper ever comes."""

    def __init__(self, destination: Array, source: Array) -> None:
        self._arrays: tuple[Array, Array] | None = destination, source
        self.nbytes = len(source)
        self._lock = threading.RLock()

    def finish(self) -> None:
        holding(self._lock, self._copy)

    def _copy(self) -> None:
        if self._arrays:
            np.copyto(*self._arrays)
            self._arrays = None


@cache
def _helpers() -> SimpleQueue[Piece]:
    waiting: SimpleQueue[Piece] = SimpleQueue()

    def serve() -> None:
        while True:
            waiting.get().finish()

    for _ in range(_THREADS):
        _thread.start_new_thread(serve, ())
    return waiting


class Copier:
    """Only one thread may use it at a time."""

    def __init__(self) -> None:
        self._pieces: list[Piece] = []

    def start(self, destination: Array, source: Array) -> list[Piece]:
        """Of bytes. The destination may be the longer."""
        destination = destination[: len(source)]
        size = min(max(-(-len(source) // _THREADS), _LEAST_PIECE), _LONGEST_PIECE)
        spans = (slice(start, start + size) for start in range(0, len(source), size))
        pieces = [Piece(destination[span], source[span]) for span in spans]
        self._pieces += pieces
        for piece in pieces:
            _helpers().put(piece)
        return pieces

    def finish(self) -> None:
        """All that were started, even if an exception came between."""
        for piece in self._pieces:
            piece.finish()
        self._pieces = []
