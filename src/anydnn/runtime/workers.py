"""Compiles in another process: a fresh interpreter that shares nothing with the user's program."""

from __future__ import annotations

import base64
import json
import logging
import os
import subprocess
import sys

_log = logging.getLogger("anydnn.runtime")


def compile_in_worker(identity: str, units: list[str]) -> list[bytes]:
    """A binary for each translation unit. On any failure they are empty: the caller can compile."""
    if sys.executable and not getattr(sys, "frozen", False):
        try:
            worker = subprocess.run(
                [sys.executable, "-P", "-m", "anydnn.runtime.worker_main"],
                input=json.dumps({"identity": identity, "units": units}).encode(),
                env={**os.environ, "PYTHONPATH": os.pathsep.join(map(str, sys.path))},
                capture_output=True,
                check=True,
            )
            return [base64.b64decode(binary) for binary in json.loads(worker.stdout)]
        except (OSError, ValueError, subprocess.CalledProcessError) as error:
            _log.debug("a build worker failed: %s %s", error, getattr(error, "stderr", ""))
    return [b""] * len(units)
