"""A folder of images for each class, and how an image becomes a model's input."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from anydnn.errors import InputError
from anydnn.graph.topology import Port
from anydnn.tensor.dtype import Array, is_float
from anydnn.train.data import Samples

_SUFFIXES = (".bmp", ".gif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp")
_IMAGENET_MEAN, _IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_USUAL_SIZE = 224


@dataclass(frozen=True)
class Preprocessing:
    """The central crop, resized bilinearly, then (pixel / 255 - mean) / std."""

    height: int
    width: int
    channels_last: bool
    mean: tuple[float, ...]
    std: tuple[float, ...]
    """One for each channel: three for RGB, one for grey."""

    @staticmethod
    def for_input(
        port: Port, size: int | None, mean: Sequence[float], std: Sequence[float]
    ) -> Preprocessing:
        """By default with ImageNet's statistics, or for grey with none."""
        shape = port.shape or ()
        if len(shape) != 4 or not is_float(port.dtype) or not {shape[1], shape[3]} & {1, 3}:
            raise InputError(
                "images need an input of floats, of rank 4 and with 1 or 3 channels; "
                f"the input {port.name!r} is {port.dtype} {port.shape}"
            )
        is_last = shape[1] not in (1, 3)
        channels, *sides = (shape[3], *shape[1:3]) if is_last else shape[1:]
        height, width = (n if isinstance(n, int) else size or _USUAL_SIZE for n in sides)
        if size is not None and (height, width) != (size, size):
            raise InputError(f"the model takes images of {height} x {width}, not of size {size}")
        mean = mean or (_IMAGENET_MEAN if channels == 3 else (0.0,))
        std = std or (_IMAGENET_STD if channels == 3 else (1.0,))
        if not {len(mean), len(std)} <= {1, channels} or not min(std) > 0:
            raise InputError(
                f"mean and std need one number or {channels}, and std must be above 0; "
                f"got {list(mean)} and {list(std)}"
            )
        mean, std = (tuple(x) * (3 if channels == 3 and len(x) == 1 else 1) for x in (mean, std))
        return Preprocessing(height, width, is_last, mean, std)

    def to_json(self) -> str:
        fixed = {"resize": "central crop, bilinear", "formula": "(pixel / 255 - mean) / std"}
        return json.dumps(asdict(self) | fixed)

    def read(self, paths: Sequence[Path]) -> Array:
        pixels = np.empty((len(paths), self.height, self.width, len(self.mean)), np.float32)
        for place, path in enumerate(paths):
            pixels[place] = self._pixels(path).reshape(pixels.shape[1:])
        x: Array = (pixels / 255 - np.array(self.mean, np.float32)) / np.array(self.std, np.float32)
        return x if self.channels_last else np.ascontiguousarray(x.transpose(0, 3, 1, 2))

    def _pixels(self, path: Path) -> Array:
        try:
            with Image.open(path) as file:
                image = ImageOps.exif_transpose(file)
            if image.mode.startswith("I;16"):  # Converting would clip it at 255.
                image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
            image = image.convert("RGB" if len(self.mean) == 3 else "L")
            size = self.width, self.height
            return np.asarray(ImageOps.fit(image, size, Image.Resampling.BILINEAR))
        except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
            raise InputError(f"{path} cannot be read as an image: {error}") from None


class ImageSamples(Samples):
    """Each folder in `root` is a class. Hidden files, and files of other kinds, are passed over."""

    def __init__(self, root: Path, input_name: str, preprocessing: Preprocessing) -> None:
        self.preprocessing, self._input_name = preprocessing, input_name
        try:
            folders = sorted(p for p in root.iterdir() if p.is_dir() and not p.name.startswith("."))
            classes = {folder.name: _images_in(folder) for folder in folders}
        except OSError as error:
            raise InputError(f"{error.filename} cannot be read: {error.strerror}") from None
        if len(classes) < 2:
            raise InputError(f"{root} must hold a folder of images for each of two or more classes")
        if empty := [name for name, paths in classes.items() if not paths]:
            raise InputError(f"{root / empty[0]} holds no images ({', '.join(_SUFFIXES)})")
        self.class_names = list(classes)
        self._paths = [path for paths in classes.values() for path in paths]
        self.targets = np.repeat(np.arange(len(classes)), [len(p) for p in classes.values()])

    def inputs(self, indices: Array) -> dict[str, Array]:
        return {self._input_name: self.preprocessing.read([self._paths[n] for n in indices])}


def _images_in(folder: Path) -> list[Path]:
    return sorted(
        path
        for path in folder.rglob("*")
        if path.suffix.lower() in _SUFFIXES
        and not any(part.startswith(".") for part in path.relative_to(folder).parts)
        and not path.is_dir()
    )
