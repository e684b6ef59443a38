"""Adapter files: all that a tuned model has and the file that it was loaded from has not.

They are safetensors. `weight/NAME` is a tensor that is new or has changed. `left/NAME` times
`right/NAME`, scaled, is added to the weight NAME. `graph` is there if the graph has changed.
"""

from __future__ import annotations

import hashlib
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np
from google.protobuf.message import DecodeError
from onnx import ModelProto
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from anydnn.errors import InputError, UnsupportedError
from anydnn.files import check_writable, replacing
from anydnn.network.keys import digest_of
from anydnn.onnx.serving.editing import Draft
from anydnn.tensor.dtype import Array, computed_as, float64

FORMAT = 1
_FORMAT_KEY, _NOTES_KEY = "anydnn_adapter_format", "anydnn_adapter"
_LARGEST_GRAPH = 2**31


def is_same(a: Array, b: Array) -> bool:
    """Bit for bit."""
    if a is b or (a.dtype, a.shape) != (b.dtype, b.shape):
        return a is b
    bits = a.dtype if a.dtype.hasobject else np.uint8
    return np.array_equal(np.ravel(a).view(bits), np.ravel(b).view(bits))


@dataclass(frozen=True, eq=False)
class Original:
    """A model as it was loaded. It shares its arrays with the model."""

    name: str
    skeleton: bytes
    tensors: Mapping[str, Array]
    metadata: Mapping[str, str]

    @cached_property
    def fingerprint(self) -> str:
        """Of its nodes and tensors. Its notes, and the files that its tensors lie in, are free."""
        proto, nodes = ModelProto.FromString(self.skeleton), hashlib.sha256()
        for node in (*proto.graph.node, *proto.functions):
            nodes.update(node.SerializeToString(deterministic=True))
        tensors = {name: digest_of(self.tensors[name]) for name in sorted(self.tensors)}
        return digest_of([nodes.digest(), tensors])


class Factored(NamedTuple):
    """A weight as `base` + `scale` * `left` (rows, rank) @ `right` (rank, ...)."""

    scale: float
    base: Array
    left: Array
    right: Array

    def merged(self) -> Array:
        """In float64, so that the host and the device round it alike."""
        total = np.tensordot(self.left.astype(float64), self.right.astype(float64), 1)
        total *= self.scale
        total += self.base
        return total.astype(computed_as(self.base.dtype)).astype(self.base.dtype, copy=False)


class _Notes(msgspec.Struct):
    model: str
    fingerprint: str
    scales: dict[str, float]
    removed: list[str]
    metadata: dict[str, str] | None


def write(
    path: Path,
    original: Original,
    skeleton: bytes,
    tensors: Mapping[str, Array | Factored],
    metadata: Mapping[str, str],
) -> None:
    """The file appears whole or not at all."""
    check_writable(path)
    arrays, scales = {}, {}
    for name, x in tensors.items():
        if isinstance(x, Factored):
            scales[name], x, arrays[f"left/{name}"], arrays[f"right/{name}"] = x
        if name not in original.tensors or not is_same(x, original.tensors[name]):
            arrays[f"weight/{name}"] = x
    if skeleton != original.skeleton:
        arrays["graph"] = np.frombuffer(zlib.compress(skeleton), np.uint8)
    removed = [name for name in original.tensors if name not in tensors]
    changed = None if metadata == original.metadata else dict(metadata)
    notes = _Notes(original.name, original.fingerprint, scales, removed, changed)
    header = {_FORMAT_KEY: str(FORMAT), _NOTES_KEY: msgspec.json.encode(notes).decode()}
    contents = save({key: np.asarray(x, order="C") for key, x in arrays.items()}, header)
    with replacing(path) as file:
        file.write(contents)


def apply(path: Path, original: Original, draft: Draft) -> None:
    """Makes the original's draft the tuned model."""
    try:
        with safe_open(path, "numpy") as file:
            notes = _notes_of(path, file.metadata() or {})
            if notes.fingerprint != original.fingerprint:
                raise InputError(
                    f"{path} fits another model: it was trained on {notes.model} with the "
                    f"fingerprint {notes.fingerprint[:12]}, but {original.name} has "
                    f"{original.fingerprint[:12]}. Their graphs or weights differ"
                )
            _take_up({key: file.get_tensor(key) for key in file.keys()}, notes, draft)  # noqa: SIM118
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror or error}") from None
    except (SafetensorError, DecodeError, zlib.error, KeyError, TypeError, ValueError) as error:
        raise InputError(f"{path} is truncated, corrupt or not an adapter ({error})") from None


def _notes_of(path: Path, header: Mapping[str, str]) -> _Notes:
    if _FORMAT_KEY not in header:
        raise InputError(f"{path} is a safetensors file, but not from a Trainer's save_adapter")
    if (version := int(header[_FORMAT_KEY])) > FORMAT:
        raise UnsupportedError(
            f"{path} is an adapter of format {version}, but this version of anydnn "
            f"reads up to format {FORMAT}; upgrade it"
        )
    return msgspec.json.decode(header[_NOTES_KEY], type=_Notes)


def _take_up(arrays: Mapping[str, Array], notes: _Notes, draft: Draft) -> None:
    if "graph" in arrays:
        skeleton = zlib.decompressobj().decompress(arrays["graph"].tobytes(), _LARGEST_GRAPH)
        draft.proto = ModelProto.FromString(skeleton)
    for name in notes.removed:
        del draft.weights[name]
    own = (key for key in arrays if key.startswith("weight/"))
    draft.weights |= {key.removeprefix("weight/"): arrays[key] for key in own}
    for name, scale in notes.scales.items():
        factors = arrays[f"left/{name}"], arrays[f"right/{name}"]
        draft.weights[name] = Factored(scale, draft.weights[name], *factors).merged()
    if notes.metadata is not None:
        draft.metadata = notes.metadata
