"""The on-disk cache. Processes may share it, and a damaged or unwritable one costs only time."""

from __future__ import annotations

import hashlib
import os
import secrets
from contextlib import suppress
from pathlib import Path

import platformdirs

_CHECKSUM_BYTES = hashlib.sha256().digest_size


def cache_directory() -> Path:
    return Path(os.environ.get("ANYDNN_CACHE_DIR") or platformdirs.user_cache_dir("anydnn"))


class DiskCache:
    """Checksummed values by key, in a folder that belongs to one `scope`, such as a device."""

    def __init__(self, section: str, scope: str) -> None:
        self._folder = Path(section, _file_name(scope))

    def get(self, key: str) -> bytes | None:
        try:
            contents = self._path(key).read_bytes()
        except OSError:
            return None
        checksum, value = contents[:_CHECKSUM_BYTES], contents[_CHECKSUM_BYTES:]
        return value if checksum == _checksum(key, value) else None

    def put(self, key: str, value: bytes) -> None:
        path = self._path(key)
        draft = path.with_suffix(f".{secrets.token_hex(8)}.partial")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            draft.write_bytes(_checksum(key, value) + value)
            draft.replace(path)
        except OSError:
            with suppress(OSError):
                draft.unlink()

    def _path(self, key: str) -> Path:
        return cache_directory() / self._folder / _file_name(key)


def _file_name(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def _checksum(key: str, value: bytes) -> bytes:
    return hashlib.sha256(key.encode() + value).digest()
