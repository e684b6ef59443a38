"""The device with no driver behind it: its memory is NumPy's, and it runs no kernels."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Iterable, Sequence
from typing import Any, NoReturn

import numpy as np

from anydnn.errors import OutOfMemoryError, UnsupportedError
from anydnn.program import Source
from anydnn.runtime.device import Device
from anydnn.runtime.launch import Launch
from anydnn.runtime.memory import Pool
from anydnn.target import Target
from anydnn.tensor.dtype import Array

_ANYTHING = Target("reference", "reference", 1, max_buffer_bytes=sys.maxsize, float64=True)


class ReferenceDevice(Device):
    """A memory's handle is its address."""

    def __init__(self, target: Target = _ANYTHING) -> None:
        limit = target.max_buffer_bytes
        pool = Pool(_host_blocks, total_bytes=sys.maxsize, max_block_bytes=limit, max_spare_bytes=0)
        super().__init__(target, f"NumPy {np.__version__}", pool)

    def flush(self) -> None:
        """Nothing is ever queued."""

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise UnsupportedError("the reference device evaluates with NumPy, and runs no kernels")

    replay = time = _refuse

    def build(self, sources: Iterable[Source]) -> int:
        self._refuse()

    def kernel(self, source: Source) -> Launch:
        self._refuse()

    def _write(self, handle: int, offset: int, array: Array) -> None:
        ctypes.memmove(handle + offset, array.ctypes.data, array.nbytes)

    def _read(self, handle: int, offset: int, array: Array) -> None:
        ctypes.memmove(array.ctypes.data, handle + offset, array.nbytes)

    def _copy(self, source: int, destination: int, start: int, to: int, nbytes: int) -> None:
        ctypes.memmove(destination + to, source + start, nbytes)

    def _zero(self, handle: int, offset: int, nbytes: int) -> None:
        ctypes.memset(handle + offset, 0, nbytes)

    def _wait(self) -> None:
        """Nothing is ever queued."""


def _host_blocks(sizes: Sequence[int]) -> list[tuple[object, int]]:
    try:
        blocks = [np.empty(nbytes, np.uint8) for nbytes in sizes]
    except MemoryError as error:
        raise OutOfMemoryError(str(error)) from error
    return [(contents, contents.ctypes.data) for contents in blocks]
