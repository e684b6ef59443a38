"""The runners behind a Trainer's graphs, made when a batch first shows the targets' types."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from anydnn.errors import InputError
from anydnn.graph.topology import Port
from anydnn.network.executable import Receipt
from anydnn.network.feed import Tensor, checked_feed
from anydnn.network.options import Options
from anydnn.network.runner import Build, Runner, Stats
from anydnn.network.store import WeightStore
from anydnn.runtime import DeviceArray, to_device

# Up to here each shape of batch has a program of its own. Which kernels a batch meets, and so the
# bits of its result, then do not depend on the batches before it, and a resumed run is exact.
MOST_EXACT_SHAPES = 4


class _Runner(Runner):
    def queue(self, feed: Mapping[str, DeviceArray], receipt: Receipt | None) -> dict[str, Any]:
        tensors = checked_feed(self.inputs, feed, self.device)
        outputs, _ = self._store.in_turn(self._run, tensors, False, receipt)
        return {name: self._on_device(x) for name, x in outputs.items()}


class Programs:
    def __init__(self, inputs: Mapping[str, Port], store: WeightStore, options: Options) -> None:
        self.stats = Stats()
        self._last: _Runner | None = None
        self._inputs, self._store, self._options = inputs, store, options
        self._shapes: dict[Build, set[tuple[tuple[int, ...], ...]]] = {}
        self._runners: dict[Build, dict[tuple[Port, ...], _Runner]] = {}

    def run(
        self, build: Build, feed: Mapping[str, Tensor], receipt: Receipt | None = None
    ) -> dict[str, Any]:
        """Queues a graph, and returns its outputs as device arrays."""
        shapes, runners = self._shapes.setdefault(build, set()), self._runners.setdefault(build, {})
        if len(shapes) <= MOST_EXACT_SHAPES:
            shape = tuple(x.shape for x in feed.values())
            if len(shapes) == MOST_EXACT_SHAPES and shape not in shapes:
                runners.clear()
            shapes.add(shape)
        ports = tuple(self._inputs.get(name) or self._port(name, feed) for name in feed)
        if ports not in runners:
            is_exact = self._options.exact_shapes or len(shapes) <= MOST_EXACT_SHAPES
            options = replace(self._options, exact_shapes=is_exact)
            runners[ports] = _Runner(ports, build, self._store, options)
        self._last = runners[ports]
        self._last.stats = self.stats
        return self._last.queue({p.name: self._uploaded(p, feed[p.name]) for p in ports}, receipt)

    def last(self) -> Runner:
        if self._last is None:
            raise InputError("the Trainer has no program until its first step")
        return self._last

    def _port(self, name: str, feed: Mapping[str, Tensor]) -> Port:
        """A target's axes share the names of the first input's, where their sizes agree."""
        shape: list[int | str | None] = [None] * len(feed[name].shape)
        first = next(iter(self._inputs.values()), None)
        if first and first.shape and first.name in feed:
            sizes = zip(first.shape, feed[first.name].shape, feed[name].shape, strict=False)
            for axis, (declared, given, own) in enumerate(sizes):
                shape[axis] = declared if given == own else None
        return Port(name, feed[name].dtype, tuple(shape))

    def _uploaded(self, port: Port, x: Tensor) -> DeviceArray:
        if isinstance(x, DeviceArray):
            return x
        padding = [(int(lower), int(upper)) for lower, upper in port.padding] or None
        return to_device(x, self._options.device, format=port.format, padding=padding)
