"""Finds image files, and opens them as a viewer would show them."""

from __future__ import annotations

import os
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from anydnn.errors import InputError

SUFFIXES = (
    *(".jpg", ".jpeg", ".jfif", ".png", ".webp", ".bmp"),
    *(".gif", ".pgm", ".ppm", ".tif", ".tiff", ".avif"),
)
# Pillow knows more, but hands some of those to other programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "PPM", "TIFF", "AVIF")


def images_in(folder: str | os.PathLike[str]) -> list[Path]:
    """At any depth, in order. Hidden files, and files of other kinds, are passed over."""

    def refuse(error: OSError) -> None:
        raise InputError(f"{error.filename} cannot be read: {error.strerror}")

    found: list[Path] = []
    top = Path(os.path.realpath(folder))
    seen = {top, *top.parents}  # A link may lead back.
    for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        candidates, folders[:] = sorted(filter(is_visible, folders)), []
        for name in candidates:
            if (target := Path(os.path.realpath(Path(parent, name)))) not in seen:
                seen.add(target)
                folders.append(name)
        found += (Path(parent, n) for n in names if is_visible(n) and n.lower().endswith(SUFFIXES))
    return sorted(found)


def is_visible(name: str) -> bool:
    return not name.startswith(".") and name != "__MACOSX"


def open_image(path: str | os.PathLike[str], mode: str) -> Image.Image:
    """Upright, in 8 bits, and with white behind whatever is transparent."""
    try:
        with Image.open(path, formats=_FORMATS) as file:
            image = ImageOps.exif_transpose(file)
        if image.mode.startswith("I"):  # Converting would clip 16 bits at 255.
            image = Image.fromarray((np.asarray(image) >> 8).clip(0, 255).astype(np.uint8))
        elif image.mode == "F":
            raise ValueError("its pixels are floats, whose range is unknown")
        if image.has_transparency_data:
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA"))
        return image.convert(mode)
    except UnidentifiedImageError:
        reason = f"it is none of {', '.join(_FORMATS)}"
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        reason = getattr(error, "strerror", None) or str(error)
    raise InputError(f"{path} cannot be read as an image: {reason}")
