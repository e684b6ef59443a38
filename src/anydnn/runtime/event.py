"""A point in a device's queue, to wait for or to depend on."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from anydnn.runtime import api

if TYPE_CHECKING:
    import pyopencl as cl

_COMPLETE = 0


@dataclass(frozen=True, eq=False)
class Event:
    opencl: cl.Event | None
    """None if the work was done at once, as on the reference device."""

    @property
    def done(self) -> bool:
        return self.opencl is None or self.opencl.command_execution_status <= _COMPLETE

    def wait(self) -> None:
        if self.opencl is not None:
            api.refuse_if_forked()
            with api.translated("waiting for an event"):
                self.opencl.wait()
