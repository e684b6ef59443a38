"""The forward pass of a Network."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from anydnn import ops
from anydnn.errors import UnsupportedError
from anydnn.graph.leaves import Variable
from anydnn.graph.node import Value, in_order
from anydnn.graph.primitive import Call
from anydnn.graph.topology import Topology
from anydnn.graph.trace import Graph, Trace
from anydnn.network.network import Network
from anydnn.tensor.dtype import is_float
from anydnn.train.forward import Choices, Forward
from anydnn.train.preparing.logits import with_logits
from anydnn.train.preparing.summary import what_learns


class BuiltForward(Forward):
    """It runs as it was written: its author chose how it normalises, and what it updates."""

    def __init__(self, network: Network, choices: Choices) -> None:
        if choices.lora:
            raise UnsupportedError("lora= needs a loaded model; in a Topology, write the adapters")
        topology = self._topology = network.topology.snapshot()
        floats = [
            name for name, (layout, _) in topology.variables.items() if is_float(layout.dtype)
        ]
        free = [name for name in floats if name not in topology.updates]
        given = set(_given_statistics(topology))
        self.inputs = network.inputs
        learnable = [name for name in free if name not in given]
        self.weights = choices.selected(learnable, free)
        self.statistics = [name for name in floats if name in topology.updates]
        self.saved = list(topology.variables)
        self.summary = what_learns(network.store, self.weights, learnable)
        self._store, self._activation = network.store, choices.activation

    def build(self, trace: Trace, inputs: Mapping[str, Value], *, training: bool) -> Graph:
        graph = self._topology.build(trace, {port.name: inputs[port.name] for port in self.inputs})
        return with_logits(graph, trace, self._activation, self._store, self.weights)


def _given_statistics(topology: Topology) -> Iterator[str]:
    for node in in_order(topology.outputs.values()):
        if isinstance(node.op, Call) and node.op.primitive is ops.batch_norm:
            arguments = node.op.arguments(node.operands)
            leaves = (arguments["mean"].op, arguments["variance"].op)
            yield from (leaf.name for leaf in leaves if isinstance(leaf, Variable))
