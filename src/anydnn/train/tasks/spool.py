"""Rows of tokens in a temporary file, so that memory does not grow with the data."""

from __future__ import annotations

import hashlib
import tempfile
import threading
from array import array
from collections.abc import Sequence

import numpy as np

from anydnn.freeing import finaliser
from anydnn.tensor.dtype import Array

_TOKEN = np.dtype(np.int32)


class Spool:
    """Several threads may read it."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._closing = finaliser(self._file.close)
        self._ends, self._digest, self._lock = array("q", [0]), hashlib.sha256(), threading.Lock()

    def __len__(self) -> int:
        return len(self._ends) - 1

    def append(self, row: Sequence[int] | Array) -> None:
        contents = np.asarray(row, _TOKEN).tobytes()
        with self._lock:
            if self._file.tell() != self._ends[-1]:
                self._file.seek(self._ends[-1])
            self._file.write(contents)
            self._ends.append(self._ends[-1] + len(contents))
        self._digest.update(len(contents).to_bytes(8) + contents)

    def __getitem__(self, place: int) -> Array:
        start, end = self._ends[place], self._ends[place + 1]
        with self._lock:
            self._file.seek(start)
            return np.frombuffer(self._file.read(end - start), _TOKEN)

    @property
    def lengths(self) -> Array:
        return np.diff(self._ends) // _TOKEN.itemsize

    def digest(self) -> Array:
        """Bytes that tell any change to any row."""
        return np.frombuffer(self._digest.digest(), np.uint8)


def padded(rows: Sequence[Sequence[int] | Array], fill: int, width: int | None = None) -> Array:
    """Filled on the right, to the width of the longest unless one is given."""
    table = np.full((len(rows), width or max(map(len, rows), default=1)), fill, np.int64)
    for line, row in zip(table, rows, strict=True):
        line[: len(row)] = row
    return table
