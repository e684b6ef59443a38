"""ImageDecoder, which runs on the host."""

from __future__ import annotations

import io

import numpy as np

from anydnn.errors import InputError
from anydnn.onnx.registry import choose, converts
from anydnn.tensor.dtype import Array

# The standard's formats. Some of Pillow's others start a program to do the work.
_FORMATS = ("BMP", "JPEG", "JPEG2000", "PNG", "PPM", "TIFF", "WEBP")


@converts("ImageDecoder")
def image_decoder(encoded: Array, *, pixel_format: str = "RGB") -> Array:
    from PIL import Image

    mode = choose("pixel_format", pixel_format, {"RGB": "RGB", "BGR": "RGB", "Grayscale": "L"})
    try:
        image = Image.open(io.BytesIO(encoded.tobytes()), formats=_FORMATS).convert(mode)
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise InputError(f"its input is no image that can be decoded ({error})") from None
    return np.atleast_3d(np.asarray(image))[..., :: -1 if pixel_format == "BGR" else 1]
