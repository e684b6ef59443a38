"""Tables for people and JSON for programs."""

from __future__ import annotations

import json
import re
import sys
from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from anydnn.runtime import Device

# Control codes, line separators, overrides of the writing direction, and lone surrogates.
_CONTROLS = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2, allow_nan=False))


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    columns = (Column(Text(header), overflow="fold") for header in headers)
    table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for row in rows:
        table.add_row(*(Text(printable(str(cell))) for cell in row))  # Text is never markup.
    console = Console()
    if not console.is_terminal:
        console.width = 10_000  # Whoever reads a pipe wants a row on each line.
    with console.capture() as captured:
        console.print(table)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()))


def print_facts(facts: Iterable[tuple[str, object]]) -> None:
    """A name and its value on each line."""
    facts = list(facts)
    width = max(len(name) for name, _ in facts)
    for name, value in facts:
        print(printable(f"{name:{width}}  {value}"))


def print_note(text: str) -> None:
    print(printable(text), file=sys.stderr)


def printable(text: str) -> str:
    """Names come from model files, and must not drive the terminal."""
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text)


def format_bytes(nbytes: float) -> str:
    for unit in ("bytes", "KiB", "MiB"):
        if nbytes < 1024:
            return f"{nbytes:.4g} {unit}"
        nbytes /= 1024
    return f"{nbytes:.4g} GiB"


def device_record(device: Device) -> dict[str, object]:
    return {"name": device.name, "kind": device.kind, "driver": device.driver}


def device_title(device: Device) -> str:
    return f"{device.name} ({device.driver})"
