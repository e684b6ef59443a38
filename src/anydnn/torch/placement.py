"""Decides where each node of an ATen graph runs, and in which turn."""

from __future__ import annotations

import operator
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.fx import Node
from torch.utils._pytree import tree_leaves

from anydnn.errors import Error, UnsupportedError
from anydnn.graph.leaves import Input, constant
from anydnn.graph.node import Label, labelled
from anydnn.target import Target
from anydnn.tensor.layout import Layout
from anydnn.torch.converters import convert
from anydnn.torch.sizes import example_of, symbol_of, symbols_in
from anydnn.torch.tensors import DTYPES

_warned: set[str] = set()


def example(node: Node) -> Any:
    """The node's result as traced: fake tensors and symbolic numbers."""
    return node.meta.get("val")


class Placement:
    """PyTorch takes the even turns and the device the odd ones.

    Views and size arithmetic are free: they have no turn, and whichever side needs one works it
    out. So what PyTorch receives is a true view with the strides that it traced.
    """

    def __init__(self, graph: torch.fx.Graph, target: Target, saved: set[Node]) -> None:
        self.turns: dict[Node, int] = {}
        self.sizes: dict[Node, set[str]] = {}
        """The free integers, each with the symbols in it."""
        self.sources: dict[str, tuple[Node, int | None]] = {}
        """For each symbol, the node of PyTorch's that gives it: as its value, or on an axis."""
        self._views: set[Node] = set()
        self._target = target
        ready: dict[Node, int] = {}
        host_turn = 0
        for node in graph.nodes:
            if node.op == "output":
                continue
            is_size = self._note_size(node)
            turn = max((ready[needed] for needed in self.needs(node)), default=0)
            if is_size:
                pass
            elif not self._is_convertible(node):
                # PyTorch's nodes keep their order, and with it their effects and random numbers.
                turn = host_turn = self.turns[node] = max(turn + turn % 2, host_turn)
                self._note_sources(node)
            elif self._is_view(node) and node not in saved:
                self._views.add(node)
            else:
                turn = self.turns[node] = turn | 1
            ready[node] = turn

    def is_on_device(self, node: Node) -> bool:
        return self.turns.get(node, 0) % 2 == 1

    def needs(self, node: Node) -> list[Node]:
        if node in self.sizes:
            return [self.sources[symbol][0] for symbol in self.sizes[node]]
        return node.all_input_nodes  # type: ignore[no-any-return]

    def behind(self, nodes: Iterable[Node]) -> Iterator[Node]:
        """The nodes themselves, and whatever the views among them are made from."""
        waiting, seen = list(nodes), set()
        while waiting:
            if (node := waiting.pop()) not in seen:
                seen.add(node)
                yield node
                waiting += node.all_input_nodes if node in self._views else []

    def _note_size(self, node: Node) -> bool:
        symbols = symbols_in(example(node)) if node.op == "call_function" else None
        if symbols is not None and symbols <= self.sources.keys():
            self.sizes[node] = symbols
        return node in self.sizes

    def _note_sources(self, node: Node) -> None:
        value = example(node)
        numbers = enumerate(value.shape) if isinstance(value, torch.Tensor) else [(None, value)]
        for axis, number in numbers:
            if symbol := symbol_of(number):
                self.sources.setdefault(symbol, (node, axis))

    def _is_view(self, node: Node) -> bool:
        if node.target is operator.getitem:
            return node.args[0] in self._views
        return bool(node.target.is_view)

    def _is_convertible(self, node: Node) -> bool:
        if node.target is operator.getitem:
            return node.args[0] in self._views or self.is_on_device(node.args[0])
        if node.op != "call_function" or not _tensors_in(example(node)):
            return False
        try:
            self._try_out(node)
        except Error as error:
            if (name := str(node.target)) not in _warned:
                _warned.add(name)
                warnings.warn(f"anydnn leaves {name} to PyTorch: {error}", stacklevel=1)
            return False
        return True

    def _try_out(self, node: Node) -> None:
        for tensor in _tensors_in([example(n) for n in (node, *node.all_input_nodes)]):
            if tensor.device.type != "cpu" or tensor.layout != torch.strided:
                raise UnsupportedError("only dense tensors on the CPU are taken")
            if tensor.dtype not in DTYPES or (
                tensor.dtype == torch.float64
                and not (self._target.float64 or self._target.kind == "reference")
            ):
                raise UnsupportedError(f"the device has no {tensor.dtype}")
        with labelled(Label(node.name, "trial")):
            convert(node, _stand_in, lambda: constant(0, "uint64"))


def _tensors_in(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _stand_in(node: Node) -> Any:
    value = example(node)
    if not isinstance(value, torch.Tensor):
        return example_of(value)
    shape = tuple(map(example_of, value.shape))
    return Input(node.name, Layout.plain(DTYPES[value.dtype], shape))()
