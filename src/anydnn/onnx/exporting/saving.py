"""Writes a model back as plain ONNX."""

from __future__ import annotations

import glob
import os
import uuid
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import numpy as np
from onnx import ModelProto, TensorProto, helper, numpy_helper
from onnx.external_data_helper import set_external_data, uses_external_data

from anydnn.errors import InputError
from anydnn.files import check_writable, replacing
from anydnn.onnx.reading import wire
from anydnn.onnx.reading.tensors import TensorReader, code_of
from anydnn.onnx.serving.editing import graphs_in
from anydnn.tensor import dtype as dtypes
from anydnn.tensor.dtype import Array

_LARGEST_INLINE = 2**31 - 2**27  # protobuf's limit, less room for the graph
_SMALLEST_EXTERNAL = 1024
_ALIGNMENT = 4096


def skeleton_of(proto: ModelProto, tensors: TensorReader) -> bytes:
    """Everything but the main graph's initializers. It takes those out of `proto`."""
    proto.graph.ClearField("initializer")
    proto.graph.ClearField("sparse_initializer")
    for graph in graphs_in(proto.graph):
        held = (a.t for node in graph.node for a in node.attribute if a.HasField("t"))
        for tensor in filter(uses_external_data, (*graph.initializer, *held)):
            tensor.CopyFrom(numpy_helper.from_array(tensors.dense(tensor), tensor.name))
    return proto.SerializeToString()


def save(
    skeleton: bytes, initializers: Mapping[str, Array], metadata: Mapping[str, str], path: Path
) -> None:
    target = check_writable(path)
    proto = ModelProto.FromString(skeleton)
    helper.set_model_props(proto, dict(metadata))
    outdated, data = _own_data_files(target), None
    for old in outdated:
        check_writable(old)
    if len(skeleton) + sum(array.nbytes for array in initializers.values()) > _LARGEST_INLINE:
        if target.parent != path.parent.resolve():
            raise InputError(
                f"{path} cannot be written: it links into another folder, and a model of this size "
                f"needs a file of data beside it; save to {target} itself"
            )
        # A fresh name, so that the model being replaced keeps its own data until it is.
        data = target.parent / f"{target.name}.{uuid.uuid4().hex[:8]}.data"
        with replacing(data, like=target) as file:
            tensors = (numpy_helper.from_array(x, name) for name, x in initializers.items())
            proto.graph.initializer.extend(_moved_to(file, data.name, t) for t in tensors)
    try:
        with replacing(path) as file:
            _write(file, proto, {} if data else initializers)
    except InputError:
        if data:
            data.unlink()
        raise
    for data in outdated:
        with suppress(OSError):  # Windows keeps a file that is still open.
            data.unlink()


def _write(file: BinaryIO, proto: ModelProto, initializers: Mapping[str, Array]) -> None:
    """The bytes that protobuf would give, with one initializer in memory at a time."""
    parts: list[bytes | Array] = []
    for name, array in initializers.items():
        if array.dtype in dtypes.ALL:
            empty = TensorProto(name=name, dims=array.shape, data_type=code_of(array.dtype))
            start = empty.SerializeToString() + wire.head(wire.RAW_DATA, array.nbytes)
            parts += [wire.head(wire.INITIALIZER, len(start) + array.nbytes), start, array]
        else:
            whole = numpy_helper.from_array(np.asarray(array), name).SerializeToString()
            parts += [wire.head(wire.INITIALIZER, len(whole)), whole]
    before, after = wire.around(proto.graph.SerializeToString(), wire.INITIALIZER)
    parts = [before, *parts, after]
    length = sum(len(part) if isinstance(part, bytes) else part.nbytes for part in parts)
    proto.ClearField("graph")
    before, after = wire.around(proto.SerializeToString(), wire.GRAPH)
    for part in (before, wire.head(wire.GRAPH, length), *parts, after):
        file.write(part if isinstance(part, bytes) else np.ravel(part).view(np.uint8).data)


def _own_data_files(path: Path) -> list[Path]:
    """Those that an earlier `save` wrote for the model which is now at `path`."""
    try:
        found = list(path.parent.glob(f"{glob.escape(path.name)}.{'[0-9a-f]' * 8}.data"))
        model = path.read_bytes() if found and path.is_file() else b""
    except OSError:
        return []
    return [data for data in found if os.fsencode(data.name) in model]


def _moved_to(file: BinaryIO, location: str, tensor: TensorProto) -> TensorProto:
    contents = tensor.raw_data
    if len(contents) < _SMALLEST_EXTERNAL:
        return tensor
    offset = file.seek(-file.tell() % _ALIGNMENT, os.SEEK_CUR)
    file.write(contents)
    set_external_data(tensor, location, offset, len(contents))
    tensor.ClearField("raw_data")
    return tensor
