"""Finds a model's bytes and parses them, or says what they are instead."""

from __future__ import annotations

import os
import uuid
import warnings
from contextlib import suppress
from dataclasses import field
from pathlib import Path, PurePosixPath
from typing import NamedTuple, TypeAlias

from google.protobuf.message import DecodeError
from onnx import ModelProto

from anydnn.errors import InputError, ModelError
from anydnn.onnx.reading import hub, wire
from anydnn.onnx.reading.opened import OpenedFile
from anydnn.records import record

Source: TypeAlias = "str | os.PathLike[str] | bytes | bytearray | memoryview | ModelProto"

_LARGEST_PARSED_WHOLE = 1 << 20
_SMALLEST_LEFT = 1 << 16
# The weights of a larger file wait on disk, since a device will hold them a second time.
_LARGEST_IN_MEMORY = 1 << 27

_CONFIGS = ("config.json", "preprocessor_config.json")
_IMPOSTORS = {
    (b"version https://git-lfs",): "a Git LFS pointer; `git lfs pull` fetches the model itself",
    (b"<!doctype", b"<html", b"<?xml"): "an HTML page; download the file, not the page about it",
    (b"pk\x03\x04", b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05"): (
        "a PyTorch file, or another zip archive or pickle; export it with torch.onnx.export"
    ),
    (b"gguf",): "a GGUF file",
    (b"\x1f\x8b",): "a gzip archive; unpack it first",
}


@record
class Provenance:
    """Where a model came from, and so where its external data lies."""

    path: Path | None = None
    address: hub.Address | None = None
    data_files: set[Path] = field(default_factory=set, compare=False)
    """Those that have been located."""

    def locate(self, location: str) -> Path:
        if self.path is None:
            raise ModelError(f"its data is in the file {location!r}, so load the model by its path")
        relative = PurePosixPath(location.replace("\\", "/"))
        outside = ModelError(f"its external data {location!r} lies outside the model's folder")
        if relative.is_absolute() or ".." in relative.parts or "\0" in location:
            raise outside
        if self.address:
            found = self.address.at(self.address.path.parent / relative).download()
        else:
            found = Path(os.path.realpath(self.path.parent / relative))
            # A store of files may link a model and its data alike into one other folder.
            folder, linked = self.path.parent.resolve(), self.path.resolve().parent
            is_inside = found.is_relative_to(folder) or found.is_relative_to(linked)
            if not is_inside and not hub.is_blob_of(folder, found):
                raise outside
        if not os.path.isfile(found):  # noqa: PTH113  (Path.is_file raises if the name is too long)
            raise ModelError(f"its external data file {self.path.parent / relative} is missing")
        self.data_files.add(found)
        return found

    def beside(self, name: str) -> Path | None:
        """A file in the model's folder or, if that is called onnx, in the one above; or None."""
        if self.address:
            return _download_any(_beside(self.address, name))
        if self.path is None:
            return None
        depths = range(1 + (self.path.absolute().parent.name == "onnx"))
        paths = (self.path.parent / (".." * n) / name for n in depths)
        return next(filter(Path.is_file, paths), None)


class Inside(NamedTuple):
    """The weights within a model's own file, which its message has as external data."""

    location: str
    file: OpenedFile
    is_private: bool
    """If not, the user may write to it, so they must be read at once."""


def read_apart(source: Source) -> tuple[ModelProto, Provenance, Inside | None]:
    """As `read`, but a file's large initializers stay out of the message."""
    if not isinstance(source, str | os.PathLike):
        return *read(source), None
    file, origin = _open(source)
    if file.size > _LARGEST_PARSED_WHOLE:
        copy = file.private_copy() if file.size > _LARGEST_IN_MEMORY else None
        inside = Inside(uuid.uuid4().hex, copy or file, copy is not None)

        def part(offset: int, length: int) -> bytes:
            return inside.file.read(offset, length).tobytes()

        with suppress(DecodeError):  # The library then says what the file is.
            rest = wire.with_weights_left(part, file.size, inside.location, _SMALLEST_LEFT)
            return _parse(memoryview(rest), str(source)), origin, inside
    return _parse(file.whole(), str(source)), origin, None


def read(source: Source) -> tuple[ModelProto, Provenance]:
    """A message that the caller may change, and its origin."""
    if isinstance(source, ModelProto):
        proto = ModelProto()
        proto.CopyFrom(source)
        return _checked(proto, "the ModelProto"), Provenance()
    if isinstance(source, bytes | bytearray | memoryview):
        return _parse(memoryview(source), "the model given as bytes"), Provenance()
    if not isinstance(source, str | os.PathLike):
        raise InputError(
            f"a model is a path, bytes, a ModelProto or an {hub.SCHEME} address, "
            f"not a {type(source).__name__}"
        )
    file, origin = _open(source)
    return _parse(file.whole(), str(source)), origin


def _open(source: str | os.PathLike[str]) -> tuple[OpenedFile, Provenance]:
    is_address = isinstance(source, str) and source.startswith(hub.SCHEME)
    path, address = _download(str(source)) if is_address else (Path(source), None)
    return OpenedFile(path), Provenance(path, address)


def _download(source: str) -> tuple[Path, hub.Address]:
    """A new model brings its configs, so that it gives the same results offline."""
    address = hub.Address.parse(source)
    earlier, path = address.cached(), address.download()
    address = address.pinned_to(path)
    for name in _CONFIGS if earlier != str(path) else ():
        for config in _beside(address, name):
            with suppress(ModelError):  # Whoever needs it will ask again.
                config.download()
    return path, address


def _beside(model: hub.Address, name: str) -> list[hub.Address]:
    folders = model.path.parents[: 1 + (model.path.parent.name == "onnx")]
    return [model.at(folder / name) for folder in folders]


def _download_any(addresses: list[hub.Address]) -> Path | None:
    unreachable = None
    for address in addresses:
        try:
            return address.download()
        except hub.UnreachableError:
            unreachable = address
        except hub.AbsentError:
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
