"""A file that gives the bytes which it held when it was opened, or an error.

It is read, never mapped: a mapping follows what others write, and kills the process at a
truncation.
"""

from __future__ import annotations

import os
import shutil
import sys
import tempfile
import threading
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from anydnn.errors import ModelError
from anydnn.freeing import finaliser
from anydnn.tensor.dtype import Array

_SAMPLE_BYTES = 1024
_COPIED_AT_ONCE = 1 << 20
_LARGEST_READ = 1 << 30  # macOS refuses 2 GiB at once.


class _Status(NamedTuple):
    contents: tuple[int, int]
    """The size and the time of the last write, which `cp -p` can leave as they were."""
    changed: int
    """The time of the last change of any kind, which no program can set."""
    names: tuple[bool, int]
    """Whether it still has its first name, and how many it has. These too move `changed`."""


class OpenedFile:
    """It stays open, and so outlives being renamed, replaced or deleted."""

    def __init__(self, path: Path, file: Any = None) -> None:
        self._path = path.absolute()
        self._seeking = threading.Lock()
        try:
            self._file = file or path.open("rb", buffering=0)
            self._closing = finaliser(self._file.close)
            self._known = self._status()
        except OSError as error:
            raise ModelError(f"{path} cannot be read: {error.strerror}") from None
        self.size = self._known.contents[0]

    def private_copy(self) -> OpenedFile | None:
        """One with no name, which nobody can change. None if there is no room for it."""
        try:
            with ExitStack() as unless_done:
                copy = unless_done.enter_context(tempfile.TemporaryFile(buffering=0))
                self._file.seek(0)
                shutil.copyfileobj(self._file, copy, _COPIED_AT_ONCE)
                self._check()
                if copy.tell() != self.size:
                    return None
                unless_done.pop_all()
        except OSError:
            return None
        return OpenedFile(self._path, copy)

    def whole(self) -> memoryview:
        if self.size:
            return self.read(0, self.size).data
        try:  # A pipe has no size.
            return memoryview(self._file.readall())
        except OSError as error:
            raise self._unreadable(error) from None

    def read(self, offset: int, length: int) -> Array:
        contents, done = np.empty(length, np.uint8), 0
        try:
            while done < length:
                count = self._read_into(contents[done : done + _LARGEST_READ].data, offset + done)
                if not count:
                    raise self._changed()
                done += count
            self._check()  # A write moves the times before the bytes, so this sees any that we did.
        except OSError as error:
            raise self._unreadable(error) from None
        return contents

    def reader(self, offset: int, length: int) -> Callable[[], Array]:
        """For later. A sample taken now catches another file's bytes where the times cannot."""
        start = length // 2
        end = min(start + _SAMPLE_BYTES, length)
        sample = self.read(offset + start, end - start)

        def read() -> Array:
            contents = self.read(offset, length)
            if not np.array_equal(contents[start:end], sample):
                raise self._changed()
            return contents

        return read

    def _read_into(self, buffer: memoryview, offset: int) -> int:
        if sys.platform != "win32":  # Forked processes share the file's position.
            return os.preadv(self._file.fileno(), [buffer], offset)
        with self._seeking:
            self._file.seek(offset)
            return self._file.readinto(buffer)

    def _status(self) -> _Status:
        own = os.fstat(self._file.fileno())
        try:
            is_in_place = os.path.samestat(own, self._path.stat())
        except OSError:
            is_in_place = False
        names = is_in_place, own.st_nlink
        return _Status((own.st_size, own.st_mtime_ns), own.st_ctime_ns, names)

    def _check(self) -> None:
        known, now = self._known, self._status()
        is_unexplained = now.changed != known.changed and now.names == known.names
        if now.contents != known.contents or is_unexplained:
            raise self._changed()
        self._known = now

    def _changed(self) -> ModelError:
        self._known = self._known._replace(contents=(-1, -1))  # No later change makes up for it.
        return ModelError(f"{self._path} has changed since the model was loaded; load it again")

    def _unreadable(self, error: OSError) -> ModelError:
        return ModelError(f"{self._path} cannot be read: {error.strerror}")
