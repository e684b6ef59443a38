"""How an image becomes a model's input."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field

import numpy as np
from PIL import Image

from anydnn.errors import InputError
from anydnn.images.files import open_image
from anydnn.tensor.dtype import Array

INTERPOLATIONS = {method.name.lower(): method for method in Image.Resampling}
_LARGEST_SIDE = 16_384


@dataclass(frozen=True)
class Variation:
    """A variation of an image, to train on."""

    crop: tuple[float, float, float] | None
    """Its side as a share of the usual crop's; then how far right and down it lies, from 0 to 1."""
    is_mirrored: bool


@dataclass(frozen=True)
class Preprocessing:
    """Resizes, crops the centre to `height` x `width`, then (pixel / 255 - mean) / std."""

    height: int
    width: int
    resize: tuple[int, int]
    """The height and width before the crop. If proportions are kept, one side comes out longer."""
    keep_proportions: bool
    interpolation: str
    mean: tuple[float, ...]
    std: tuple[float, ...]
    """One for each of the input's channels: three for colour, one for grey."""
    bgr: bool = False
    channels_last: bool = False
    dtype: str = "float32"
    origin: str = field(default="", compare=False)
    """Where these settings came from."""

    def __post_init__(self) -> None:
        sides = (self.height, self.width, *self.resize)
        if len(sides) != 4 or not all(type(n) is int and 0 < n <= _LARGEST_SIDE for n in sides):
            raise InputError(f"sizes must be whole numbers from 1 to {_LARGEST_SIDE}, not {sides}")
        if self.resize[0] < self.height or self.resize[1] < self.width:
            raise InputError(f"the crop {sides[:2]} is larger than the resized image {self.resize}")
        if self.interpolation not in INTERPOLATIONS:
            raise InputError(f"{self.interpolation!r} is none of {', '.join(INTERPOLATIONS)}")
        is_finite = all(map(math.isfinite, (*self.mean, *self.std)))
        if len(self.mean) != len(self.std) or not is_finite or not min(self.std) > 0:
            raise InputError(
                "mean and std need a number for each channel, and std must be above 0; "
                f"got {list(self.mean)} and {list(self.std)}"
            )

    def __str__(self) -> str:
        crop, resized = f"{self.height} x {self.width}", "{} x {}".format(*self.resize)
        steps = [
            "grey" if len(self.mean) == 1 else "BGR" if self.bgr else "RGB",
            f"{self.interpolation} resize to {'cover ' * self.keep_proportions}{resized}",
            *[f"central crop of {crop}"] * (self.keep_proportions or crop != resized),
            f"(pixel / 255 - {_listed(self.mean)}) / {_listed(self.std)}",
        ]
        return "; ".join(steps)

    def to_json(self) -> str:
        """What `anydnn train` stores under `preprocessing` in a model's metadata."""
        settings = {name: value for name, value in asdict(self).items() if name != "origin"}
        return json.dumps(settings)

    def read(
        self, paths: Sequence[str | os.PathLike[str]], views: Sequence[Variation | None] = ()
    ) -> Array:
        """A batch with a sample for each file."""
        pixels = np.empty((len(paths), self.height, self.width, len(self.mean)), np.float32)
        for place, path in enumerate(paths):
            image = open_image(path, "RGB" if len(self.mean) == 3 else "L")
            image = self.fitted(image, views[place] if views else None)
            pixels[place] = np.asarray(image).reshape(pixels.shape[1:])
        pixels = pixels[..., ::-1] if self.bgr else pixels
        x = (pixels / 255 - np.array(self.mean, np.float32)) / np.array(self.std, np.float32)
        x = x.round().clip(0, 255) if self.dtype == "uint8" else x
        return np.ascontiguousarray(
            x if self.channels_last else x.transpose(0, 3, 1, 2), self.dtype
        )

    def fitted(
        self,
        image: Image.Image,
        view: Variation | None,
        size: tuple[int, int] | None = None,
        method: Image.Resampling | None = None,
    ) -> Image.Image:
        """Resizes just the part that the crop keeps, however long the image is.

        A mask has a height and width of its own, and a method that mixes no pixels.
        """
        height, width = self.resize
        if self.keep_proportions:
            height, width = (
                max(height, image.height * width // image.width),
                max(width, image.width * height // image.height),
            )
        top, left = (height - self.height) // 2, (width - self.width) // 2
        x0, x1 = (x * image.width / width for x in (left, left + self.width))
        y0, y1 = (y * image.height / height for y in (top, top + self.height))
        if view and view.crop:
            side, right, down = view.crop
            (x0, x1), (y0, y1) = (
                _moved(side * (x1 - x0), right, image.width),
                _moved(side * (y1 - y0), down, image.height),
            )
        method = INTERPOLATIONS[self.interpolation] if method is None else method
        image = image.resize((size or (self.height, self.width))[::-1], method, (x0, y0, x1, y1))
        is_mirrored = view and view.is_mirrored
        return image.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if is_mirrored else image


def _moved(length: float, share: float, whole: int) -> tuple[float, float]:
    start = max(0, whole - length) * share
    return start, min(start + length, whole)


def _listed(numbers: Sequence[float]) -> str:
    texts = [f"{number:.4g}" for number in numbers]
    return texts[0] if len(set(texts)) == 1 else f"[{', '.join(texts)}]"
