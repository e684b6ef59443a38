"""How much of the device's memory a Trainer's steps may take."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from anydnn.network.options import Options
from anydnn.runtime import Device

if TYPE_CHECKING:
    from anydnn.compiler.settings import Settings

_SHARE_OF_THE_DEVICE = 7 / 8
_THRIFTY_BYTES, _THRIFTY_WORK = 5 * 2**29, 1 / 32


@dataclass(frozen=True)
class _UsualLimits(Options):
    limits: tuple[tuple[int, float], ...] = ()

    def settings(self, device: Device) -> Settings:
        return replace(super().settings(device), memory_limits=self.limits)


def with_usual_limits(options: Options, device: Device, is_quantised: bool) -> Options:
    """Whoever trains a quantised model is short of memory, so that also takes what comes cheap."""
    if options.memory_limit is not None:
        return options
    thrift = [(_THRIFTY_BYTES, _THRIFTY_WORK)] * is_quantised
    limits = *thrift, (int(device.total_bytes * _SHARE_OF_THE_DEVICE), 1.0)
    return _UsualLimits(**vars(options), limits=limits)
