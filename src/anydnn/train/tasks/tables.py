"""The texts and labels of a CSV, TSV or JSONL file, wherever its header and its columns lie."""

from __future__ import annotations

import csv
import json
import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from anydnn.errors import InputError
from anydnn.train.tasks.rows import error_at, json_rows, lines_of

Cell: TypeAlias = "str | tuple[str, ...]"

JSON_SUFFIXES = ".jsonl", ".ndjson"
SUFFIXES = ".csv", ".tsv", ".txt", *JSON_SUFFIXES

_TEXTS = re.compile(
    r"((review|comment|tweet|message|full) ?)?text|sentence|review|comment|content|body|message"
    r"|tweet|document|utterance"
)
_LABELS = re.compile(
    r"(label|tag|target|topic)s?|class(es)?|categor(y|ies)|sentiment|intent|score|rating|stars"
)
_SERIAL = re.compile(r"(.* )?id|index|idx|row|no|nr|#|unnamed: \d+")
_SEPARATORS = "\t;,"
"""A name is likeliest to hold the last one."""
_FIRST_LINES = 20
_LONGEST_HEADER = 4096
_MOST_SHOWN = 30


def plain(text: str) -> str:
    """Without the differences of case, spacing and Unicode form that typing brings."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def _key(column: str) -> str:
    return plain(re.sub("[_-]", " ", column))


def listed(names: Sequence[str]) -> str:
    shown = ", ".join(repr(x[:40]) for x in names[:_MOST_SHOWN])
    return shown + ", ..." * (len(names) > _MOST_SHOWN)


@dataclass(frozen=True)
class Columns:
    """By their names. Those left out are to be found."""

    text: str | None = None
    labels: Sequence[str] = ()


class Example(NamedTuple):
    line: int
    written: str
    labels: list[Cell]
    """One for each column of labels."""

    @property
    def text(self) -> str:
        return unicodedata.normalize("NFC", self.written).replace("\xa0", " ")


class _Header(NamedTuple):
    line: int
    names: list[str]
    separator: str = ""

    @property
    def filled(self) -> list[str]:
        return [name for name in self.names if name]


class Table:
    """Each iteration reads the file anew, and skips empty rows.

    The columns are the `given` ones, else the `expected` ones, else those with usual names.
    """

    def __init__(self, path: Path, given: Columns, expected: Columns) -> None:
        self.path, self._given, self._expected = path, given, expected
        self._is_json = path.suffix.lower() in JSON_SUFFIXES
        self._header = self._json_header() if self._is_json else self._csv_header()
        self.separator = self._header.separator
        self._places = self._chosen()
        self.text_column, *self.label_columns = (self._header.names[n] for n in self._places)

    def error(self, line: int, problem: str) -> InputError:
        return error_at(self.path, line, problem)

    def __iter__(self) -> Iterator[Example]:
        is_empty = True
        for line, (text, *labels) in self._json_cells() if self._is_json else self._csv_cells():
            if not text or not isinstance(text, str):
                raise self.error(line, f"it has no text in the column {self.text_column!r}")
            is_empty = False
            yield Example(line, text, labels)
        if is_empty:
            raise InputError(f"{self.path} has no rows below its header")

    def _json_header(self) -> _Header:
        """From several rows, so that one which lacks a key does not decide."""
        if not (rows := list(islice(json_rows(self.path), _FIRST_LINES))):
            raise InputError(f"{self.path} is empty")
        names = {_key(name): name.strip() for row in rows for name in row.fields}
        return _Header(rows[0].line, list(names.values()))

    def _csv_header(self) -> _Header:
        """Titles and notes may lie above it, but nothing that could be a row of the table."""
        found = list(_possible_headers(list(islice(lines_of(self.path), _FIRST_LINES))))
        if not found:
            raise InputError(
                f"{self.path} needs a header that names a column of texts and one of labels, "
                "with a comma, a semicolon or a tab between them"
            )
        named = [(header, sum(map(bool, self._named(header)))) for header in found]
        widest = (
            header
            for place, (header, count) in enumerate(named)
            if count and all(len(x.filled) < len(header.filled) for x in found[:place])
        )
        return next((header for header, count in named if count == 2), next(widest, found[0]))

    def _named(self, header: _Header) -> tuple[list[int], list[int]]:
        """The places of the columns whose names say that they hold the texts, and the labels."""
        keys, given, expected = list(map(_key, header.names)), self._given, self._expected

        def places(own: Sequence[Any], known: Sequence[Any], usual: re.Pattern[str]) -> list[int]:
            for names in [own] if any(own) else known:
                wanted = [_key(name) for name in names if name]
                if wanted and set(wanted) <= set(keys):
                    return [n for name in wanted for n, key in enumerate(keys) if key == name]
            return [] if any(own) else [n for n, key in enumerate(keys) if usual.fullmatch(key)]

        return (
            places([given.text], [[expected.text], ["text"]], _TEXTS),
            places(given.labels, [expected.labels, ["label"], ["labels"]], _LABELS),
        )

    def _chosen(self) -> list[int]:
        """The place of the texts, then those of the labels."""
        header, given = self._header, self._given
        keys = list(map(_key, header.names))

        def doubt(problem: str) -> InputError:
            return self.error(header.line, f"{problem}. The columns are {listed(header.filled)}")

        for name in (given.text, *given.labels):
            if name is not None and _key(name) not in keys:
                raise doubt(f"there is no column {name!r}")
        texts, labels = self._named(header)
        if given.labels and not given.text:
            texts = [n for n in texts if n not in labels]
        elif not given.labels:
            labels = [n for n in labels if n not in texts]
        others = [n for n, key in enumerate(keys) if key and not _SERIAL.fullmatch(key)]
        if len(others := [n for n in others if n not in texts + labels]) == 1 and (texts or labels):
            texts, labels = texts or others, labels or others
        if len({keys[n] for n in texts + labels}) < len(texts + labels):
            raise doubt("the texts and the labels each need a column with a name of its own")
        is_known = given.labels or {keys[n] for n in labels} == {*map(_key, self._expected.labels)}
        doubts = {"text": len(texts) != 1, "label": not labels or (labels[1:] and not is_known)}
        if options := [f"--{name}-column" for name, is_doubtful in doubts.items() if is_doubtful]:
            advice = "" if texts or labels or self._is_json else ", or add a header if this is none"
            raise doubt(f"say which column is which with {' and '.join(options)}{advice}")
        return texts + labels

    def _json_cells(self) -> Iterator[tuple[int, list[Cell]]]:
        columns = [self.text_column, *self.label_columns]
        for row in json_rows(self.path):
            fields = row.fields
            if not all(name in fields for name in columns):
                loose = {_key(name): value for name, value in fields.items()}
                if missing := [name for name in columns if _key(name) not in loose]:
                    raise row.error(f"it has no {missing[0]!r}, only {listed(list(fields))}")
                fields = {name: loose[_key(name)] for name in columns}
            try:
                cells = [_json_cell(fields[name]) for name in columns]
            except TypeError as error:
                raise row.error(str(error)) from None
            yield row.line, cells

    def _csv_cells(self) -> Iterator[tuple[int, list[Any]]]:
        header, width = self._header, 0
        named = max(n for n, name in enumerate(header.names) if name) + 1
        reader = _reader(islice(lines_of(self.path), header.line - 1, None), header.separator)
        keys, line = [_key(header.names[n]) for n in self._places], header.line
        try:
            for cells in reader:
                start, line = line, header.line + reader.line_num
                if not any(cells := [cell.strip() for cell in cells]):
                    continue
                own = [cells[n] for n in self._places if n < len(cells)]
                if own[1:] and _key(own[1]) == keys[1] and list(map(_key, own)) == keys:
                    continue  # Files that were joined repeat the header.
                width = width or max(len(header.names), len(cells))
                if len(own) < len(keys) or len(cells) > width or any(cells[named:]):
                    raise self.error(
                        start,
                        f"the header has {named} cells, but it has {len(cells)}; a text with a "
                        f"{header.separator!r} or a line break in it must be in double quotes",
                    )
                yield start, own
        except csv.Error as error:
            raise self.error(
                line,
                "a cell that starts with a double quote must end with one, and double those "
                f"within it ({error})",
            ) from None


def _reader(lines: Any, separator: str) -> Any:
    return csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)


def _possible_headers(lines: Sequence[str]) -> Iterator[_Header]:
    """Each line is sniffed alone: the commas and quotes of prose mislead the sniffer."""
    sniffer = csv.Sniffer()
    sniffer.preferred = list(_SEPARATORS)
    for place, line in enumerate(lines):
        try:
            separator = sniffer.sniff(line[:_LONGEST_HEADER], _SEPARATORS).delimiter
            names = [name.strip() for name in next(_reader(lines[place:], separator))]
        except csv.Error:
            continue
        if len((header := _Header(place + 1, names, separator)).filled) > 1:
            yield header


def _json_cell(value: object) -> Cell:
    return tuple(map(_json_text, value)) if isinstance(value, list) else _json_text(value)


def _json_text(value: object) -> str:
    if isinstance(value, dict | list):
        raise TypeError("a label must be a text, a number or a list of them")
    return value.strip() if isinstance(value, str) else "" if value is None else json.dumps(value)
