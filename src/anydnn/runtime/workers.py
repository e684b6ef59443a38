"""Work in another process: a fresh interpreter that shares nothing with the user's program."""

from __future__ import annotations

import base64
import json
import logging
import os
import subprocess
import sys
import time
from contextlib import suppress
from typing import TextIO

from anydnn.runtime.waiting import Background

_log = logging.getLogger("anydnn.runtime")


class HangError(Exception):
    """The other process did not end in time."""


def usable_cores() -> int:
    affinity = getattr(os, "sched_getaffinity", None)
    return len(affinity(0)) if affinity else os.cpu_count() or 1


def _started(module: str, *arguments: str, stderr: int) -> subprocess.Popen[bytes]:
    if not sys.executable or getattr(sys, "frozen", False):
        raise OSError("this program has no Python interpreter to start")
    path = os.pathsep.join(map(str, sys.path))
    return subprocess.Popen(
        [sys.executable, "-P", "-m", module, *arguments],
        # OpenBLAS's threads would spin as they start, on the cores that are wanted.
        env={**os.environ, "PYTHONPATH": path, "OPENBLAS_NUM_THREADS": "1"},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=stderr,
    )


def replies() -> TextIO:
    """For the other process: its standard output, from which a driver's printing is kept."""
    own = os.fdopen(os.dup(sys.stdout.fileno()), "w", encoding="utf-8")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    return own


def ask(module: str, line: bytes, seconds: float) -> tuple[int, bytes]:
    """Runs a module on a line of input, and gives its status and its reply."""
    process = _started(module, stderr=subprocess.PIPE)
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
    """It loads the driver at once, and ends when it is dismissed, or when this process does."""

    def __init__(self, identity: str) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        try:
            module = "anydnn.runtime.worker_main"
            self._process = _started(module, identity, stderr=subprocess.DEVNULL)
        except (OSError, ValueError) as error:
            _log.debug("a build worker did not start: %s", error)

    @property
    def is_running(self) -> bool:
        return self._process is not None and self._process.poll() is None

    def compile(self, unit: str) -> bytes:
        """A translation unit's binary. On a failure it is empty, and the worker has ended."""
        if process := self._process:
            assert process.stdin and process.stdout
            try:
                process.stdin.write(f"{json.dumps(unit)}\n".encode())
                process.stdin.flush()
                return base64.b64decode(json.loads(process.stdout.readline()))
            except (OSError, ValueError):
                self.dismiss()
                _log.debug("a build worker failed, with the status %s", process.returncode)
        return b""

    def dismiss(self) -> None:
        if self._process:
            with suppress(OSError), self._process:
                self._process.kill()


class Workers:
    """Those that are idle. One that is not wanted within some seconds is dismissed."""

    def __init__(self, identity: str, patience: float) -> None:
        self._identity, self._patience = identity, patience
        self._idle: dict[object, Worker] = {}
        """Threads share it with no lock: whichever pops a worker has it."""

    def __bool__(self) -> bool:
        return bool(self._idle)

    def take(self) -> Worker:
        """An idle one, or else a new one."""
        with suppress(KeyError):
            while not (worker := self._idle.popitem()[1]).is_running:
                worker.dismiss()
            return worker
        return Worker(self._identity)

    def hold(self, worker: Worker) -> object:
        """It is idle, and stays until it is taken or this ticket is released."""
        self._idle[ticket := object()] = worker
        return ticket

    def release(self, ticket: object) -> None:
        """Its time starts to run, unless it has been taken."""
        Background(self._dismiss, ticket, self._patience)

    def dismiss_all(self) -> None:
        for ticket in [*self._idle]:
            self._dismiss(ticket, 0)

    def _dismiss(self, ticket: object, delay: float) -> None:
        time.sleep(delay)
        if worker := self._idle.pop(ticket, None):
            worker.dismiss()
