"""`anydnn cache`"""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from anydnn.cli.options import JsonOption
from anydnn.cli.printing import format_bytes, print_json, print_table, printable
from anydnn.errors import InputError
from anydnn.runtime.cache import SECTIONS, cache_directory, cache_limit, files_in


def cache(
    clear: Annotated[
        bool, typer.Option("--clear", help="Delete all but the results of tuning.")
    ] = False,
    clear_tuning: Annotated[bool, typer.Option("--clear-tuning", help="Delete those.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Show where the cache is and what it holds, or empty it."""
    folder, limit, sections, freed = cache_directory(), cache_limit(), {}, 0
    for name in SECTIONS:
        sizes = {path: status.st_size for path, status in files_in(name).items()}
        if clear_tuning if name == "tuning" else clear:
            freed += sum(sizes.values())
            _delete(list(sizes))
            sizes = {}
        sections[name] = {"files": len(sizes), "bytes": sum(sizes.values())}
    if as_json:
        totals = {"limit_bytes": limit, "freed_bytes": freed}
        print_json({"folder": str(folder), "sections": sections, **totals})
        return
    print(f"{printable(str(folder))}\n")
    rows = ((name, x["files"], format_bytes(x["bytes"])) for name, x in sections.items())
    print_table(("section", "files", "size"), rows)
    used = sum(x["bytes"] for name, x in sections.items() if name != "tuning")
    print(f"\n{format_bytes(used)} of at most {format_bytes(limit)}, not counting tuning")
    if clear or clear_tuning:
        print(f"\nFreed {format_bytes(freed)}")


def _delete(paths: list[Path]) -> None:
    try:
        for path in paths:
            path.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"{error.filename} cannot be deleted: {error.strerror}") from None
