"""A model's inputs: from the files that the user names, and otherwise made up."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from anydnn.cli.files import read_inputs
from anydnn.errors import InputError
from anydnn.graph.topology import Port
from anydnn.images import images_in, preprocessing_of
from anydnn.images.files import SUFFIXES
from anydnn.network.feed import dimension_names
from anydnn.onnx import Model
from anydnn.tensor.dtype import Array, is_float

_USUAL_IMAGE = (1, 3, 224, 224)
_SMALL_VOCABULARY = 16


def image_paths(arguments: Sequence[str]) -> list[Path]:
    """The images that the arguments name, or none if they name arrays."""
    paths: list[Path] = []
    others = []
    for argument in arguments:
        if os.path.isdir(argument):  # noqa: PTH112 - Path.is_dir can raise.
            if not (found := images_in(argument)):
                raise InputError(f"{argument} holds no images ({', '.join(SUFFIXES)})")
            paths += found
        elif argument.lower().endswith(SUFFIXES):
            paths.append(Path(argument))
        else:
            others.append(argument)
    if paths and others:
        raise InputError(f"{others[0]} is no image, and so cannot be given along with images")
    return paths


def declared_shapes(model: Model, sizes: Mapping[str, int]) -> dict[str, list[int | str]]:
    """By input, with a name for every free dimension. `sizes` may name no other."""
    declared = {p.name: dimension_names(p, len(p.shape or ())) for p in model.inputs}
    names = {size for shape in declared.values() for size in shape if isinstance(size, str)}
    if unknown := sizes.keys() - names:
        raise InputError(f"the model has the dimensions {sorted(names)}, not {min(unknown)!r}")
    return declared


def example_feed(
    model: Model, arguments: Sequence[str], sizes: Mapping[str, int]
) -> dict[str, Array]:
    if paths := image_paths(arguments):
        batch = preprocessing_of(model).read(paths)
        return {model.inputs[0].name: batch}
    given = read_inputs(arguments, [port.name for port in model.inputs])
    takes_numbers = model.edition.host and all(x.is_plain for x in model.edition.entries)
    if not (model.has_plain_inputs or takes_numbers):
        return given
    missing = [port for port in model.inputs if port.name not in given]
    declared = declared_shapes(model, sizes)
    known: dict[int | str, int] = {}
    for port in filter(_is_like_an_image, missing):
        known |= zip(declared[port.name], _USUAL_IMAGE, strict=True)
    for name in given.keys() & declared.keys():
        known |= zip(declared[name], given[name].shape, strict=False)
    known |= sizes.items()
    random = np.random.default_rng(0)
    for port in missing:
        shape = [n if isinstance(n, int) else known.get(n, 1) for n in declared[port.name]]
        given[port.name] = _made_up(port, shape, random)
    return given


def _is_like_an_image(port: Port) -> bool:
    shape = port.shape or ()
    return len(shape) == 4 and (shape[1] in (1, 3) or "channel" in str(shape[1]))


def _made_up(port: Port, shape: Sequence[int], random: np.random.Generator) -> Array:
    """Floats are noise, and so are tokens. Other integers are 1: an index, a mask or a size."""
    if port.shape is None:
        raise InputError(f"the input {port.name!r} declares no shape, so give it as a file")
    try:
        if is_float(port.dtype):
            return random.standard_normal(shape, np.float32).astype(port.dtype, copy=False)
        if port.name.endswith("input_ids"):
            return random.integers(_SMALL_VOCABULARY, size=shape).astype(port.dtype)
        return np.ones(shape, port.dtype)
    except (MemoryError, ValueError):
        raise InputError(f"the input {port.name!r} is too large to make, at {shape}") from None
