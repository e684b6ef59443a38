"""Runs an ATen graph: its segments on the device, and what is left over in PyTorch."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import groupby
from operator import attrgetter
from typing import Any

import torch
from torch.fx import Node, map_arg

from anydnn.network.options import Options
from anydnn.runtime import DeviceArray
from anydnn.torch.placement import Placement, example
from anydnn.torch.segment import Segment
from anydnn.torch.sizes import memory_order, size_of
from anydnn.torch.tensors import Saved, Transfers, download


class Interpreter:
    """`lasting` are the positions of the parameters among the inputs.

    Outputs after the first `returned` are saved for the backward pass, and stay on the device.
    """

    def __init__(
        self,
        module: torch.fx.GraphModule,
        options: Options,
        transfers: Transfers,
        lasting: Sequence[int],
        returned: int | None,
    ) -> None:
        self._boxed_call = True  # AOTAutograd passes one list, which the callee may empty.
        graph, self._transfers = module.graph, transfers
        self._inputs = graph.find_nodes(op="placeholder")
        self._constants = {
            node: attrgetter(node.target)(module) for node in graph.find_nodes(op="get_attr")
        }
        self._lasting = {*(self._inputs[position] for position in lasting), *self._constants}
        outputs = list(graph.output_node().args[0])
        self._returned = outputs[:returned]
        self._saved = outputs[len(self._returned) :]
        saved = {*self._saved} - {*self._returned}
        self._placement = placement = Placement(graph, transfers.device.target, saved)

        turns = placement.turns
        wanted = set(placement.behind(graph.output_node().all_input_nodes))
        for node, turn in turns.items():
            wanted.update(x for x in placement.behind(node.all_input_nodes) if turns.get(x) != turn)
        self._steps: list[Segment | Node] = []
        for turn, group in groupby(sorted(turns, key=turns.__getitem__), turns.__getitem__):
            nodes = list(group)
            if turn % 2 == 0:
                self._steps += [node for node in nodes if node.op == "call_function"]
            elif results := [node for node in nodes if node in wanted]:
                self._steps.append(Segment(nodes, results, placement, options, transfers.device))

    def __call__(self, arguments: list[Any]) -> list[Any]:
        call = _Call(self._placement, dict(zip(self._inputs, arguments, strict=True)))
        call.on_host |= self._constants
        arguments.clear()
        for step in self._steps:
            if isinstance(step, Segment):
                self._queue(step, call)
            else:
                call.host(step)
        returned = map_arg(self._returned, call.host)
        return [*returned, *map_arg(self._saved, call.saved)]

    def _queue(self, segment: Segment, call: _Call) -> None:
        for node in segment.tensors:
            if node not in call.on_device:
                call.on_device[node] = self._transfers.on_device(
                    call.on_host[node], is_lasting=node in self._lasting
                )
        call.on_device |= segment.run(
            {node: call.on_device[node] for node in segment.tensors},
            {node: call.on_host[node] for node in segment.numbers},
            call.symbols(segment.symbols),
        )


class _Call:
    """The values of one call, on either side."""

    def __init__(self, placement: Placement, inputs: dict[Node, Any]) -> None:
        self._placement, self.on_host = placement, inputs
        self.on_device: dict[Node, DeviceArray] = {}

    def symbols(self, names: Iterable[str]) -> dict[str, int]:
        sources = ((name, *self._placement.sources[name]) for name in names)
        return {
            name: self.on_host[node] if axis is None else self.on_host[node].shape[axis]
            for name, node, axis in sources
        }

    def saved(self, node: Node) -> Any:
        return (
            Saved(self.on_device[node]) if self._placement.is_on_device(node) else self.host(node)
        )

    def host(self, node: Node) -> Any:
        if node not in self.on_host:
            self.on_host[node] = self._compute(node)
        elif isinstance(saved := self.on_host[node], Saved):
            self.on_host[node] = _laid_out(download(saved.array), example(node))
        return self.on_host[node]

    def _compute(self, node: Node) -> Any:
        if node in self._placement.sizes:
            return size_of(example(node), self.symbols(self._placement.sizes[node]))
        if self._placement.is_on_device(node):
            return _laid_out(download(self.on_device[node]), example(node))
        return node.target(*map_arg(node.args, self.host), **map_arg(node.kwargs, self.host))


def _laid_out(tensor: torch.Tensor, traced: torch.Tensor) -> torch.Tensor:
    """With its axes in the traced order in memory, on which later views rely."""
    order = memory_order(traced)
    if tensor.permute(order).is_contiguous():
        return tensor
    return torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype, device="cpu").copy_(tensor)
