"""Makes the Model that a session's options describe."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import numpy as np
from onnx import TensorProto, numpy_helper
from onnx.external_data_helper import ExternalDataInfo, uses_external_data

from anydnn.errors import Error, InputError, ModelError, UnsupportedError
from anydnn.onnx.importing import randomness
from anydnn.onnx.reading import hub
from anydnn.onnx.reading.opened import OpenedFile
from anydnn.onnx.reading.source import Provenance, Source, read
from anydnn.onnx.serving.editing import graphs_in
from anydnn.onnx.serving.model import Model, load
from anydnn.onnxruntime import exceptions
from anydnn.onnxruntime.environment import shared
from anydnn.onnxruntime.exceptions import also, refusal
from anydnn.onnxruntime.options import SessionOptions

_DATA_FOLDER = "session.model_external_initializers_file_folder_path"


def loaded(source: Source, options: SessionOptions, keywords: dict[str, Any]) -> Model:
    """`keywords` are those of `load`, and have the last word."""
    threads = options.intra_op_num_threads if options.use_per_session_threads else shared.threads
    implied: dict[str, Any] = {
        "threads": threads if threads > 0 else None,
        "profile": options.enable_profiling,
    }
    if (copy := options.optimized_model_filepath).endswith(".ort"):
        raise refusal(f"writing {copy}", "only onnxruntime reads and writes that format")
    try:
        model = load(_with_given_data(source, options), **implied | keywords)
    except Error as error:
        raise also(_kind_of(error, source), error) from None
    if options._is_cancelled:
        raise exceptions.ModelLoadCanceled("loading was cancelled through the session's options")
    if shared.seed is not None:
        randomness.add_state(model.store)
        model.store.write(randomness.STATE, np.array([0, shared.seed], np.uint64))
    if copy:  # anydnn's optimised form is no ONNX, so whoever loads this gets the model as it was.
        model.save(copy)
    return model


def _kind_of(error: Error, source: Source) -> type[Error]:
    if isinstance(error, UnsupportedError):
        return exceptions.NotImplemented
    is_path = isinstance(source, str | os.PathLike) and not str(source).startswith(hub.SCHEME)
    if is_path and not os.path.exists(source):  # type: ignore[arg-type]  # noqa: PTH110
        return exceptions.NoSuchFile
    if not isinstance(error, ModelError):
        return exceptions.InvalidArgument if isinstance(error, InputError) else exceptions.Fail
    try:
        read(source)
    except Error:
        return exceptions.InvalidProtobuf
    return exceptions.InvalidGraph


def _with_given_data(source: Source, options: SessionOptions) -> Source:
    """A model whose initializers come in part from the options has them all in its message."""
    folder = options._entries.get(_DATA_FOLDER)
    if not (options._initializers or options._files or folder):
        return source
    proto, origin = read(source)
    origin = Provenance(Path(folder, "model.onnx")) if folder else origin
    for graph in graphs_in(proto.graph):
        for tensor in graph.initializer:
            if graph is proto.graph and tensor.name in options._initializers:
                _replace(tensor, options._initializers[tensor.name].numpy())
            elif uses_external_data(tensor):
                _take_in(tensor, origin, options._files)
    return proto


def _replace(tensor: TensorProto, array: Any) -> None:
    given = numpy_helper.from_array(array, tensor.name)
    if (given.data_type, given.dims) != (tensor.data_type, tensor.dims):
        raise InputError(
            f"the initializer {tensor.name!r} has another type or shape in the model than "
            f"{array.dtype} {array.shape}"
        )
    tensor.CopyFrom(given)


def _take_in(tensor: TensorProto, origin: Provenance, files: dict[str, memoryview]) -> None:
    where = ExternalDataInfo(tensor)
    start = where.offset or 0
    if (contents := files.get(where.location)) is not None:
        tensor.raw_data = bytes(contents[start:][: where.length])
    else:
        file = OpenedFile(origin.locate(where.location))
        tensor.raw_data = file.read(start, where.length or file.size - start).tobytes()
    tensor.ClearField("external_data")
    tensor.ClearField("data_location")
