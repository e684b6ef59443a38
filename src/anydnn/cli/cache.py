"""`anydnn cache`"""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from anydnn.cli.options import JsonOption
from anydnn.cli.printing import format_bytes, print_json, print_table, printable
from anydnn.errors import InputError
from anydnn.runtime import cache_directory

_HASH = "[0-9a-f]" * 32
# The folder may be one of the user's own, so only files that are named as anydnn names them count.
_SECTIONS = {
    **dict.fromkeys(("kernels", "sources", "devices", "tuning"), f"{_HASH}/{_HASH}*"),
    "failed": f"*{'[0-9a-f]' * 12}.cl",
}


def cache(
    clear: Annotated[
        bool, typer.Option("--clear", help="Delete all but the results of tuning.")
    ] = False,
    clear_tuning: Annotated[bool, typer.Option("--clear-tuning", help="Delete those.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Show where the cache is and what it holds, or empty it."""
    folder, sections, freed = cache_directory(), {}, 0
    for name, pattern in _SECTIONS.items():
        sizes = _sizes(folder / name, pattern)
        if clear_tuning if name == "tuning" else clear:
            freed += sum(sizes.values())
            _delete(list(sizes))
            sizes = {}
        sections[name] = {"files": len(sizes), "bytes": sum(sizes.values())}
    if as_json:
        print_json({"folder": str(folder), "sections": sections, "freed_bytes": freed})
        return
    print(f"{printable(str(folder))}\n")
    rows = ((name, x["files"], format_bytes(x["bytes"])) for name, x in sections.items())
    print_table(("section", "files", "size"), rows)
    if clear or clear_tuning:
        print(f"\nFreed {format_bytes(freed)}")


def _sizes(folder: Path, pattern: str) -> dict[Path, int]:
    sizes = {}
    for path in folder.glob(pattern):
        with suppress(FileNotFoundError):  # Another process may be replacing it.
            sizes[path] = path.stat().st_size
    return sizes


def _delete(paths: list[Path]) -> None:
    try:
        for path in paths:
            path.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"{error.filename} cannot be deleted: {error.strerror}") from None
