"""The samples that `anydnn train` is given, and which of them it holds out."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from anydnn.cli.files import read_inputs
from anydnn.errors import InputError
from anydnn.images import preprocessing_of
from anydnn.onnx import Model
from anydnn.train.tasks.data import ArraySamples, Samples
from anydnn.train.tasks.folders import parts_of
from anydnn.train.tasks.images import ImageSamples

_USUAL_SHARE = 0.1


def read_samples(
    data: Path,
    validation: str | None,
    model: Model,
    image_settings: dict[str, Any],
    is_by_name: bool,
) -> tuple[Samples, float, Path | None]:
    """The samples, how many to hold out as `split` takes it, and where those came from.

    Unless `is_by_name`, the folders in `data` are the classes whatever they are called.
    """
    names = [port.name for port in model.inputs]
    share, part = _share_or_part(validation)
    if not data.exists() or not (data.is_dir() or data.suffix.lower() == ".npz"):
        raise InputError(f"{data} is neither a folder nor an .npz file")
    if part and part.is_dir() != data.is_dir():
        raise InputError(f"{data} and {part} must both be folders, or both .npz files")
    if not data.is_dir():
        arrays, *others = (
            ArraySamples(read_inputs([str(f)], names), names) for f in (data, part) if f
        )
        return arrays, arrays.append(others[0], part) if part else share, part
    root, own = parts_of(data) if is_by_name else (data, None)
    part = own if validation is None else part
    if part and root.resolve() in (part.resolve(), *part.resolve().parents):
        raise InputError(f"{part} cannot be held out, since all of {root} is trained on")
    preprocessing = preprocessing_of(model, **image_settings)
    images = ImageSamples(root, names[0], preprocessing, as_spelled=not is_by_name)
    return images, images.append(part) if part else share, part


def _share_or_part(validation: str | None) -> tuple[float, Path | None]:
    try:
        return _USUAL_SHARE if validation is None else float(validation), None
    except ValueError:
        if not (part := Path(str(validation))).exists():
            raise InputError(
                f"--validation {validation} is no share such as 0.1, no folder and no file"
            ) from None
        return 0.0, part
