"""Work in another process: a fresh interpreter that shares nothing with the user's program."""

from __future__ import annotations

import base64
import json
import logging
import os
import subprocess
import sys
from typing import TextIO

from anydnn.runtime.waiting import Background

_log = logging.getLogger("anydnn.runtime")


class HangError(Exception):
    """The other process did not end in time."""


def usable_cores() -> int:
    affinity = getattr(os, "sched_getaffinity", None)
    return len(affinity(0)) if affinity else os.cpu_count() or 1


def _started(module: str, *arguments: str) -> subprocess.Popen[bytes]:
    if not sys.executable or getattr(sys, "frozen", False):
        raise OSError("this program has no Python interpreter to start")
    path = os.pathsep.join(map(str, sys.path))
    return subprocess.Popen(
        [sys.executable, "-P", "-m", module, *arguments],
        # OpenBLAS's threads would spin as they start, on the cores that are wanted.
        env={**os.environ, "PYTHONPATH": path, "OPENBLAS_NUM_THREADS": "1"},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    )


def replies() -> TextIO:
    """For the other process: its standard output, from which a driver's printing is kept."""
    own = os.fdopen(os.dup(sys.stdout.fileno()), "w", encoding="utf-8")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    return own


def ask(module: str, line: bytes, seconds: float) -> tuple[int, bytes]:
    """Runs a module on a line of input, and gives its status and its reply."""
    process = _started(module)
    try:
        reply, complaints = process.communicate(line + b"\n", seconds)
    except subprocess.TimeoutExpired:
        raise HangError from None
    finally:
        process.kill()
        Background(process.communicate)  # One that is stuck in a driver may take long to end.
    if process.returncode:
        _log.debug("%s failed: %s", module, complaints)
    return process.returncode, reply


class Worker:
    """It loads the driver at once, and ends after one request, or when this process does."""

    def __init__(self, identity: str) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        try:
            self._process = _started("anydnn.runtime.worker_main", identity)
        except (OSError, ValueError) as error:
            _log.debug("a build worker did not start: %s", error)

    def compile(self, units: list[str]) -> list[bytes]:
        """A binary for each translation unit. On a failure all are empty: the caller compiles."""
        if self._process:
            complaints = b""
            try:
                # One line, since a forked child of this process may hold the pipe open.
                reply, complaints = self._process.communicate(f"{json.dumps(units)}\n".encode())
                return [base64.b64decode(binary) for binary in json.loads(reply)]
            except (OSError, ValueError) as error:
                _log.debug("a build worker failed: %s %s", error, complaints)
        return [b""] * len(units)

    def dismiss(self) -> None:
        if self._process:
            self._process.kill()
            self._process.communicate()
