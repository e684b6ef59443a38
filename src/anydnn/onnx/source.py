"""Finds a model's bytes and parses them, or says what they are instead."""

from __future__ import annotations

import mmap
import os
import warnings
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import TypeAlias

from google.protobuf.message import DecodeError
from onnx import ModelProto

from anydnn.errors import InputError, ModelError

Source: TypeAlias = "str | os.PathLike[str] | bytes | bytearray | memoryview | ModelProto"

_HUB = "hf://"
_IMPOSTORS = {
    (b"version https://git-lfs",): "a Git LFS pointer; `git lfs pull` fetches the model itself",
    (b"<!doctype", b"<html", b"<?xml"): "an HTML page; download the file, not the page about it",
    (b"pk\x03\x04", b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05"): (
        "a PyTorch file, or another zip archive or pickle; export it with torch.onnx.export"
    ),
    (b"gguf",): "a GGUF file",
    (b"\x1f\x8b",): "a gzip archive; unpack it first",
}


class _AbsentError(ModelError):
    """The hub has no such file."""


class _UnreachableError(ModelError):
    """The hub did not answer, and the download cache does not know whether it has the file."""


@dataclass(frozen=True)
class Origin:
    """Where a model came from, and so where its external data lies."""

    path: Path | None = None
    address: str | None = None

    def locate(self, location: str) -> Path:
        if self.path is None:
            raise ModelError(f"its data is in the file {location!r}, so load the model by its path")
        relative = PurePosixPath(location.replace("\\", "/"))
        outside = ModelError(f"its external data {location!r} lies outside the model's folder")
        if relative.is_absolute() or ".." in relative.parts or "\0" in location:
            raise outside
        if self.address:
            return _download(f"{self.address.rpartition('/')[0]}/{relative}")
        found = Path(os.path.realpath(self.path.parent / relative))
        # A download cache links a model and its data alike into one other folder.
        folders = (self.path.parent.resolve(), self.path.resolve().parent)
        if not any(found.is_relative_to(folder) for folder in folders):
            raise outside
        if not os.path.isfile(found):  # noqa: PTH113  (Path.is_file raises if the name is too long)
            raise ModelError(f"its external data file {self.path.parent / relative} is missing")
        return found

    def beside(self, name: str) -> Path | None:
        """A file in the model's folder or, if that is called onnx, in the one above; or None."""
        if self.path is None:
            return None
        is_nested = Path(self.address or self.path.absolute()).parent.name == "onnx"
        depths = range(1 + is_nested)
        if self.address:
            return _download_any([f"{self.address.rsplit('/', 1 + n)[0]}/{name}" for n in depths])
        paths = (self.path.parent / (".." * n) / name for n in depths)
        return next(filter(Path.is_file, paths), None)


def read(source: Source) -> tuple[ModelProto, Origin]:
    """A message that the caller may change, and its origin."""
    if isinstance(source, ModelProto):
        proto = ModelProto()
        proto.CopyFrom(source)
        return _checked(proto, "the ModelProto"), Origin()
    if isinstance(source, bytes | bytearray | memoryview):
        return _parse(memoryview(source), "the model given as bytes"), Origin()
    if not isinstance(source, str | os.PathLike):
        raise InputError(
            f"a model is a path, bytes, a ModelProto or an {_HUB} address, "
            f"not a {type(source).__name__}"
        )
    address = source if isinstance(source, str) and source.startswith(_HUB) else None
    path = _download(address) if address else Path(source)
    return _parse(_contents(path), str(source)), Origin(path, address)


def _contents(path: Path) -> memoryview:
    try:
        with path.open("rb") as file:
            if not os.fstat(file.fileno()).st_size:
                return memoryview(file.read())
            return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    except OSError as error:
        raise ModelError(f"{path} cannot be read: {error.strerror}") from None


def _download(address: str) -> Path:
    parts = address.removeprefix(_HUB).split("/", 2)
    if len(parts) < 3 or not all(parts):
        raise InputError(f"{address!r} must have the form {_HUB}owner/repo/path.onnx")
    from huggingface_hub import hf_hub_download, try_to_load_from_cache
    from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

    repository, _, revision = f"{parts[0]}/{parts[1]}".partition("@")
    try:
        return Path(hf_hub_download(repository, parts[2], revision=revision or None))
    except (EntryNotFoundError, OSError, ValueError) as error:
        kind = _AbsentError if isinstance(error, EntryNotFoundError) else ModelError
        if isinstance(error, LocalEntryNotFoundError):
            known = try_to_load_from_cache(repository, parts[2], revision=revision or None)
            kind = _UnreachableError if known is None else _AbsentError
        raise kind(f"{address} cannot be downloaded: {error}") from None


def _download_any(addresses: list[str]) -> Path | None:
    unreachable = ""
    for address in addresses:
        try:
            return _download(address)
        except _UnreachableError:
            unreachable = address
        except (_AbsentError, InputError):
            pass
    if unreachable:
        warnings.warn(
            f"{unreachable} is not cached and the hub cannot be reached, so it is left out",
            stacklevel=1,
        )
    return None


def _parse(contents: memoryview, name: str) -> ModelProto:
    if not contents.nbytes:
        raise ModelError(f"{name} is empty")
    start = bytes(contents[:64]).lstrip().lower()
    proto = ModelProto()
    try:
        proto.ParseFromString(contents)  # type: ignore[arg-type]
        return _checked(proto, name)
    except (DecodeError, ModelError) as error:
        for signatures, description in _IMPOSTORS.items():
            if start.startswith(signatures):
                raise ModelError(f"{name} is not an ONNX model but {description}") from None
        if isinstance(error, ModelError):
            raise
        raise ModelError(f"{name} is truncated, corrupt or not an ONNX model") from None


def _checked(proto: ModelProto, name: str) -> ModelProto:
    if not proto.HasField("graph"):
        raise ModelError(f"{name} holds no graph: it is truncated or not an ONNX model")
    if not proto.opset_import:
        raise ModelError(f"{name} declares no operator set, so it may be truncated")
    return proto
