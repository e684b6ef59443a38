"""The files from which kernels are written."""

from __future__ import annotations

import hashlib
from functools import cache
from importlib import resources
from pathlib import Path


@cache
def template_text(file_name: str) -> str:
    """Of a file among the kernels, or at an absolute path."""
    return resources.files("anydnn.kernels").joinpath(file_name).read_text(encoding="utf-8")


@cache
def digest_of_code(*other_folders: Path) -> str:
    """Of all the package's code that has a say in a kernel's text, and of that in these folders."""
    root = Path(__file__).parents[1]
    packages = "compiler", "expr", "kernels", "program", "tensor"
    files = {file for package in packages for file in (root / package).rglob("*")}
    files |= {file for folder in other_folders for file in folder.iterdir()}
    sources = sorted(file for file in files if file.suffix in (".py", ".cl"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in sources)).hexdigest()
