"""A point in a device's queue, to wait for or to depend on."""

from __future__ import annotations

import time
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from anydnn.runtime import api
from anydnn.runtime.waiting import Backlog

if TYPE_CHECKING:
    import pyopencl as cl

_COMPLETE = 0
_NAP_SHARE, _LONGEST_NAP = 1 / 32, 0.002


@dataclass(frozen=True, eq=False)
class Event:
    opencl: cl.Event | None
    """None if the work was done at once, as on the reference device."""
    backlog: Backlog = field(default_factory=Backlog)
    position: int = 1
    """Where it lies in the backlog. By default nothing is known, so a wait may be long."""

    @property
    def done(self) -> bool:
        if self.opencl is None:
            return True
        api.refuse_if_forked()
        return self.opencl.command_execution_status <= _COMPLETE

    def wait(self) -> None:
        if self.opencl is not None:
            api.refuse_if_forked()
            with api.translated("waiting for an event"):
                start = time.monotonic()
                while self.backlog.naps and not self.done:
                    time.sleep(min(_NAP_SHARE * (time.monotonic() - start), _LONGEST_NAP))
                self.backlog.wait(self.position, self.opencl.wait)
