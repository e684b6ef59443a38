"""Class names that are written one on each line, with or without their numbers."""

from __future__ import annotations

import csv
import re
from collections import Counter
from collections.abc import Sequence

SYNSET = r"n\d{8}"

_BETWEEN = r"(?:\s*[:;,=|]\s*|[.)]?\s+(?:-\s+)?)"
_NUMBERED = (
    re.compile(rf"(?P<number>\d{{1,9}}){_BETWEEN}(?P<name>.+)"),
    re.compile(r"(?P<name>.*[^\s:;,=|])[\s:;,=|]+(?P<number>\d{1,9})"),
)
_HEADERS = re.compile(r"(?i)((class|label|category|display)(es|s)?[ _]?)?(names?)?:?")
_MOST_TITLE_LINES = 3


def in_order(numbered: Sequence[tuple[int, str]], classes: int | None) -> list[str]:
    """Numbers may start at 1. They may have gaps only if they end with the model's classes."""
    names = dict(numbered)
    if len(names) < len(numbered):
        twice = Counter(number for number, _ in numbered).most_common(1)[0][0]
        raise ValueError(f"two names have the number {twice}")
    first, last = min(names, default=0), max(names, default=-1)
    if first >= 0 and last + 1 == classes:
        return [names.get(n) or f"class {n}" for n in range(classes)]
    numbers = range(first == 1, (first == 1) + len(names))
    if missing := [n for n in numbers if n not in names]:
        raise ValueError(f"its numbers run from {first} to {last}, but no name has {missing[0]}")
    return [names[n] or f"class {place}" for place, n in enumerate(numbers)]


def names_in_lines(text: str, classes: int | None, *, is_table: bool) -> list[str]:
    lines = [line.strip() for line in text.splitlines()]
    lines = [line for line in lines if line and not line.startswith("# ")]
    if is_table:
        lines = _without_columns(lines)
    elif len(lines) == 1 and classes != 1:
        lines = [name.strip() for name in lines[0].split(",")]
    lines = _without_synsets(lines)
    has_room = classes is None or len(lines) != classes
    for titles in range(1 + _MOST_TITLE_LINES * has_room):
        if numbered := _numbered(lines[:titles], lines[titles:], classes):
            return in_order(numbered, classes)
    has_header = classes == len(lines) - 1 and _HEADERS.fullmatch(lines[0])
    return lines[1:] if has_header else lines


def _without_columns(lines: Sequence[str]) -> list[str]:
    """Of each row the number, if it has one, and the last of its other cells."""
    sample = "".join(lines[-1:]).split('"')
    delimiter = next((sign for sign in "\t;" if sign in "".join(sample[::2])), ",")
    try:
        table = list(csv.reader(lines, delimiter=delimiter, skipinitialspace=True))
    except csv.Error as error:
        raise ValueError(error) from None
    rows = [cells for row in table if (cells := [cell.strip() for cell in row if cell.strip()])]
    if len(rows) == 1:
        return rows[0]
    is_numbered = bool(rows) and len(rows[-1]) > 1 and any(map(str.isdecimal, rows[-1]))
    if not is_numbered:  # Commas then belong to the names.
        return [", ".join(row) for row in rows]
    if max(map(len, rows)) > 2 and not re.search("(?i)name|label|class", rows[0][-1]):
        raise ValueError("it has more than two columns; keep only the numbers and the names")
    place = next(place for place, cell in enumerate(rows[-1]) if cell.isdecimal())
    return [
        f"{row[place]}: {row[-2 if place == len(row) - 1 else -1]}"
        if len(row) > max(place, 1)
        else row[0]
        for row in rows
    ]


def _without_synsets(lines: list[str]) -> list[str]:
    found = [re.fullmatch(rf"({SYNSET}){_BETWEEN}(.+)", line) for line in lines]
    rows = [match.groups() for match in found if match]
    if not rows or not all(found[1:]):  # The first may be a background class.
        return lines
    if rows != sorted(rows) and all(_NUMBERED[0].fullmatch(name) for _, name in rows):
        raise ValueError(
            "its numbers and its synsets give different orders, and models use either; "
            "list the names in the model's order"
        )
    return lines[: len(lines) - len(rows)] + [name for _, name in rows]


def _numbered(
    titles: Sequence[str], lines: Sequence[str], classes: int | None
) -> list[tuple[int, str]]:
    """None where the numbers are part of the names, as in `1 star` or `20 km/h`."""
    for pattern in _NUMBERED:
        found = [match for line in lines if (match := pattern.fullmatch(line))]
        if len(found) < max(len(lines), len(titles) + 1) or any(map(pattern.fullmatch, titles)):
            continue
        pairs = [(int(match["number"]), _unquoted(match["name"])) for match in found]
        numbers = sorted(number for number, _ in pairs)
        is_run = numbers == list(range(numbers[0], numbers[0] + len(numbers)))
        are_names = len({name for _, name in pairs}) >= 0.9 * len(pairs)  # ImageNet has two cranes.
        if are_names and numbers[0] <= 1 and (is_run or not numbers[0] or len(pairs) != classes):
            return pairs
    return []


def _unquoted(name: str) -> str:
    quoted = re.fullmatch(r"""(["'])(.*)\1,?""", name)
    return quoted[2] if quoted else name
