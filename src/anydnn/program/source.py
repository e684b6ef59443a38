"""A kernel's text, and how several are joined into one translation unit."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Sequence
from dataclasses import field
from functools import cached_property
from importlib import resources

from anydnn.records import record

FOR_EVERY_DRIVER, _FOR_POCL = (
    resources.files("anydnn.program").joinpath(name).read_text(encoding="utf-8")
    for name in ("prelude.cl", "pocl.cl")
)
PRELUDE = FOR_EVERY_DRIVER + _FOR_POCL

_MACRO = re.compile(r"^\s*#\s*define\s+(?!SHARED_)(\w+)", re.MULTILINE)
"""One that starts with SHARED_ lasts, to tell later kernels that a function is there already."""
_SHARED = re.compile(r"#define SHARED_(\w+)")
_GLOBAL_NAME = re.compile(r"^(?:INLINE\s+\w+\s+|typedef .* )(\w+)[(;]", re.MULTILINE)


@record
class Source:
    """OpenCL C that defines one kernel, called `ENTRY`, and relies on the prelude."""

    template: str
    text: str
    form: str = field(default="", kw_only=True)
    """Which of its template's forms it has, if there are several."""

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256((PRELUDE + self.text).encode()).hexdigest()

    @property
    def entry(self) -> str:
        """The kernel's name in a translation unit."""
        return f"{self.template}_{self.digest[:12]}"

    @property
    def shared_function(self) -> str:
        """The name of one that other kernels in its translation unit may use too, or nothing."""
        return found[1] if (found := _SHARED.search(self.text)) else ""


@record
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


def scoped(text: str, prefix: str = "") -> str:
    """Ends its macros with it, and makes each of its functions and types `OWN(<prefix><name>)`."""
    names = _GLOBAL_NAME.findall(text)
    before = (f"#undef {name}\n#define {name} OWN({prefix}{name})" for name in names)
    after = (f"#undef {name}" for name in sorted({*names, *_MACRO.findall(text)}))
    return "\n".join([*before, text, *after])


def translation_unit(sources: Sequence[Source]) -> str:
    """Joins kernels for one build, keeping each one's macros and functions to itself."""
    if len(sources) == 1 and isinstance(sources[0], UserSource):
        return sources[0].text
    kernels = (f"#define ENTRY {x.entry}\n{scoped(x.text)}\n#undef ENTRY\n" for x in sources)
    return "\n".join([PRELUDE, *kernels])
