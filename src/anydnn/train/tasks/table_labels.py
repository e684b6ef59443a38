"""A table's labels as targets: a class for each row, several labels, or numbers."""

from __future__ import annotations

import math
import re
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import StrEnum
from functools import lru_cache

import numpy as np

from anydnn.errors import InputError
from anydnn.images.labels import python_literal
from anydnn.tensor.dtype import Array
from anydnn.train.tasks.tables import Cell, Example, Table, listed, plain
from anydnn.train.tasks.task import Option

_NUMBER = re.compile(r"[+-]?([0-9]+[.,]?[0-9]*|[.,][0-9]+)(e[+-]?[0-9]+)?")
_MAYBE_THOUSANDS = re.compile(r"[+-]?[1-9][0-9]{0,2}[.,][0-9]{3}")
_GROUPED = re.compile(r"-?[0-9]{1,3}([ '.,])[0-9]{3}(\1[0-9]{3})*(?!\1)[.,][0-9]+")
_WITH_NEEDLESS_END = re.compile(r"(-?[0-9]+)[.,]0{1,2}|(.*\w)\.")
_FAILED_FORMULA = re.compile(r"#(N/A|[A-Z/0]+[!?])")
_TOTAL = re.compile(r"(grand )?totals?:?|sum:?")
_BETWEEN = re.compile(r"[,;|]")
_FLAGS = {"0": 0, "false": 0, "no": 0, "": 0, "1": 1, "true": 1, "yes": 1, "x": 1}
_MOST_NUMBERED_CLASSES = 20
_MOST_GUESSED_CLASSES = 10_000
_LARGEST = float(np.finfo(np.float32).max)


class Kind(StrEnum):
    ONE = "class"
    SEVERAL = "several"
    NUMBER = "number"


LABEL_COLUMN = Option("label_column", list[str], "A table's column of labels. May be repeated.")
LABEL_KIND = Option("label_kind", Kind, "What each row has. Default: as the labels suggest.")


@dataclass(frozen=True)
class Labelling:
    kind: Kind
    names: Sequence[str]
    """Of the classes, or of the columns that hold numbers."""

    @staticmethod
    def of(table: Table, kind: Kind | None) -> Labelling:
        kind = kind or _guessed(table)
        if kind is Kind.NUMBER or table.label_columns[1:]:
            return Labelling(kind, table.label_columns)
        spellings = Counter(name for row in table for name in _names_in(table, row, kind))
        if not spellings:
            raise InputError(f"{table.path} has no label in {listed(table.label_columns)}")
        commonest = {_key(name): name for name, _ in reversed(spellings.most_common())}
        keys = sorted(commonest, key=lambda key: (_number(key) is None, _number(key), key))
        return Labelling(kind, [k if _number(k) is not None else commonest[k] for k in keys])

    def targets(self, table: Table) -> Array:
        """Class numbers (rows,), truth values (rows, names), or floats (rows, names)."""
        columns = table.label_columns
        if self.kind is Kind.ONE and columns[1:]:
            raise InputError(f"a class is read from one column, not from {listed(columns)}")
        if self.kind is Kind.NUMBER or columns[1:]:
            places = self._places_in(table)
        if self.kind is Kind.NUMBER:
            return np.stack([_numbers(table, place) for place in places], 1)
        if self.kind is Kind.ONE:
            return np.fromiter((numbers[0] for numbers in self._numbers_of(table)), np.int64)
        marks = bytearray()
        for numbers in self._numbers_of(table):
            marks.extend(bytes(len(self.names)))
            for number in numbers:
                marks[number - len(self.names)] = True
        return np.frombuffer(marks, np.bool_).reshape(-1, len(self.names))

    def _places_in(self, table: Table) -> list[int]:
        """Of the column for each name. A single one may be called anything."""
        own, wanted = ([_key(name) for name in x] for x in (table.label_columns, self.names))
        if len(own) == len(wanted) == 1:
            return [0]
        if sorted(own) != sorted(wanted):
            raise InputError(f"{table.path} needs a column for each of {listed(self.names)}")
        return [own.index(key) for key in wanted]

    def _numbers_of(self, table: Table) -> Iterator[list[int]]:
        numbers = {_key(name): number for number, name in enumerate(self.names)}
        for row in table:
            names = _names_in(table, row, self.kind)
            if unknown := [name for name in names if _key(name) not in numbers]:
                raise table.error(
                    row.line, f"{unknown[0]!r} is not among the labels {listed(self.names)}"
                )
            yield [numbers[_key(name)] for name in names]


@lru_cache(4096)
def _key(name: str) -> str:
    """What spellings of one label share. Other signs count, as in C, C++ and C#."""
    key = _ungrouped(name)
    return (found[1] or found[2]) if (found := _WITH_NEEDLESS_END.fullmatch(key)) else key


def _ungrouped(cell: str) -> str:
    """Without the signs between a number's thousands, where they can be nothing else."""
    text = plain(cell).replace("\N{MINUS SIGN}", "-")
    return text.replace(found[1], "") if (found := _GROUPED.fullmatch(text)) else text


def _number(cell: Cell) -> float | None:
    if not isinstance(cell, str) or not _NUMBER.fullmatch(key := _key(cell)):
        return None
    return float(key.replace(",", "."))


def _as_list(cell: Cell) -> Sequence[str] | None:
    """pandas writes a list into a cell as Python spells it."""
    if not isinstance(cell, str):
        return cell
    items = python_literal(cell) if cell.startswith("[") else None
    return list(map(str, items)) if isinstance(items, list) else None


def _names_in(table: Table, row: Example, kind: Kind) -> Sequence[str]:
    if row.labels[1:]:
        cells = zip(table.label_columns, row.labels, strict=True)
        return [name for name, cell in cells if _flag(table, row, name, cell)]
    cell, column = row.labels[0], table.label_columns[0]
    if isinstance(cell, str) and _FAILED_FORMULA.fullmatch(cell):
        raise table.error(row.line, f"its label is {cell}, which a formula leaves when it fails")
    if kind is Kind.ONE:
        if not cell or not isinstance(cell, str):
            raise table.error(row.line, f"it needs one label in the column {column!r}")
        return [" ".join(cell.split())]
    items = _as_list(cell)
    names = [" ".join(x.split()) for x in (_BETWEEN.split(str(cell)) if items is None else items)]
    if names[1:] and {*map(_key, names)} <= {"0", "1"} and len({*names}) < len(names):
        raise table.error(row.line, "its labels are flags; name them, or give each its own column")
    return [name for name in names if name]


def _flag(table: Table, row: Example, column: str, cell: Cell) -> int:
    if (flag := _FLAGS.get(_key(str(cell)))) is None:
        raise table.error(row.line, f"the column {column!r} must hold 0 or 1, not {cell!r}")
    return flag


def _numbers(table: Table, place: int) -> Array:
    """A column has decimal points or decimal commas, and never both."""
    numbers, column = array("d"), table.label_columns[place]
    first: dict[str, Example] = {}
    is_decimal = False
    for row in table:
        cell = row.labels[place]
        if (number := _number(cell)) is None or abs(number) > _LARGEST:
            raise table.error(row.line, f"the column {column!r} needs a plain number, not {cell!r}")
        numbers.append(number)
        text = _ungrouped(str(cell))
        if sign := next((sign for sign in ".," if sign in text), None):
            is_decimal |= not _MAYBE_THOUSANDS.fullmatch(text)
            first.setdefault(sign, row)
            if len(first) > 1:
                other = next(iter(first.values()))
                raise table.error(
                    row.line,
                    f"{cell!r} and line {other.line}'s {other.labels[place]!r} cannot both be "
                    "decimals; write no sign between thousands",
                )
    for sign, doubtful in first.items():
        if not is_decimal and (sign == "," or table.separator == ";"):
            raise table.error(
                doubtful.line,
                f"the {sign!r} in {doubtful.labels[place]!r} may mark decimals or thousands; "
                "write no sign between thousands, or other than three decimals",
            )
    if _TOTAL.fullmatch(plain(row.text)) and math.isclose(
        2 * numbers[-1], sum(numbers), rel_tol=1e-3
    ):
        raise table.error(row.line, "it is the total of the rows above; delete it")
    return np.array(numbers, np.float32)


def _guessed(table: Table) -> Kind:
    if table.label_columns[1:]:
        are_flags = all(_key(str(cell)) in _FLAGS for row in table for cell in row.labels)
        return Kind.SEVERAL if are_flags else Kind.NUMBER
    keys: set[str] = set()
    rows = numbers = 0
    has_fraction, word = False, None
    for row in table:
        if _as_list(cell := row.labels[0]) is not None:
            return Kind.SEVERAL
        if cell and len(keys) <= _MOST_GUESSED_CLASSES:
            keys.add(_key(str(cell)))
        if (number := _number(cell)) is not None:
            numbers, has_fraction = numbers + 1, has_fraction or not number.is_integer()
        elif cell:
            word = word or row
        rows += bool(cell)
    if word and numbers > rows / 2:
        raise table.error(
            word.line,
            f"{word.labels[0]!r} is no plain number, as most labels are; correct it, or say "
            "--label-kind class or several",
        )
    if has_fraction and not word:
        return Kind.NUMBER
    if word and _are_lists(table, keys):
        return Kind.SEVERAL
    most = _MOST_GUESSED_CLASSES if word else _MOST_NUMBERED_CLASSES
    if len(keys) > min(most, max(rows // 2, 5)):
        what, advice = (
            ("labels", "choose another --label-column, or say --label-kind class")
            if word
            else ("whole numbers", "say --label-kind number or class")
        )
        count = f"{len(keys):,}" + " or more" * (len(keys) > _MOST_GUESSED_CLASSES)
        raise InputError(
            f"{table.path} has {count} different {what} in the {rows:,} rows of "
            f"{table.label_columns[0]!r}, which is many for classes; {advice}"
        )
    return Kind.ONE


def _are_lists(table: Table, keys: Iterable[str]) -> bool:
    """A cell such as `food, drink` is a list if its parts occur elsewhere too, and otherwise one
    class's name."""
    parts = {key: {_key(part) for part in _BETWEEN.split(key)} - {""} for key in sorted(keys)}
    uses = Counter(part for own in parts.values() for part in own)
    shared = {key: [uses[part] > 1 for part in own] for key, own in parts.items() if len(own) > 1}
    if not any(map(any, shared.values())):
        return False
    if doubtful := [key for key, own in shared.items() if not all(own)]:
        raise InputError(
            f"in {table.path}, {doubtful[0]!r} may be one class or several labels; "
            "say --label-kind class or several"
        )
    return True
