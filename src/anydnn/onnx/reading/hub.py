"""Files of the Hugging Face hub: their addresses, their download and its cache."""

from __future__ import annotations

import re
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any

from anydnn.errors import InputError, ModelError
from anydnn.records import record

SCHEME = "hf://"


class AbsentError(ModelError):
    """The hub has no such file."""


class UnreachableError(ModelError):
    """The hub did not answer, and the download cache does not know whether it has the file."""


@record
class Address:
    kind: str
    repository: str
    revision: str | None
    path: PurePosixPath

    @staticmethod
    def parse(text: str) -> Address:
        from huggingface_hub import parse_hf_uri

        form = f"{text!r} must have the form {SCHEME}owner/repo/path.onnx"
        try:
            uri = parse_hf_uri(text)
        except ValueError as error:
            raise InputError(f"{form}: {error}") from None
        if uri.is_bucket or not uri.path_in_repo:
            raise InputError(form)
        return Address(uri.type, uri.id, uri.revision, PurePosixPath(uri.path_in_repo))

    def __str__(self) -> str:
        kind = "" if self.kind == "model" else f"{self.kind}s/"
        revision = f"@{self.revision}" if self.revision else ""
        return f"{SCHEME}{kind}{self.repository}{revision}/{self.path}"

    def at(self, path: PurePosixPath) -> Address:
        return replace(self, path=path)

    def pinned_to(self, download: Path) -> Address:
        """At the commit that a download came from, since a branch may move before the next."""
        snapshot = download.parts[: -len(self.path.parts)][-2:]
        return replace(self, revision=snapshot[1]) if snapshot[:-1] == ("snapshots",) else self

    def cached(self) -> object:
        """The path in the cache, a mark that the hub lacks the file, or None if unknown."""
        from huggingface_hub import try_to_load_from_cache

        return try_to_load_from_cache(self.repository, str(self.path), **self._where)

    def cached_neighbours(self) -> list[str]:
        """The files of its repository that are in the cache."""
        from huggingface_hub import snapshot_download

        try:
            root = Path(snapshot_download(self.repository, local_files_only=True, **self._where))
        except OSError:
            return []
        return [path.relative_to(root).as_posix() for path in root.rglob("*") if path.is_file()]

    @property
    def _where(self) -> dict[str, Any]:
        kind = {} if self.kind == "model" else {"repo_type": self.kind}
        return {"revision": self.revision, **kind}

    def download(self) -> Path:
        from huggingface_hub import hf_hub_download
        from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

        try:
            return Path(hf_hub_download(self.repository, str(self.path), **self._where))
        except Exception as error:  # The hub passes on those of its HTTP and Xet libraries.
            kind = AbsentError if isinstance(error, EntryNotFoundError) else ModelError
            if isinstance(error, LocalEntryNotFoundError) and self.cached() is None:
                kind = UnreachableError
            raise kind(f"{self} cannot be downloaded: {str(error) or repr(error)}") from error


def files_in(text: str) -> list[PurePosixPath]:
    """Those under the address of a repository or of a folder in one, relative to it.

    If the hub cannot be asked, they are those in the download cache.
    """
    from huggingface_hub import list_repo_files

    address = Address.parse(f"{text}/any")
    try:
        names = list_repo_files(address.repository, **address._where)
    except Exception as error:  # The hub passes on those of its HTTP library.
        if not (names := address.cached_neighbours()):
            raise ModelError(f"{text} cannot be listed: {str(error) or repr(error)}") from error
    folder, paths = address.path.parent, map(PurePosixPath, names)
    return [path.relative_to(folder) for path in paths if path.is_relative_to(folder)]


def is_blob_of(folder: Path, file: Path) -> bool:
    """Whether `folder` is in a snapshot of a download cache, which keeps contents in `file`.

    Neither path may hold a link. A repository has its own blobs, and shares those of the cache.
    """
    for snapshots in folder.parents:
        repository = snapshots.parent
        if snapshots.name == "snapshots" and re.fullmatch("[a-z]+--.+", repository.name):
            is_shared = file.parent.parent == repository.parent / "blobs"
            if file.is_relative_to(repository / "blobs") or (
                is_shared and re.fullmatch("[0-9a-f]{2}", file.parent.name)
            ):
                return True
    return False
