"""Writing a file so that it appears whole or not at all."""

from __future__ import annotations

import os
import secrets
import stat
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from anydnn.errors import InputError

_DRAFT = ".anydnn-{}.partial"
_ABANDONED_SECONDS = 24 * 3600


def check_writable(path: Path) -> Path:
    """Raises the InputError that `replacing` would, so that it can come before long work.

    It gives the file itself: writing to a link changes what it points to, and keeps the link.
    """
    with _as_input_error(path):
        target = Path(os.path.realpath(path))
        try:
            mode = target.stat().st_mode
        except FileNotFoundError:
            target.parent.stat()
        else:
            if not stat.S_ISREG(mode):
                raise InputError(f"{path} cannot be written: it is not a plain file")
            # Renaming over a file needs no right to it, and root has every right.
            if not mode & 0o222 or not os.access(target, os.W_OK):
                raise InputError(f"{path} cannot be written: it is read-only")
        if not os.access(target.parent, os.W_OK | os.X_OK):
            raise InputError(f"{path} cannot be written: its folder is read-only")
    return target


@contextmanager
def _as_input_error(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"{path} cannot be written: {error.strerror or error}") from None


@contextmanager
def replacing(path: Path, like: Path | None = None) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` only once it is whole. It gets the owner and the
    permissions of the old file, or of `like`.

    Whoever has the old file open or mapped, or has a hard link to it, keeps the old contents.
    """
    target = check_writable(path)
    draft = target.parent / _DRAFT.format(secrets.token_hex(16))
    try:
        with _as_input_error(path):
            _remove_abandoned_drafts(target.parent)
            with draft.open("xb") as file:
                _copy_access(like or target, draft)
                yield file
                file.flush()
                os.fsync(file.fileno())
            draft.replace(target)
    finally:
        with suppress(OSError):
            draft.unlink()


def _copy_access(source: Path, draft: Path) -> None:
    """As far as this user and the file system allow."""
    with suppress(OSError):
        old = source.stat()
        if sys.platform != "win32":
            with suppress(OSError):
                os.chown(draft, -1, old.st_gid)
                os.chown(draft, old.st_uid, -1)
        draft.chmod(stat.S_IMODE(old.st_mode))


def _remove_abandoned_drafts(folder: Path) -> None:
    """A process that is killed leaves its draft behind."""
    for draft in folder.glob(_DRAFT.format("[0-9a-f]" * 32)):
        with suppress(OSError):
            if time.time() - draft.stat().st_mtime > _ABANDONED_SECONDS:
                draft.unlink()
