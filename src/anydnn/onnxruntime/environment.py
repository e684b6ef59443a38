"""What holds for a whole process: the version, logging, the seed and the count of threads."""

from __future__ import annotations

import logging
import platform
from collections.abc import Callable
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

from anydnn.onnxruntime.exceptions import misuse
from anydnn.runtime import devices

VERSION = "1.32.0"
"""The release whose interface this is. The stand-in's METADATA says the same."""

_LEVELS = logging.DEBUG, logging.INFO, logging.WARNING, logging.ERROR, logging.CRITICAL
_log = logging.getLogger("anydnn")

LogCallback = Callable[[int, str, str, str, str], None]


@dataclass
class _Shared:
    seed: int | None = None
    threads: int = 0


shared = _Shared()
"""Sessions read it when they are made."""


class _Forwarding(logging.Handler):
    def __init__(self, callback: LogCallback) -> None:
        super().__init__()
        self._callback = callback

    def emit(self, record: logging.LogRecord) -> None:
        severity = sum(record.levelno >= level for level in _LEVELS[1:])
        place = f"{record.filename}:{record.lineno} {record.funcName}"
        self._callback(severity, "anydnn", "Default", place, record.getMessage())


def _level(severity: int) -> int:
    if severity not in range(len(_LEVELS)):
        raise misuse(f"a severity is from 0 (verbose) to 4 (fatal), not {severity!r}")
    return _LEVELS[severity]


def set_default_logger_severity(severity: int) -> None:
    """Sets the level of the logger "anydnn": 0 is verbose, 2 warnings, 4 fatal errors."""
    _log.setLevel(_level(severity))


def set_default_logger_callback(callback: LogCallback | None, severity: int = 2) -> None:
    """It gets each message's severity, category, logger, place and text. None removes it."""
    level = _level(severity)
    _log.handlers = [x for x in _log.handlers if not isinstance(x, _Forwarding)]
    if callback is not None:
        _log.addHandler(_Forwarding(callback))
        _log.setLevel(level)


def set_seed(seed: int) -> None:
    """Seeds the random operators that name no seed, in sessions that are made from now on."""
    shared.seed = seed % 2**64


def set_global_thread_pool_sizes(
    intra_op_num_threads: int = 0, inter_op_num_threads: int = 0
) -> None:
    """The first caps a CPU device's cores, for sessions with no threads of their own."""
    shared.threads = intra_op_num_threads


def get_version_string() -> str:
    """The release of onnxruntime whose interface this is."""
    return VERSION


def get_build_info() -> str:
    """anydnn's own version."""
    return f"anydnn {version('anydnn')}, with the interface of onnxruntime {VERSION}"


def print_debug_info() -> None:
    """Prints the versions, the platform and the devices."""
    print(get_build_info(), f"platform: {platform.platform()}", *devices(), sep="\n")


def has_collective_ops() -> bool:
    """False: a model cannot talk to other processes."""
    return False


def set_default_logger_verbosity(verbosity: int) -> None:
    """Nothing to do: verbose messages have one level."""


def disable_telemetry_events() -> None:
    """Nothing to do: anydnn has no telemetry."""


def enable_telemetry_events() -> None:
    """Nothing to do: anydnn has no telemetry."""


def preload_dlls(
    cuda: bool = True, cudnn: bool = True, msvc: bool = True, directory: Any = None
) -> None:
    """Nothing to do: anydnn needs none of those libraries."""


def create_and_register_allocator(memory_info: Any, arena: Any, /) -> None:
    """Nothing to do: the sessions on a device share its memory already."""


def create_and_register_allocator_v2(
    provider: str, memory_info: Any, options: Any, arena: Any, /
) -> None:
    """Nothing to do: the sessions on a device share its memory already."""
