"""Arrays whose rows stay on disk until they are asked for, so that memory does not grow."""

from __future__ import annotations

import math
import shutil
import tempfile
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import IO, Any, cast

import numpy as np
from numpy.lib import format as npy

from anydnn.freeing import finaliser
from anydnn.tensor.dtype import Array

_CHUNK = 1 << 18


@dataclass(frozen=True)
class _Lazy:
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    row: Callable[[int], Array]

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, places: Any) -> Array:
        indices = range(len(self))[places] if isinstance(places, slice) else places
        rows = np.empty((len(indices), *self.shape[1:]), self.dtype)
        for place, index in enumerate(indices):
            rows[place] = self.row(int(index))
        return rows


def lazy(shape: tuple[int, ...], dtype: Any, row: Callable[[int], Array]) -> Array:
    """Of an array it has only the shape, the type, and rows by a slice or by their indices."""
    return cast("Array", _Lazy(shape, np.dtype(dtype), row))


def chunks(array: Array) -> Iterator[tuple[int, Array]]:
    """Runs of rows, each with the index of its first."""
    step = max(1, _CHUNK // max(1, math.prod(array.shape[1:])))
    return ((start, array[start : start + step]) for start in range(0, len(array), step))


def joined(first: Array, second: Array) -> Array:
    if isinstance(first, np.ndarray) and isinstance(second, np.ndarray):
        return np.concatenate([first, second])

    def row(index: int) -> Array:
        part, place = (first, index) if index < len(first) else (second, index - len(first))
        return np.asarray(part[[place]][0])

    shape = len(first) + len(second), *first.shape[1:]
    return lazy(shape, np.result_type(first.dtype, second.dtype), row)


def spooled(member: IO[bytes]) -> Array:
    """An array in NumPy's format, which may be compressed. A large one goes to a temporary file."""
    is_usual = npy.read_magic(member) == (1, 0)
    shape, is_transposed, dtype = npy.read_array_header_1_0(member) if is_usual else ((), 0, None)
    if dtype is None or is_transposed or dtype.kind not in "biuf" or math.prod(shape) < _CHUNK:
        member.seek(0)
        return npy.read_array(member, allow_pickle=False)
    file, lock = tempfile.TemporaryFile(), threading.Lock()  # noqa: SIM115
    size = math.prod(shape[1:]) * dtype.itemsize

    def row(index: int) -> Array:
        with lock:
            file.seek(index * size)
            return np.frombuffer(file.read(size), dtype).reshape(shape[1:])

    vars(row)["closing"] = finaliser(file.close)
    shutil.copyfileobj(member, file)
    if file.tell() < size * shape[0]:
        raise ValueError(f"an array of the shape {shape} is cut short")
    return lazy(shape, dtype, row)
