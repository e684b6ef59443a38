"""Copies within the host on several cores, since one is many times slower than a GPU's link."""

from __future__ import annotations

import _thread
import threading
from collections.abc import Callable, Iterator
from functools import cache
from queue import Empty, SimpleQueue

from anydnn.runtime.locks import holding
from anydnn.runtime.workers import usable_cores
from anydnn.tensor.dtype import Array

# More threads, or shorter pieces, lose more in passing the interpreter's lock than they gain.
_MOST_THREADS, _LEAST_PIECE, _LONGEST_PIECE = 6, 2**20, 2**21
_THREADS = min(usable_cores(), _MOST_THREADS)
_PATIENCE_SECONDS = 0.02

Copy = Callable[[Array, Array], None]


class Piece:
    """Whichever thread comes first copies it. So `finish` may be called again after an exception,
    and serves even if no helper ever comes."""

    def __init__(self, destination: Array, source: Array, span: slice, copy: Copy) -> None:
        self._arrays: tuple[Array, Array] | None = destination[span], source[span]
        self.start, self.nbytes = span.start, len(source[span])
        self._lock, self._way = threading.RLock(), copy

    def finish(self) -> None:
        holding(self._lock, self._copy)

    def _copy(self) -> None:
        if self._arrays:
            self._way(*self._arrays)
            self._arrays = None


@cache
def _helpers() -> SimpleQueue[tuple[Piece, SimpleQueue[Piece]]]:
    """They take a piece, and where to put it once it is copied."""
    waiting: SimpleQueue[tuple[Piece, SimpleQueue[Piece]]] = SimpleQueue()

    def serve() -> None:
        while True:
            piece, copied = waiting.get()
            piece.finish()
            copied.put(piece)

    for _ in range(_THREADS):
        _thread.start_new_thread(serve, ())
    return waiting


def _as_they_come(pieces: list[Piece], copied: SimpleQueue[Piece]) -> Iterator[Piece]:
    left, patience = dict.fromkeys(pieces), _PATIENCE_SECONDS
    while left:
        try:
            piece = copied.get(timeout=patience)
        except Empty:
            piece, patience = next(iter(left)), 0
            piece.finish()
        if piece in left:
            del left[piece]
            yield piece


class Copier:
    """Only one thread may use it at a time."""

    def __init__(self) -> None:
        self._pieces: list[Piece] = []

    def start(self, destination: Array, source: Array, copy: Copy) -> Iterator[Piece]:
        """Of bytes. The destination may be the longer. The result waits for each piece in turn."""
        destination = destination[: len(source)]
        size = min(max(-(-len(source) // _THREADS), _LEAST_PIECE), _LONGEST_PIECE)
        spans = (slice(start, start + size) for start in range(0, len(source), size))
        pieces = [Piece(destination, source, span, copy) for span in spans]
        self._pieces += pieces
        copied: SimpleQueue[Piece] = SimpleQueue()
        for piece in pieces:
            _helpers().put((piece, copied))
        return _as_they_come(pieces, copied)

    def finish(self) -> None:
        """All that were started, even if an exception came between."""
        for piece in self._pieces:
            piece.finish()
        self._pieces = []
