"""A run that has been queued, and may still be going on."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from anydnn.errors import InputError
from anydnn.runtime import DeviceArray, Event
from anydnn.runtime.faults import Doubt, settle


@dataclass(frozen=True, eq=False)
class Pending:
    outputs: Mapping[str, DeviceArray]
    """They may be fed to another run at once."""
    _doubts: tuple[Doubt, ...]
    _event: Event

    def __repr__(self) -> str:
        return f"Pending({list(self.outputs)}, done={self.done})"

    @property
    def done(self) -> bool:
        return self._event.done

    @property
    def event(self) -> Any:
        """The run's end as a pyopencl Event; None on the reference device."""
        return self._event.opencl

    def wait(self) -> None:
        """Waits for this run alone. An error that it met is raised by `result`."""
        self._event.wait()

    def result(self) -> dict[str, Any]:
        """Waits, and gives the outputs as NumPy arrays."""
        self.wait()
        settle(self._doubts)
        return {name: x.numpy() for name, x in self.outputs.items()}


def as_event(dependency: Any) -> Event:
    if isinstance(dependency, Pending):
        return dependency._event
    if not hasattr(dependency, "command_execution_status"):
        raise InputError(f"a run can come after other runs and pyopencl Events, not {dependency!r}")
    return Event(dependency)
