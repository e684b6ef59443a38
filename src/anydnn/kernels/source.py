"""A kernel's text, and how several are joined into one translation unit."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from importlib import resources
from pathlib import Path

HOPPER_MARK = "//HOPPER "
"""Hides an instruction that needs target sm_90a in a PTX comment until the PTX is retargeted."""
RESIDENT_MARK = "//RESIDENT "

_MACRO = re.compile(r"^\s*#\s*define\s+(\w+)", re.MULTILINE)
_GLOBAL_NAME = re.compile(r"^(?:INLINE\s+\w+\s+|enum \{ )(\w+)[( ]", re.MULTILINE)


@cache
def template_text(file_name: str) -> str:
    return resources.files("anydnn.kernels").joinpath(file_name).read_text(encoding="utf-8")


@cache
def generator_version() -> str:
    """A digest of all the code that has a say in a kernel's text."""
    root = Path(__file__).parents[1]
    files = (
        f for name in ("compiler", "expr", "kernels", "tensor") for f in (root / name).rglob("*")
    )
    sources = sorted(file for file in files if file.suffix in (".py", ".cl"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in sources)).hexdigest()


@dataclass(frozen=True)
class Source:
    """OpenCL C that defines one kernel, called `ENTRY`, and relies on the prelude."""

    template: str
    text: str

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256((template_text("prelude.cl") + self.text).encode()).hexdigest()

    @property
    def entry(self) -> str:
        """The kernel's name in a translation unit."""
        return f"{self.template}_{self.digest[:12]}"

    @property
    def needs_sm90a(self) -> bool:
        return HOPPER_MARK in self.text


@dataclass(frozen=True)
class UserSource(Source):
    """A whole program by the user. Its kernel takes bare pointers, and has a grid of its own."""

    name: str
    options: str
    pointers: int
    global_size: tuple[int, ...]
    local_size: tuple[int, ...] | None

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(f"{self.name} {self.options}\n{self.text}".encode()).hexdigest()

    @property
    def entry(self) -> str:
        return self.name


def global_names_in(text: str) -> list[str]:
    """Those of its functions and constants."""
    return _GLOBAL_NAME.findall(text)


def macros_in(text: str) -> list[str]:
    return sorted(set(_MACRO.findall(text)))


def translation_unit(sources: Sequence[Source]) -> str:
    """Joins kernels for one build, keeping each one's macros and functions to itself."""
    if len(sources) == 1 and isinstance(sources[0], UserSource):
        return sources[0].text
    lines = [template_text("prelude.cl")]
    for source in sources:
        renamed = {name: f"{name}_{source.digest[:12]}" for name in global_names_in(source.text)}
        renamed["ENTRY"] = source.entry
        lines += [f"#define {name} {unique}" for name, unique in renamed.items()]
        lines.append(source.text)
        lines += [f"#undef {name}" for name in sorted({*renamed, *macros_in(source.text)})]
    return "\n".join(lines) + "\n"
