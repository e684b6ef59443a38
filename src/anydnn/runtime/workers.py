"""Compiles in another process: a fresh interpreter that shares nothing with the user's program."""

from __future__ import annotations

import base64
import json
import logging
import os
import subprocess
import sys

_log = logging.getLogger("anydnn.runtime")


class Worker:
    """It loads the driver at once, and ends after one request, or when this process does."""

    def __init__(self, identity: str) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        if not sys.executable or getattr(sys, "frozen", False):
            return
        path = os.pathsep.join(map(str, sys.path))
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "anydnn.runtime.worker_main", identity],
                # OpenBLAS's threads would spin as they start, on the cores that are wanted.
                env={**os.environ, "PYTHONPATH": path, "OPENBLAS_NUM_THREADS": "1"},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
            )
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
