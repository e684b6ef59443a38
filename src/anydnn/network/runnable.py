"""The methods that Model and Network have in common."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from anydnn.errors import InputError
from anydnn.graph.topology import Port
from anydnn.network.declaring import Shapes
from anydnn.network.inspection import NO_PROFILE, NO_VALUES, Inspection
from anydnn.network.options import Options
from anydnn.network.pending import Pending
from anydnn.network.runner import Runner, Stats
from anydnn.network.store import WeightStore
from anydnn.runtime import Device
from anydnn.tensor.dtype import Array


class Runnable:
    """Threads may share one: they take turns to queue their runs."""

    runner: Runner
    inputs: list[Port]

    @property
    def device(self) -> Device:
        """Where it runs."""
        return self.runner.device

    @property
    def store(self) -> WeightStore:
        """The weights, which all its programs share."""
        return self.runner.store

    @property
    def options(self) -> Options:
        """The options that it was made with."""
        return self.runner.options

    @property
    def stats(self) -> Stats:
        """The counts of compilations, launches and memory."""
        return self.runner.stats

    @property
    def tuned(self) -> list[dict[str, Any]]:
        """What `tune` has measured: each problem, its fastest kernel, and both times."""
        return self.runner.building.tuned

    def run(self, feed: Mapping[str, Any] = {}, *, on_device: bool = False) -> dict[str, Any]:
        """The outputs by name: arrays, or at once device arrays if asked, or if all inputs are."""
        return self.runner.run(feed, None, on_device)

    def submit(self, feed: Mapping[str, Any] = {}, after: Iterable[Any] = ()) -> Pending:
        """Queues a run and returns at once. It starts `after` these runs and pyopencl Events."""
        return self.runner.submit(feed, after)

    def prepare(self, shapes: Shapes) -> None:
        """Compiles for inputs of these shapes now. A string in one says that the axis varies.

        Inputs of a fixed shape may be left out; and if any axis varies, so may all the others.
        """
        self.runner.prepare(shapes)

    def read(self, name: str) -> Array:
        """A copy of a variable's contents."""
        return self.store.read(name)

    def write(self, name: str, array: Any) -> None:
        """Replaces a variable's contents with an array of the same shape."""
        self.store.write(name, array)

    def describe(self) -> list[dict[str, Any]]:
        """A JSON-serialisable object for each node as written, for the last run's shapes."""
        return self._inspection().describe()

    def plan(self) -> dict[str, Any]:
        """The `kernels`, `buffers` and `arenas` behind the last run, as JSON-serialisable data."""
        return self._inspection().plan()

    def values(self) -> dict[str, Array]:
        """Every node's value in the last run, by id, in the order in which they were written."""
        if self.runner.inspection is None:
            raise InputError(NO_VALUES)
        return self.runner.inspection.values()

    def profile(self) -> list[dict[str, Any]]:
        """Each launch of the last run: its kernel, the nodes in it, and its seconds."""
        if self.runner.inspection is None:
            raise InputError(NO_PROFILE)
        return self.runner.inspection.profile()

    def _inspection(self) -> Inspection:
        if self.runner.inspection is None:
            shapes = ((port.name, port.shape or ()) for port in self.inputs)
            self.prepare({name: [n if type(n) is int else 1 for n in x] for name, x in shapes})
        assert self.runner.inspection
        return self.runner.inspection
