"""What Model and Network share: from a call's shapes to a program that serves them, and its run."""

from __future__ import annotations

import logging
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from anydnn.compiler.delicacy import has_halves
from anydnn.compiler.passes.widening import computed_wide
from anydnn.compiler.program import Implementation
from anydnn.errors import DeviceError, InputError, OutOfMemoryError
from anydnn.expr.size import Scope, present
from anydnn.graph.ambient import isolated
from anydnn.graph.custom import Custom
from anydnn.graph.evaluate import evaluate
from anydnn.graph.leaves import Input, Stored
from anydnn.graph.node import Label, Value, in_order
from anydnn.graph.topology import Port, Topology
from anydnn.graph.trace import Graph, Trace
from anydnn.kernels.selector import Override
from anydnn.network.arenas import Arenas
from anydnn.network.building import Building
from anydnn.network.description import describe
from anydnn.network.executable import Executable, Receipt, Run, UnservedError
from anydnn.network.feed import Tensor, check_names, checked_feed, dimension_names, dimensions
from anydnn.network.inspection import KEPT, check_node_names, with_chosen_outputs
from anydnn.network.options import Options
from anydnn.network.pending import Pending, as_event
from anydnn.network.plan import plan
from anydnn.network.store import WeightStore
from anydnn.runtime import DeviceArray, Event, Memory, select_device, to_device
from anydnn.runtime.faults import Doubt
from anydnn.tensor.dtype import Array
from anydnn.tensor.layout import Format, Layout, Padding

Build = Callable[[Trace, Mapping[str, Value]], Graph]
_Results = tuple[Mapping[str, Tensor], tuple[Doubt, ...]]
_Arrangements = tuple[tuple[Format, Padding], ...]

MOST_PROGRAMS = 16
# While compiling, a size that depends on no more data than this is worked out with NumPy.
_SHAPE_ARITHMETIC = 4096

_log = logging.getLogger("anydnn")


@dataclass
class Stats:
    compilations: int = 0
    """Programs planned so far."""
    builds: int = 0
    """Kernels that the driver has compiled so far, not counting those found in a cache."""
    kernels: int = 0
    """The last run's launches."""
    host_nodes: int = 0
    """Nodes whose data the last run computed on the host."""
    peak_bytes: int = 0
    """All the device memory that the last run held, weights included."""
    current_bytes: int = 0
    """What it holds between runs: weights, variables and working memory."""


@dataclass(eq=False)
class _Compiled:
    """A graph for some sizes of the inputs, and what runs it: an executable, or else NumPy."""

    exact: Mapping[str, int]
    arrangements: _Arrangements
    graph: Graph
    results: Mapping[Label, Sequence[Value]]
    executable: Executable | None
    weights_read: Mapping[str, Array]

    def check_weights(self, store: WeightStore) -> None:
        for name, array in self.weights_read.items():
            if (now := store.contents(name)) is not array and now.tobytes() != array.tobytes():
                raise UnservedError(f"the weight {name!r}, which is a parameter, has changed")

    def check(self, sizes: Mapping[str, int], arrangements: _Arrangements) -> None:
        if arrangements != self.arrangements:
            raise UnservedError("an input has another rank, format or padding")
        self.arrangements = arrangements  # The same objects compare at once on the next call.
        for name, size in sizes.items():
            if size != self.exact.get(name, max(size, 1)):
                assumed = f"== {self.exact[name]}" if name in self.exact else ">= 1"
                raise UnservedError(f"the guard {name} {assumed} failed")
        if self.executable:
            self.executable.check_guards(sizes)


class Runner:
    """Threads may share one: they take turns to queue their runs."""

    def __init__(
        self, inputs: Sequence[Port], build: Build, store: WeightStore, options: Options
    ) -> None:
        self.inputs = list(inputs)
        self.device = select_device(options.device)
        self.stats = Stats()
        self._build, self._store, self._options = build, store, options
        self._arenas = Arenas(self.device)
        self._building = Building(self.device, store, self._arenas, options, self._run_apart)
        self.tuned = self._building.tuned
        """What `tune` has measured: each problem, its fastest kernel, and both times."""
        self._programs: list[_Compiled] = []
        """The one that ran last comes first."""
        self._first_sizes: dict[str, int] = {}
        self._changing: set[str] = set()
        self._last: tuple[_Compiled, Run] | None = None
        self._kept: Mapping[str, Tensor] | None = None
        self._fixed_bytes = 0
        self._last_call: tuple[object, dict[str, int], _Arrangements] | None = None

    @property
    def store(self) -> WeightStore:
        """The weights, which all its programs share."""
        return self._store

    @property
    def options(self) -> Options:
        """The options that it was made with."""
        return self._options

    def run(self, feed: Mapping[str, Any] = {}) -> dict[str, Any]:
        """The outputs by name: arrays, or at once device arrays if every input is one."""
        tensors = checked_feed(self.inputs, feed, self.device)
        stays_on_device = set(map(type, tensors.values())) == {DeviceArray}
        outputs, doubts = self._store.in_turn(self._run, tensors, not stays_on_device)
        if stays_on_device:
            return {name: self._on_device(x) for name, x in outputs.items()}
        if not outputs:
            Pending({}, doubts, self.device.mark()).result()
        return {name: x.numpy() if isinstance(x, DeviceArray) else x for name, x in outputs.items()}

    def submit(self, feed: Mapping[str, Any] = {}, after: Iterable[Any] = ()) -> Pending:
        """Queues a run and returns at once. It starts `after` these runs and pyopencl Events."""
        tensors = checked_feed(self.inputs, feed, self.device)
        events = [as_event(dependency) for dependency in after]
        return self._store.in_turn(self._submit, tensors, events)

    def _submit(self, tensors: Mapping[str, Tensor], events: Sequence[Event]) -> Pending:
        if events:  # Compiling may use the queue, so it comes before the queue is held up.
            next(self._candidates(tensors))
            self.device.wait_for(events)
        outputs, doubts = self._run(tensors)
        on_device = {name: self._on_device(x) for name, x in outputs.items()}
        return Pending(on_device, doubts, self.device.mark())

    def prepare(self, shapes: Mapping[str, Sequence[int]]) -> None:
        """Compiles for inputs of these shapes now. Inputs of a fixed shape may be left out."""
        fixed = {
            p.name: p.shape
            for p in self.inputs
            if p.shape is not None and all(type(n) is int for n in p.shape)
        }
        shapes = {**fixed, **shapes}  # type: ignore[dict-item]
        check_names(self.inputs, shapes)
        for name, shape in shapes.items():
            if not all(isinstance(size, int | np.integer) and size >= 0 for size in shape):
                raise InputError(
                    f"the shape of the input {name!r} must be whole numbers, not {shape}"
                )
        zeros = {
            p.name: np.broadcast_to(np.zeros((), p.dtype), shapes[p.name]) for p in self.inputs
        }
        self._store.in_turn(next, self._candidates(zeros))

    def read(self, name: str) -> Array:
        """A copy of a variable's contents."""
        return self._store.read(name)

    def write(self, name: str, array: Any) -> None:
        """Replaces a variable's contents with an array of the same shape."""
        self._store.write(name, array)

    def describe(self) -> list[dict[str, Any]]:
        """A JSON-serialisable object for each node as written, for the last run's shapes."""
        compiled, run = self._latest()
        if compiled.executable:
            implementations = compiled.executable.program.implementations
        else:
            implementations = {
                n.label: Implementation("reference") for n in compiled.graph.nodes() if n.label
            }
        return describe(compiled.results, compiled.graph, implementations, run.values)

    def plan(self) -> dict[str, Any]:
        """The `kernels`, `buffers` and `arenas` behind the last run, as JSON-serialisable data."""
        compiled, run = self._latest()
        if compiled.executable is None:
            raise InputError("the reference device has no kernels and no memory plan")
        return plan(
            compiled.executable.program, Scope({**compiled.graph.scope.values, **run.values})
        )

    def values(self) -> dict[str, Array]:
        """Every node's value in the last run, by id, in the order in which they were written."""
        if self._kept is None:
            raise InputError("no values were kept: pass debug=True, then run")
        return {name.removeprefix(KEPT): np.asarray(x) for name, x in self._kept.items()}

    def _latest(self) -> tuple[_Compiled, Run]:
        if not self._programs:
            free = {
                p.name: [1 if n is None or isinstance(n, str) else n for n in p.shape or ()]
                for p in self.inputs
            }
            self.prepare(free)
        return self._last or (self._programs[0], Run({}))

    def profile(self) -> list[dict[str, Any]]:
        """Each launch of the last run: its kernel, the nodes in it, and its seconds."""
        if self._last is None or self._last[1].timings is None:
            raise InputError("there is no profile: pass profile=True, then run")
        return [
            {"kernel": kernel.source.template, "nodes": list(kernel.nodes), "seconds": seconds}
            for kernel, seconds in self._last[1].timings
        ]

    def _run_apart(
        self, topology: Topology, feed: Mapping[str, Array], kernels: Mapping[str, Override]
    ) -> dict[str, Any]:
        inputs, options = list(topology.inputs.values()), Options(self.device, kernels=kernels)
        return Runner(inputs, topology.build, WeightStore(), options).run(feed)

    def _on_device(self, x: Tensor) -> DeviceArray:
        return x if isinstance(x, DeviceArray) else to_device(x, self.device)

    def _run(
        self,
        tensors: Mapping[str, Tensor],
        is_awaited: bool = False,
        receipt: Receipt | None = None,
    ) -> _Results:
        try:
            outputs, doubts = self._compute(tensors, is_awaited, receipt)
        except (MemoryError, OutOfMemoryError) as error:
            self._arenas.release()  # What the run did get would be missed by everything else.
            self._count_memory()
            if isinstance(error, OutOfMemoryError):
                raise
            raise OutOfMemoryError(f"the host is out of memory: {error}") from None
        if not self._options.debug:
            return outputs, doubts
        self._kept = {name: x for name, x in outputs.items() if name.startswith(KEPT)}
        return {name: x for name, x in outputs.items() if name not in self._kept}, doubts

    def _count_memory(self) -> None:
        executables = (compiled.executable for compiled in self._programs)
        held = {memory for x in executables if x for memory in x.fixed.values()}
        self._fixed_bytes = sum(memory.nbytes for memory in held)
        self.stats.current_bytes = self._fixed_bytes + self._arenas.nbytes

    def _compute(
        self, tensors: Mapping[str, Tensor], is_awaited: bool, receipt: Receipt | None
    ) -> _Results:
        candidates = self._candidates(tensors)
        compiled, sizes = next(candidates)
        memories = self._upload(tensors) if compiled.executable else {}
        doubts = tuple(d for x in tensors.values() if isinstance(x, DeviceArray) for d in x.doubts)
        while executable := compiled.executable:
            run = Run(dict(sizes), doubts=doubts, timings=[] if self._options.profile else None)
            run.is_awaited, run.receipt = is_awaited, receipt
            try:
                executable.run(run, memories)
            except UnservedError as error:
                compiled, sizes = candidates.send(str(error))
                continue
            passing = sum([memory.nbytes for memory in {*memories.values(), *run.made.values()}])
            self.stats.current_bytes = self._fixed_bytes + self._arenas.nbytes
            self.stats.peak_bytes = self.stats.current_bytes + passing
            self.stats.kernels = run.launches
            self._last = compiled, Run(run.values, timings=run.timings)
            return {name: run.outputs[name] for name in compiled.graph.outputs}, run.doubts
        return self._evaluate(compiled, tensors, receipt), ()

    def _layout(self, port: Port, tensor: Tensor) -> Layout:
        return tensor.layout if isinstance(tensor, DeviceArray) else port.layout(tensor.shape)

    def _upload(self, tensors: Mapping[str, Tensor]) -> dict[str, Memory]:
        memories = {}
        for port in self.inputs:
            if isinstance(x := tensors[port.name], DeviceArray):
                memories[port.name] = x.memory
            else:
                contents = port.layout(x.shape).pack(x)
                memories[port.name] = self.device.allocate(contents.nbytes)
                self.device.write(memories[port.name], contents)
        return memories

    def _candidates(
        self, tensors: Mapping[str, Tensor]
    ) -> Generator[tuple[_Compiled, dict[str, int]], str, None]:
        """The programs that may serve these inputs, the last being a new one.

        A guard on a size that comes from data fails only in mid-run. The caller sends the reason.
        """
        call = [x.layout if isinstance(x, DeviceArray) else x.shape for x in tensors.values()]
        if self._last_call is None or self._last_call[0] != call:
            sizes = dimensions(self.inputs, {name: x.shape for name, x in tensors.items()})
            layouts = [self._layout(port, tensors[port.name]) for port in self.inputs]
            self._last_call = (
                call,
                sizes,
                tuple((layout.format, layout.padding) for layout in layouts),
            )
        _, sizes, arrangements = self._last_call
        reasons = []
        for compiled in self._programs:
            try:
                compiled.check(sizes, arrangements)
                compiled.check_weights(self._store)
            except UnservedError as error:
                reasons.append(str(error))
                continue
            if compiled.executable or not compiled.graph.readings:
                if compiled is not self._programs[0]:
                    self._programs = [compiled, *(x for x in self._programs if x is not compiled)]
                reasons.append((yield compiled, sizes))
        _log.debug(
            "compiling for %s: %s",
            sizes or "fixed shapes",
            "; ".join(dict.fromkeys(reasons)) or "the first call",
        )
        # NumPy measures faster, but the last bits of its floats need not be the device's.
        for most_on_host in (_SHAPE_ARITHMETIC, -1):
            compiled = self._compile(tensors, sizes, arrangements, most_on_host)
            self._programs = [compiled, *self._programs[: MOST_PROGRAMS - 1]]
            self._count_memory()
            reason = yield compiled, sizes
        raise DeviceError(f"two runs on the same inputs gave different sizes: {reason}")

    @isolated
    def _compile(
        self,
        tensors: Mapping[str, Tensor],
        sizes: Mapping[str, int],
        arrangements: _Arrangements,
        most_on_host: int,
    ) -> _Compiled:
        self._changing |= {
            name for name, size in sizes.items() if self._first_sizes.setdefault(name, size) != size
        }
        is_exact = self._options.exact_shapes or self.device.kind == "reference"
        symbolic = frozenset(
            name for name in sizes if name in self._changing and sizes[name] and not is_exact
        )
        scope = Scope()
        named = {
            name: scope.symbol(name, size) if name in symbolic else size
            for name, size in sizes.items()
        }
        trace, inputs = Trace(scope, lambda graph: self._measure(graph, tensors, most_on_host)), {}
        for port, (format, padding) in zip(self.inputs, arrangements, strict=True):
            shape = tuple(
                named[n] if isinstance(n, str) else n
                for n in dimension_names(port, len(format.order))
            )
            inputs[port.name] = Input(port.name, Layout(port.dtype, shape, format, padding))()
        graph = self._build(trace, inputs)
        check_node_names(self._options, trace.results)
        graph = with_chosen_outputs(graph, trace.results, self._options)
        graph = replace(graph, variables={name: self._store.layout(name) for name in graph.updates})
        self.stats.compilations += 1
        executable = None if self.device.kind == "reference" else self._executable(graph)
        graph = graph if executable else computed_wide(graph)
        exact = {name: size for name, size in sizes.items() if name not in symbolic}
        return _Compiled(exact, arrangements, graph, trace.results, executable, trace.weights_read)

    def _executable(self, graph: Graph) -> Executable:
        executable = self._building.executable(graph)
        self.stats.builds = self._building.builds
        return executable

    def _contents(self, tensors: Mapping[str, Tensor]) -> Callable[[Stored], Array]:
        return lambda leaf: (
            np.asarray(tensors[leaf.name])
            if isinstance(leaf, Input)
            else self._store.contents(leaf.name)
        )

    def _measure(self, graph: Graph, tensors: Mapping[str, Tensor], most_on_host: int) -> Array:
        """Runs the start of a graph, to learn a size on which the rest of it depends."""
        (value,) = graph.outputs.values()
        nodes = in_order([value], lambda node: node.expansion or node.operands)
        is_small = all(present(x.size) <= most_on_host for node in nodes for x in node.results)
        is_small &= not any(isinstance(node.op, Custom) for node in nodes)
        with graph.scope.forgetting_guards():
            # Only the compiler knows where it rounds to 16 bits.
            if (is_small and not has_halves(nodes)) or self.device.kind == "reference":
                (value,) = computed_wide(graph).outputs.values()
                return evaluate([value], self._contents(tensors))[0]
            run = Run(dict(graph.scope.values))
            self._executable(graph).run(run, self._upload(tensors))
        return run.outputs.popitem()[1].numpy()

    @isolated
    def _evaluate(
        self, compiled: _Compiled, tensors: Mapping[str, Tensor], receipt: Receipt | None
    ) -> dict[str, Array]:
        graph = compiled.graph
        results = evaluate(
            [*graph.outputs.values(), *graph.updates.values()], self._contents(tensors)
        )
        outputs = {
            name: np.array(x, order="C") for name, x in zip(graph.outputs, results, strict=False)
        }
        # Copies, since a next value may be a view of the caller's input.
        updates = dict(zip(graph.updates, map(np.array, results[len(outputs) :]), strict=True))

        def update() -> None:
            for name, x in updates.items():
                self._store.write(name, x)
            if receipt is not None and not any(x is outputs for x in receipt):
                receipt.append(outputs)

        self._store.wholly(update)
        self.stats.host_nodes = len({node.label for node in graph.nodes() if node.operands})
        self._last = compiled, Run({})
        return outputs
