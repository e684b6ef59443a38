"""Network: a Topology, ready to run."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from anydnn.errors import InputError
from anydnn.graph.topology import Topology
from anydnn.network.options import Options
from anydnn.network.runnable import Runnable
from anydnn.network.runner import Runner


@dataclass(frozen=True)
class Compiled:
    """A topology and its options, fixed. Each Network made from it has variables of its own."""

    topology: Topology
    options: Options


class Network(Runnable):
    """With fixed shapes it is compiled at once; with named dimensions, when it first runs."""

    def __init__(self, source: Topology | Compiled, **options: Any) -> None:
        if isinstance(source, Topology):
            source = Compiled(source.snapshot(), Options.parse(**options))
        elif not isinstance(source, Compiled):
            raise TypeError(f"a Network is made from a Topology, not a {type(source).__name__}")
        elif options:
            source = Compiled(source.topology, Options.parse(**vars(source.options) | options))
        topology = self.topology = source.topology
        if not (topology.outputs or topology.updates or source.options.outputs):
            raise InputError("the topology has no output and no update; call its `output` method")
        self.runner, self.inputs = Runner.of(topology, source.options), [*topology.inputs.values()]
        if not topology.depends_on_sizes:
            self.prepare({})

    def __repr__(self) -> str:
        return f"Network({[port.name for port in self.inputs]}, device={self.device.name!r})"


def compile(topology: Topology, **options: Any) -> Compiled:
    """Checks and compiles a topology, so that Networks made from it find their kernels built."""
    compiled = Compiled(topology.snapshot(), Options.parse(**options))
    Network(compiled)
    return compiled
