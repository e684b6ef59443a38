"""What has never run on a kind of hardware earns its place on the user's own, in another process.

It must build, give the plain kernels' result, and be faster. The verdict is cached.
"""

from __future__ import annotations

import logging
import signal
import warnings
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace

import msgspec
import numpy as np

from anydnn.network.keys import SOURCE
from anydnn.network.tuning_file import shipped_table
from anydnn.progress import progress
from anydnn.runtime import Device
from anydnn.runtime.cache import DiskCache
from anydnn.runtime.workers import HangError, ask
from anydnn.target import TILES, Target

MOST_SECONDS = 60

_log = logging.getLogger("anydnn")


class Measurement(msgspec.Struct):
    tile: str
    is_rival: bool
    """Whether it is a portable kernel that has to be beaten."""
    is_right: bool
    seconds: float = 0
    """0 if it was only checked."""
    estimate: float = 1


class Verdict(msgspec.Struct):
    summary: str
    passed: bool = False
    is_fault: bool = False
    paces: dict[str, float] = {}


def judge(measurements: Iterable[Measurement]) -> Verdict:
    found = list(measurements)
    if wrong := [x.tile for x in found if not x.is_right]:
        return Verdict(f"{wrong[0]} gave a wrong result", is_fault=True)
    own, rivals = ([x for x in found if x.seconds and x.is_rival == y] for y in (False, True))
    best = min(own, key=lambda x: x.seconds)
    usual = float(np.median([x.seconds / x.estimate for x in own]))
    paces = {x.tile: round(x.seconds / x.estimate / usual, 2) for x in own}
    if not rivals:
        return Verdict(f"{best.tile} is the fastest", passed=True, paces=paces)
    gain = min(x.seconds for x in rivals) / best.seconds
    return Verdict(f"{gain:.2f} times as fast as the plain kernel", gain > 1, paces=paces)


class Trials:
    def __init__(self, device: Device) -> None:
        self._device, target = device, device.target
        untried = target.untried if device.identity else ()
        self.names = [x for x in untried if x != TILES or not shipped_table(target)]
        scope = f"{device.identity}|{target}|{SOURCE}" if self.names else ""
        self._disk = DiskCache("trials", scope)
        self.verdicts: dict[str, Verdict] = {}
        for name in self.names:
            with suppress(msgspec.DecodeError):
                self.verdicts[name] = msgspec.json.decode(self._disk.get(name) or b"", type=Verdict)

    @property
    def failed(self) -> list[str]:
        return [name for name, verdict in self.verdicts.items() if not verdict.passed]

    def applied_to(self, target: Target) -> Target:
        """Less what has failed, and with the paces of what has passed."""
        for name in self.failed:
            target = target.without(name)
        passed = (verdict for verdict in self.verdicts.values() if verdict.passed)
        return replace(target, paces=tuple(sorted(x for y in passed for x in y.paces.items())))

    def hold_any_of(self, names: Iterable[str | None]) -> bool:
        """Those that have no verdict yet. It says if there were any."""
        waiting = [x for x in self.names if x in names and x not in self.verdicts]
        for name in waiting:
            # A CPU's driver may well not know its processor's instruction.
            if (verdict := self.hold(name)).is_fault and self._device.target.kind != "cpu":
                message = f"{self._device.name}, {name}: {verdict.summary}. anydnn does without."
                warnings.warn(message, RuntimeWarning, stacklevel=2)
        return bool(waiting)

    def hold(self, name: str) -> Verdict:
        with progress(f"trying {name}"):
            verdict, lasts = self._held(name)
        _log.info("the trial of %s: %s", name, verdict.summary)
        if lasts:
            self._disk.put(name, msgspec.json.encode(verdict))
        self.verdicts[name] = verdict
        return verdict

    def _held(self, name: str) -> tuple[Verdict, bool]:
        """With whether to keep it: the device may have been full, or the user impatient."""
        request = msgspec.json.encode([self._device.identity, self._device.target, name])
        try:
            status, reply = ask("anydnn.network.trial_main", request, MOST_SECONDS)
        except HangError:
            return Verdict(f"the driver hung for {MOST_SECONDS} s", is_fault=True), True
        except OSError as error:
            return Verdict(f"no process could be started for its trial: {error}"), False
        if status:
            verdict = Verdict(f"its trial ended with status {status}", is_fault=True)
            return verdict, status not in (1, -signal.SIGINT, -signal.SIGTERM)
        found = msgspec.json.decode(reply, type=list[Measurement] | str)
        return Verdict(found, is_fault=True) if isinstance(found, str) else judge(found), True
