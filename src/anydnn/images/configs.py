"""The JSON files that lie beside a model."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from anydnn.errors import InputError
from anydnn.onnx import Model
from anydnn.onnx.reading.source import Provenance


def config_beside(model: Model, name: str) -> tuple[dict[str, Any], str]:
    """Its contents and its path, or nothing twice."""
    return config_at(model.origin, name)


def config_at(origin: Provenance, name: str) -> tuple[dict[str, Any], str]:
    if (path := origin.beside(name)) is None:
        return {}, ""
    config = read_json(path)
    if not isinstance(config, dict):
        raise InputError(f"{path} must hold a JSON object")
    return config, name if origin.address else str(path)


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes(), parse_float=_number)
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}") from None


def _number(text: str) -> float:
    """JSON has one kind of number, so 224.0 is as good a size as 224."""
    return int(number) if (number := float(text)).is_integer() else number


@contextmanager
def interpreting(origin: str) -> Iterator[None]:
    """Names the file whose settings do not make sense."""
    try:
        yield
    except KeyError as error:
        raise InputError(f"{origin} lacks {error}") from None
    except (ArithmeticError, AttributeError, IndexError, TypeError, ValueError) as error:
        raise InputError(f"{origin} cannot be used: {error}") from None
