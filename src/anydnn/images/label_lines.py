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
_NAME_HEADER = re.compile(r"(?i)(?=.)((class|label|category|display)(es|s)?[ _]?)?(names?)?:?")
_WHOLE_NUMBER = re.compile(r"\d+(\.0*)?")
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
        numbers, lines = _columns(lines)
        if numbers:
            return in_order(list(zip(numbers, lines, strict=True)), classes)
    elif len(lines) == 1 and classes != 1:
        lines = [name.strip() for name in lines[0].split(",")]
    lines = _without_synsets(lines)
    for titles in range(1 + _MOST_TITLE_LINES):
        numbered = _numbered(lines[:titles], lines[titles:], classes)
        # With a line for each class, the first ones may be classes too, unless a later one is 0.
        if numbered and (not titles or len(lines) != classes or not min(numbered)[0]):
            return in_order(numbered, classes)
    has_header = classes == len(lines) - 1 and _NAME_HEADER.fullmatch(lines[0])
    return lines[1:] if has_header else lines


def _columns(lines: Sequence[str]) -> tuple[list[int], list[str]]:
    """The numbers, if a column has them, and the names."""
    unquoted = "".join("".join(lines[-1:]).split('"')[::2])
    delimiter = next((sign for sign in "\t;" if sign in unquoted), ",")
    try:
        table = list(
            csv.reader((f"{x} " for x in lines), delimiter=delimiter, skipinitialspace=True)
        )
    except csv.Error as error:
        raise ValueError(error) from None
    rows = [[cell.strip() for cell in row] for row in table if "".join(row).strip()]
    if len(rows) < 2:
        return [], [cell for row in rows for cell in row if cell]
    last = rows[-1]
    numbers = [n for n, cell in enumerate(last) if _WHOLE_NUMBER.fullmatch(cell)]
    texts = [n for n, cell in enumerate(last) if cell and n not in numbers]
    for place, row in enumerate(rows[: min(1 + _MOST_TITLE_LINES, len(rows) - 1)]):
        named = [n for n in texts if n < len(row) and _NAME_HEADER.fullmatch(row[n])]
        if named and not any(map(_WHOLE_NUMBER.fullmatch, row)):
            rows, texts = rows[place + 1 :], named
            break
    else:
        if not numbers or not texts:  # Commas then belong to the names.
            return [], [", ".join(filter(None, row)) for row in rows]
    if len(texts) > 1:
        raise ValueError("several columns could be the names; head just one of them `name`")
    rows = [row + [""] * len(last) for row in rows]
    for n in numbers:
        first = next(place for place, row in enumerate(rows) if _WHOLE_NUMBER.fullmatch(row[n]))
        numbered = rows[first:]
        found = [int(row[n].partition(".")[0]) for row in numbered]
        if min(found) <= 1:  # Any other column counts something.
            return found, [row[texts[0]] for row in numbered]
    return [], [row[texts[0]] for row in rows]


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
    """Empty where the numbers are part of the names, as in `1 star` or `20 km/h`."""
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
