"""Reads NumPy's files. Nothing is unpickled."""

from __future__ import annotations

import zipfile
import zlib
from pathlib import Path

import numpy as np

from anydnn.errors import InputError
from anydnn.tensor.dtype import Array

_NUMPY_SIGNATURES = (b"\x93NUMPY", b"PK")


def read_arrays(path: Path) -> Array | dict[str, Array]:
    try:
        with path.open("rb") as file:
            if not file.peek(6).startswith(_NUMPY_SIGNATURES):
                raise ValueError("it is not a .npy or .npz file, nor named as an image")
            contents = np.load(file, allow_pickle=False)
            return contents if isinstance(contents, np.ndarray) else dict(contents)
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror or error}") from None
    except (ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"{path} cannot be read: {error}") from None
