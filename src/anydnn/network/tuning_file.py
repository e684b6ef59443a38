"""Tuning results as JSON: the user's own, and the tables that come with anydnn."""

from __future__ import annotations

import hashlib
import json
import logging
from collections.abc import Mapping
from dataclasses import asdict
from importlib import resources
from pathlib import Path
from typing import Any

from anydnn.errors import Error, InputError, UnsupportedError
from anydnn.files import replacing
from anydnn.records import record
from anydnn.runtime import Device, cache_directory
from anydnn.target import Target

FORMAT = 1

_log = logging.getLogger("anydnn")


@record
class Result:
    kernel: str
    parameters: dict[str, Any]
    seconds: float
    default_seconds: float
    version: str
    """Of the driver and the kernels that were timed."""


def _parse(contents: bytes, origin: object) -> dict[str, Result]:
    try:
        saved = json.loads(contents)
        if saved["format"] <= FORMAT:
            return {key: Result(**result) for key, result in saved["results"].items()}
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise InputError(f"{origin} is not a tuning file of anydnn: {error!r}") from None
    raise UnsupportedError(
        f"{origin} is a tuning file of format {saved['format']}, and this anydnn reads up to "
        f"{FORMAT}; upgrade anydnn"
    )


def shipped_table(target: Target) -> dict[str, Result]:
    table = resources.files("anydnn.kernels").joinpath(target.tuning_table or "")
    return _parse(table.read_bytes(), table) if table.is_file() else {}


class TuningFile:
    """The device's file in the cache, whose loss costs only time; or one that the user names."""

    def __init__(self, device: Device, path: Path | None) -> None:
        digest = hashlib.sha256(f"{device.name}|{device.kind}|{FORMAT}".encode()).hexdigest()
        self._device, self._is_cache = device, path is None
        self.path = path or cache_directory() / "tuning" / digest[:32] / f"{digest[32:]}.json"

    def read(self, must_exist: bool = False) -> dict[str, Result]:
        try:
            return _parse(self.path.read_bytes(), self.path)
        except (OSError, Error) as error:
            if self._is_cache or (isinstance(error, FileNotFoundError) and not must_exist):
                return {}
            if isinstance(error, OSError):
                raise InputError(f"{self.path} cannot be read: {error.strerror}") from None
            raise

    def add(self, results: Mapping[str, Result]) -> None:
        """It reads the file again, since another process may have added to it."""
        merged = {key: asdict(x) for key, x in sorted({**self.read(), **results}.items())}
        saved = {"format": FORMAT, "device": self._device.name, "results": merged}
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with replacing(self.path) as file:
                file.write(json.dumps(saved, indent=1).encode())
        except (OSError, InputError) as error:
            if not self._is_cache:
                raise InputError(f"the results of tuning cannot be kept: {error}") from None
            _log.warning("the results of tuning cannot be kept: %s", error)
