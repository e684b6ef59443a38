"""The rows of a user's text file, one at a time, each with the line that it starts on."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from anydnn.errors import InputError

_UNDECODED = re.compile("[\0\ud800-\udfff]")


class JsonRow(NamedTuple):
    path: Path
    line: int
    fields: dict[str, Any]

    def error(self, problem: str) -> InputError:
        return error_at(self.path, self.line, problem)


def error_at(path: Path, line: int, problem: str) -> InputError:
    return InputError(f"{path}, line {line}: {problem}")


def lines_of(path: Path) -> Iterator[str]:
    """Of UTF-8 or UTF-16, with or without a byte order mark. Each ends in one line feed."""
    number = 0
    try:
        with path.open("rb") as start:
            encoding = json.detect_encoding(start.read(4))
        with path.open(encoding=encoding, errors="surrogateescape") as file:
            for number, line in enumerate(file, 1):
                if _UNDECODED.search(line):
                    raise error_at(path, number, "it is not text in UTF-8; save the file as that")
                yield line
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not {error.encoding} after line {number}") from None


def json_rows(path: Path) -> Iterator[JsonRow]:
    """An object on each line that is not blank."""
    for number, line in enumerate(lines_of(path), 1):
        if line.isspace():
            continue
        try:
            fields = json.loads(line)
        except json.JSONDecodeError as error:
            problem = f"each line must be one JSON object: {error.msg} (column {error.pos + 1})"
            raise error_at(path, number, problem) from None
        except (ValueError, RecursionError) as error:
            raise error_at(path, number, f"its JSON cannot be read: {error}") from None
        if not isinstance(fields, dict):
            raise error_at(path, number, "each line must be one JSON object, in braces")
        yield JsonRow(path, number, fields)
