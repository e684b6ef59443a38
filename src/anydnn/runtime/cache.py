"""The on-disk cache. Processes may share it, and a damaged or unwritable one costs only time."""

from __future__ import annotations

import hashlib
import os
import re
import secrets
from contextlib import suppress
from pathlib import Path

import platformdirs

from anydnn.errors import InputError

_HASH = "[0-9a-f]" * 32
SECTIONS = {
    **dict.fromkeys(
        ("programs", "kernels", "sources", "self-checks", "trials", "devices", "tuning"),
        f"{_HASH}/{_HASH}*",
    ),
    "failed": f"*{'[0-9a-f]' * 12}.cl",
}
"""The folder may be one of the user's own, so only files named as anydnn names them count."""

_CHECKSUM_BYTES = hashlib.sha256().digest_size
_USUAL_LIMIT = "2G"
_BLOCK = 4096
_KEPT_SHARE = 0.8
"""Of the limit. Trimming looks at every file, so it leaves room for many more."""
_TALLY = "anydnn-blocks"
"""It has a byte for each block in use. Processes add to it with no lock, by appending."""


def cache_directory() -> Path:
    return Path(os.environ.get("ANYDNN_CACHE_DIR") or platformdirs.user_cache_dir("anydnn"))


def cache_limit() -> int:
    """In bytes, for all but the results of tuning."""
    text = os.environ.get("ANYDNN_CACHE_SIZE", "").strip() or _USUAL_LIMIT
    if not (found := re.fullmatch(r"(\d{1,18}(?:\.\d+)?) *(?:([KMGT])I?)?B?", text.upper())):
        raise InputError(f"ANYDNN_CACHE_SIZE must be a size such as 500M or 2G, not {text!r}")
    return int(float(found[1]) * 1024 ** " KMGT".index(found[2] or " "))


def files_in(section: str) -> dict[Path, os.stat_result]:
    files = {}
    with suppress(OSError):
        for path in (cache_directory() / section).glob(SECTIONS[section]):
            with suppress(OSError):  # Another process may be replacing it.
                files[path] = path.stat()
    return files


class DiskCache:
    """Checksummed values by key, in a folder that belongs to one `scope`, such as a device."""

    def __init__(self, section: str, scope: str) -> None:
        self._folder = Path(section, _file_name(scope))

    def get(self, key: str) -> bytes | None:
        try:
            contents = (path := self._path(key)).read_bytes()
        except OSError:
            return None
        with suppress(OSError):
            os.utime(path)  # Few file systems keep the time of the last read.
        checksum, value = contents[:_CHECKSUM_BYTES], contents[_CHECKSUM_BYTES:]
        return value if checksum == self._checksum(key, value) else None

    def put(self, key: str, value: bytes) -> None:
        if len(value) > cache_limit() * _KEPT_SHARE:
            return
        path = self._path(key)
        draft = path.with_suffix(f".{secrets.token_hex(8)}.partial")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            draft.write_bytes(self._checksum(key, value) + value)
            draft.replace(path)
        except OSError:
            with suppress(OSError):
                draft.unlink()
        else:
            count_in(_CHECKSUM_BYTES + len(value))

    def _path(self, key: str) -> Path:
        return cache_directory() / self._folder / _file_name(key)

    def _checksum(self, key: str, value: bytes) -> bytes:
        checksum = hashlib.sha256(f"{self._folder.name}{key}".encode())
        checksum.update(value)
        return checksum.digest()


def count_in(nbytes: int) -> None:
    """Notes a new file. Past the limit, those that were used longest ago are dropped."""
    limit = cache_limit() // _BLOCK
    with suppress(OSError), (cache_directory() / _TALLY).open("ab", buffering=0) as tally:
        is_unknown = not tally.tell()
        tally.write(bytes(_blocks(nbytes)))
        if is_unknown or tally.tell() > limit:
            before = tally.tell()
            left = _trim(limit)
            tally.truncate(left + max(tally.seek(0, os.SEEK_END) - before, 0))


def _trim(limit: int) -> int:
    """Gives the blocks that are left."""
    files = {path: x for name in SECTIONS.keys() - {"tuning"} for path, x in files_in(name).items()}
    left = sum(_blocks(status.st_size) for status in files.values())
    for path in sorted(files, key=lambda path: files[path].st_mtime_ns):
        if left <= limit * _KEPT_SHARE:
            break
        with suppress(OSError):
            path.unlink(missing_ok=True)
            left -= _blocks(files[path].st_size)
            if path.parent.name not in SECTIONS:
                path.parent.rmdir()  # if that was its last file
    return left


def _blocks(nbytes: int) -> int:
    return -(-nbytes // _BLOCK)


def _file_name(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]
