"""Finds image files, and opens them as a viewer would show them."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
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
    return [Path(path) for path in files_in(folder) if path.lower().endswith(SUFFIXES)]


def files_in(folder: str | os.PathLike[str]) -> list[str]:
    """At any depth, in order, without hidden ones."""

    def refuse(error: OSError) -> None:
        raise InputError(f"{error.filename} cannot be read: {error.strerror}")

    found: list[str] = []
    top = Path(os.path.realpath(folder))
    seen = {top, *top.parents}  # A link may lead back.
    for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        candidates, folders[:] = sorted(filter(is_visible, folders)), []
        for name in candidates:
            if (target := Path(os.path.realpath(Path(parent, name)))) not in seen:
                seen.add(target)
                folders.append(name)
        found += (parent.rstrip(os.sep) + os.sep + name for name in names if is_visible(name))
    return sorted(found, key=lambda path: path.replace(os.sep, "\0"))


def is_visible(name: str) -> bool:
    return not name.startswith(".") and name != "__MACOSX"


def open_image(path: str | os.PathLike[str], mode: str) -> Image.Image:
    """Upright, in 8 bits, and with white behind whatever is transparent."""
    with _opened(path) as opened:
        image = opened
        if image.mode.startswith("I"):  # Converting would clip 16 bits at 255.
            image = Image.fromarray((np.asarray(image) >> 8).clip(0, 255).astype(np.uint8))
        if image.has_transparency_data:
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA"))
        return image.convert(mode)


def open_mask(path: str | os.PathLike[str]) -> Image.Image:
    """Upright, with a class's number in each pixel: its grey level, or its place in the palette."""
    with _opened(path) as image:
        if os.fspath(path).lower().endswith((".jpg", ".jpeg", ".jfif")):
            raise ValueError("JPEG blurs the classes' numbers in a mask; save it as PNG")
        pixels = np.atleast_3d(np.asarray(image))[..., : 1 if image.mode in ("LA", "PA") else 3]
        if (pixels != pixels[..., :1]).any():
            raise ValueError("a mask needs the classes' numbers, as grey levels or a palette")
        return Image.fromarray(pixels[..., 0].astype(np.int32))


@contextmanager
def _opened(path: str | os.PathLike[str]) -> Iterator[Image.Image]:
    try:
        with Image.open(path, formats=_FORMATS) as file:
            image = ImageOps.exif_transpose(file)
        if image.mode == "F":
            raise ValueError("its pixels are floats, whose range is unknown")
        yield image
        return
    except UnidentifiedImageError:
        reason = f"it is none of {', '.join(_FORMATS)}"
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        reason = getattr(error, "strerror", None) or str(error)
    raise InputError(f"{path} cannot be read as an image: {reason}")
