"""Reads NumPy's files. Nothing is unpickled."""

from __future__ import annotations

import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import IO

import numpy as np

from anydnn.errors import InputError
from anydnn.tensor.dtype import Array

_NUMPY_SIGNATURES = (b"\x93NUMPY", b"PK")


def read_arrays(
    path: Path, read: Callable[[IO[bytes]], Array] = np.lib.format.read_array
) -> Array | dict[str, Array]:
    """`read` gives one array from its bytes."""
    try:
        with path.open("rb") as file:
            if not file.peek(6).startswith(_NUMPY_SIGNATURES):
                raise ValueError("it is not a .npy or .npz file, nor named as an image")
            if not file.peek(2).startswith(b"PK"):
                return read(file)
            with zipfile.ZipFile(file) as archive:
                names = (name for name in archive.namelist() if name.endswith(".npy"))
                return {name.removesuffix(".npy"): read(archive.open(name)) for name in names}
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror or error}") from None
    except (ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"{path} cannot be read: {error}") from None
