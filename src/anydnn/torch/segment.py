"""The nodes of one turn on the device, as one program."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.fx import Node

from anydnn.expr.size import Size
from anydnn.graph import movement
from anydnn.graph.leaves import constant
from anydnn.graph.node import Label, Value, labelled
from anydnn.graph.primitive import values_in
from anydnn.graph.topology import Port
from anydnn.graph.trace import Graph, Trace
from anydnn.network.options import Options
from anydnn.network.programs import Build
from anydnn.network.runner import Runner
from anydnn.network.store import WeightStore
from anydnn.ops.random import mixed
from anydnn.runtime import Device, DeviceArray, to_device
from anydnn.tensor import dtype as dtypes
from anydnn.torch.converters import convert, is_random
from anydnn.torch.placement import Placement, example
from anydnn.torch.sizes import size_of, symbols_in
from anydnn.torch.tensors import DTYPES

_SEED = "the seed"
_Numbers = tuple[tuple[str, Any], ...]


class Segment:
    def __init__(
        self,
        own: Sequence[Node],
        outputs: Sequence[Node],
        placement: Placement,
        options: Options,
        device: Device,
    ) -> None:
        self.outputs, self._device = outputs, device
        used = {*own, *placement.behind(x for node in own for x in node.all_input_nodes)}
        turn = placement.turns[own[0]]
        self._nodes = [node for node in own[0].graph.nodes if node in used]
        given = [node for node in self._nodes if placement.turns.get(node, turn) != turn]
        self.tensors = [node for node in given if isinstance(example(node), torch.Tensor)]
        self.numbers = [node for node in given if not isinstance(example(node), torch.Tensor)]
        self._sizes = {node for node in self._nodes if node in placement.sizes}
        known = {s for s, (node, _) in placement.sources.items() if placement.turns[node] < turn}
        self._known, self._is_random = known, any(map(is_random, own))
        wanted = [example(node) for node in (*self._sizes, *self.numbers)]
        wanted += [size for node in self.tensors for size in example(node).shape]
        self.symbols = sorted({s for n in wanted if self._is_known(n) for s in symbols_in(n) or ()})
        self._runner = Runner(self._define, WeightStore(), options)

    def _is_known(self, number: Any) -> bool:
        symbols = symbols_in(number)
        return symbols is not None and symbols <= self._known

    def run(
        self,
        tensors: Mapping[Node, DeviceArray],
        numbers: Mapping[Node, Any],
        symbols: Mapping[str, int],
    ) -> dict[Node, DeviceArray]:
        """Queues the program, and does not wait."""
        # Whatever cannot be a size is compiled in.
        fixed = [(n.name, x) for n, x in numbers.items() if not self._is_known(example(n))]
        fixed += [(name, value) for name, value in symbols.items() if value < 0]
        feed = {node.name: array for node, array in tensors.items()}
        for name, value in symbols.items():
            feed[_carrier(name)] = to_device(np.empty((max(value, 0), 0), bool), self._device)
        if self._is_random:
            seed = int(torch.randint(2**62, (), device="cpu"))
            feed[_SEED] = to_device(np.uint64(seed), self._device)
        results = self._runner.run(feed, tuple(fixed))
        arrays = {node: results[node.name] for node in self.outputs}
        return arrays if feed else {n: to_device(x, self._device) for n, x in arrays.items()}

    def _define(self, fixed: _Numbers) -> tuple[list[Port], Build]:
        ports = [Port(_carrier(name), dtypes.bool_, (name, 0)) for name in self.symbols]
        ports += [Port(_SEED, np.dtype(np.uint64), ())] * self._is_random
        for node in self.tensors:
            shape = tuple(n if isinstance(n, int) else str(n) for n in example(node).shape)
            ports.append(Port(node.name, DTYPES[example(node).dtype], shape))
        return ports, partial(self._build, dict(fixed))

    def _build(self, fixed: Mapping[str, Any], trace: Trace, inputs: Mapping[str, Value]) -> Graph:
        symbols = {name: fixed.get(name, inputs[_carrier(name)].shape[0]) for name in self.symbols}
        draws = itertools.count()
        values: dict[Node, Any] = {}
        for node in self._nodes:
            if node.name in fixed:
                values[node] = fixed[node.name]
            elif node in self._sizes or node in self.numbers:
                values[node] = size_of(example(node), symbols)
            elif node.name in inputs:
                with labelled(Label(node.name, "input_layout")):
                    values[node] = self._related(inputs[node.name], example(node).shape, symbols)
            else:
                needs = tuple(needed.name for needed in node.all_input_nodes)
                with trace.node(Label(node.name, str(node.target), needs)) as results:
                    values[node] = convert(
                        node,
                        values.__getitem__,
                        lambda: mixed(inputs[_SEED], constant(next(draws))),
                    )
                    results += values_in(values[node])
        return trace.finish({node.name: values[node] for node in self.outputs})

    def _related(self, x: Value, shape: Sequence[Any], symbols: Mapping[str, Size]) -> Value:
        """x with a size such as s0*s1 as that product, so that indices into it can simplify."""
        for axis, number in enumerate(shape):
            if self._is_known(number):
                x = movement.narrow(x, axis, 0, size_of(number, symbols))
        return x


def _carrier(symbol: str) -> str:
    """An integer reaches a program as the size of an empty input."""
    return f"the size {symbol}"
