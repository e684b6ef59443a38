"""Reads inputs from NumPy's files and writes outputs to them. Nothing is unpickled."""

from __future__ import annotations

import os
import zipfile
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from anydnn.errors import InputError
from anydnn.files import replacing
from anydnn.onnx import Model
from anydnn.tensor.dtype import Array, bfloat16
from anydnn.tensor.npy import read_arrays


def read_inputs(arguments: Sequence[str], names: Sequence[str]) -> dict[str, Array]:
    """Arrays that come with no name go, in order, to those of `names` that got no other."""
    named: dict[str, Array] = {}
    unnamed: list[Array] = []
    for argument in arguments:
        label, file = _named(argument)
        contents = read_arrays(Path(file))
        if isinstance(contents, dict):
            if label:
                raise InputError(f"{file} names its own arrays, so give it without '{label}='")
        elif label:
            contents = {label: contents}
        else:
            unnamed.append(contents)
            continue
        if twice := named.keys() & contents.keys():
            raise InputError(f"the input {min(twice)!r} is given twice")
        named |= contents
    free = [name for name in names if name not in named]
    if len(unnamed) > len(free):
        given = len(named) + len(unnamed)
        raise InputError(f"the model has the inputs {list(names)}, but got {given} arrays")
    return named | dict(zip(free, unnamed, strict=False))


def _named(argument: str) -> tuple[str, str]:
    label, separator, file = argument.partition("=")
    is_plain = not separator or os.path.exists(argument)  # noqa: PTH110 - Path.exists can raise.
    return ("", argument) if is_plain else (label, file)


def check_spares_inputs(
    output: Path | None, model: Model | None, inputs: Iterable[str | Path | None]
) -> None:
    """Refuses to write over one of the model's files or another input, under whatever name."""
    if output is None or not os.path.exists(output):  # noqa: PTH110
        return
    own = [model.origin.path, *model.origin.data_files] if model else []
    for given in filter(None, (*own, *inputs)):
        with suppress(OSError):
            if output.samefile(_named(str(given))[1]):
                raise InputError(f"{output} is an input too, and would be lost; name another file")


def write_outputs(path: Path, outputs: Mapping[str, Array]) -> None:
    """NumPy's files lack bfloat16, so it becomes float32."""
    arrays = {n: a.astype(np.float32) if a.dtype == bfloat16 else a for n, a in outputs.items()}
    with replacing(path) as file:
        if path.suffix == ".npy":
            (only,) = arrays.values()
            np.save(file, only, allow_pickle=False)
            return
        # np.savez takes the names as keywords, and so fails on an output called "file".
        with zipfile.ZipFile(file, "w") as archive:
            for name, array in arrays.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, array, allow_pickle=False)
