"""Runs calls, on the programs that `Programs` chooses."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from typing import TYPE_CHECKING, Any

import numpy as np

from anydnn.errors import DeviceError, Error, InputError, ModelError, OutOfMemoryError, ShapeError
from anydnn.graph.ambient import isolated
from anydnn.graph.evaluate import evaluate
from anydnn.graph.topology import Topology
from anydnn.graph.trace import Graph
from anydnn.network.arenas import Arenas
from anydnn.network.building import Building
from anydnn.network.declaring import Declaration, Shapes, check_shapes
from anydnn.network.feed import Tensors, checked_feed, leaf_contents, stand_ins, uploaded
from anydnn.network.inspection import KEPT, Inspection
from anydnn.network.lease import Arrays, Lease
from anydnn.network.options import Options
from anydnn.network.pending import Pending, as_event
from anydnn.network.programs import BoundCall, Define, Family, Programs, Refusals
from anydnn.network.run import Receipt, Run
from anydnn.network.shortcut import FIRST_PATIENCE, Shortcut, can_record
from anydnn.network.store import WeightStore
from anydnn.network.varying import with_single_steps
from anydnn.runtime import Device, DeviceArray, Event, to_device
from anydnn.runtime.faults import Doubt
from anydnn.runtime.rooms import Extent
from anydnn.tensor.dtype import Array

if TYPE_CHECKING:
    from anydnn.kernels.selector import Override

_Results = tuple[Tensors, tuple[Doubt, ...]]


@dataclass
class Stats:
    compilations: int = 0
    """Programs planned so far, not counting those found in the cache."""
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


class Runner:
    """Threads may share one: they take turns to queue their runs."""

    def __init__(self, define: Define, store: WeightStore, options: Options) -> None:
        self.device, self.store, self.options = options.chosen_device(), store, options
        self.stats = Stats()
        self._arenas = Arenas(self.device)
        self.building = Building(self.device, store, self._arenas, options, _apart)
        self.programs = Programs(define, self.device, store, options, self.building)
        self.inspection: Inspection | None = None
        """Of the last run, or before any, of the program that was prepared last."""
        self._has_run = False
        self._fixed_bytes = self._bound = 0
        self._shortcut: Shortcut | None = None
        self._last: BoundCall | None = None
        self._repeats, self._patience = 0, FIRST_PATIENCE

    @staticmethod
    def of(topology: Topology, options: Options) -> Runner:
        store, inputs = WeightStore(), list(topology.inputs.values())
        for name, (layout, array) in topology.variables.items():
            store.add(name, array, layout)
        return Runner(lambda _: (inputs, topology.build), store, options)

    def run(
        self, feed: Mapping[str, Any], variant: object = None, on_device: bool = False
    ) -> dict[str, Any]:
        """The outputs by name: arrays, or at once device arrays if asked, or if all inputs are."""
        may_play = variant is None and not on_device and type(feed) is dict
        tried = self._shortcut if may_play else None
        if tried and (played := self.store.in_turn(self._play, feed)):
            return played
        family = self.store.in_turn(self.programs.family, variant)
        tensors = checked_feed(family.inputs, feed, self.device)
        if on_device or set(map(type, tensors.values())) == {DeviceArray}:
            return self._on_device(self.store.in_turn(self._run, family, tensors)[0])
        tried = None if tried and _are_converted(tensors, feed) else tried
        outputs, doubts = self.store.in_turn(self._play_or_run, family, tensors, tried)
        if not outputs:
            Pending({}, doubts, self.device.mark()).result()
        return {name: x.numpy() if isinstance(x, DeviceArray) else x for name, x in outputs.items()}

    def _play(self, feed: Mapping[str, Any]) -> dict[str, Array] | None:
        return self._shortcut.play(feed) if self._shortcut else None

    def _play_or_run(self, family: Family, tensors: Tensors, tried: Shortcut | None) -> _Results:
        """In one turn, or a waiting thread would drop the recording that another has just made."""
        is_untried = self._shortcut not in (None, tried) and family is self.programs.usual
        if is_untried and (played := self._play(tensors)):
            return played, ()
        return self._run(family, tensors, is_awaited=True)

    def _note(self, call: BoundCall, run: Run, family: Family, tensors: Tensors) -> None:
        """Records a call that has come often enough in a row."""
        self._repeats, self._last = self._repeats + 1 if call is self._last else 0, call
        executable = call.program.executable
        if self._repeats == self._patience and executable and family is self.programs.usual:
            is_plain = all(x.layout(tensors[x.name].shape).is_plain for x in family.inputs)
            is_watched = self.options.debug or self.options.profile
            if is_plain and not is_watched and can_record(executable, run, tensors):
                with suppress(DeviceError, OutOfMemoryError):
                    self._shortcut = Shortcut(executable, run, tensors)

    def queue(
        self, tensors: Tensors, variant: object, receipt: Receipt | None = None
    ) -> dict[str, DeviceArray]:
        """For inputs that have been checked, and are in the variant's order. It does not wait."""
        family = self.store.in_turn(self.programs.family, variant)
        return self._on_device(self.store.in_turn(self._run, family, tensors, False, receipt)[0])

    def queue_and_lease(self, inputs: Arrays, variant: object) -> tuple[Arrays, Lease | None]:
        """As `queue`, with a lease for further such runs if there can be one."""
        return self.store.in_turn(self._queue_and_lease, inputs, variant)

    def _queue_and_lease(self, inputs: Arrays, variant: object) -> tuple[Arrays, Lease | None]:
        outputs = self.queue(inputs, variant)
        if self.options.debug or self.options.profile:
            return outputs, None
        return outputs, Lease.after(self.programs.family(variant), inputs, outputs)

    def queue_on(self, lease: Lease, inputs: Arrays, length: int, added: int) -> Arrays | None:
        """The outputs but for the caches, or None if the run has to go the ordinary way."""
        return self.store.in_turn(self._queue_on, lease, inputs, length, added)

    def _queue_on(self, lease: Lease, inputs: Arrays, length: int, added: int) -> Arrays | None:
        self._drop_shortcut()
        with suppress(MemoryError, OutOfMemoryError):
            if run := lease.run(inputs, length, added):
                self.stats.kernels = run.launches
                return run.outputs
        return None

    def submit(self, feed: Mapping[str, Any], after: Iterable[Any]) -> Pending:
        family = self.store.in_turn(self.programs.family)
        tensors = checked_feed(family.inputs, feed, self.device)
        return self.store.in_turn(self._submit, family, tensors, list(map(as_event, after)))

    def _submit(self, family: Family, tensors: Tensors, events: Sequence[Event]) -> Pending:
        if events:  # Compiling may use the queue, so it comes before the queue is held up.
            self._serving(family, tensors)
            self.device.wait_for(events)
        outputs, doubts = self._run(family, tensors)
        return Pending(self._on_device(outputs), doubts, self.device.mark())

    def prepare(self, shapes: Shapes) -> Error | None:
        """If axes vary, and the model accepts none of the sizes tried, it gives the first error.
        The first call is then compiled as declared."""
        return self.store.in_turn(self._prepare, shapes)

    def plan(
        self, shapes: Mapping[str, Sequence[int]], variant: object, *meanwhile: Callable[[], object]
    ) -> None:
        """Has a program ready for these shapes, so that they steer its choice of kernels.

        If it has to wait for the driver, it calls `meanwhile`, which may plan other variants.
        """
        self.store.in_turn(self._plan, shapes, variant, meanwhile)

    def _plan(
        self,
        shapes: Mapping[str, Sequence[int]],
        variant: object,
        meanwhile: Iterable[Callable[[], object]],
    ) -> None:
        family, self.building.meanwhile = self.programs.family(variant), list(meanwhile)
        try:
            self._serving(family, stand_ins(family.inputs, shapes))
        finally:
            self.building.meanwhile = []

    def _prepare(self, shapes: Shapes) -> Error | None:
        family, errors = self.programs.family(), []
        check_shapes(shapes)
        looser = family.loosened(shapes)
        declaration = Declaration((looser or family).inputs, shapes)
        if looser:
            family.become(looser)
        if declaration.varies:
            self.programs.declare(declaration.fixed)
        for example in declaration.examples():
            try:
                call = self._serving(family, example, borrows=declaration.varies)
            except Error as error:
                if not declaration.varies or isinstance(error, DeviceError | OutOfMemoryError):
                    raise
                errors.append(error)
                continue
            program = call.program
            if not self._has_run:
                self.inspection = Inspection(program.graph, program.results, program.executable)
            if declaration.varies and program.origin.steps:
                self._prepare_single_steps(family, declaration, call)
            return None
        return errors[0]

    def _prepare_single_steps(
        self, family: Family, declaration: Declaration, call: BoundCall
    ) -> None:
        """If the model does not take the sizes that are guessed, a call will give some."""
        sizes = with_single_steps(call.program.origin, call.sizes)
        with suppress(InputError, ModelError, ShapeError):
            self._serving(family, declaration.example(sizes))

    def _on_device(self, tensors: Tensors) -> dict[str, DeviceArray]:
        return {
            name: x if isinstance(x, DeviceArray) else to_device(x, self.device)
            for name, x in tensors.items()
        }

    def _drop_shortcut(self) -> None:
        if shortcut := self._shortcut:
            self._shortcut, self._repeats = None, 0
            self._patience *= 2 if shortcut.plays < self._patience else 1

    def _serving(
        self, family: Family, tensors: Tensors, refusals: Refusals = (), borrows: bool = True
    ) -> BoundCall:
        self._drop_shortcut()
        call = self.programs.serving(family, tensors, refusals, borrows)
        if self._bound != self.programs.bound:
            self.stats.compilations = self.programs.compilations
            self.stats.builds, self._fixed_bytes = self.building.builds, self.programs.nbytes
            self.stats.current_bytes = self._fixed_bytes + self._arenas.nbytes
            self._bound = self.programs.bound
        return call

    def _run(
        self,
        family: Family,
        tensors: Tensors,
        is_awaited: bool = False,
        receipt: Receipt | None = None,
    ) -> _Results:
        try:
            call, run, outputs = self._compute(family, tensors, is_awaited, receipt)
        except (MemoryError, OutOfMemoryError) as error:
            self._arenas.release()  # What the run did get would be missed by everything else.
            self.stats.current_bytes = self._fixed_bytes
            if isinstance(error, OutOfMemoryError):
                raise
            raise OutOfMemoryError(f"the host is out of memory: {error}") from None
        program, kept = call.program, None
        if self.options.debug:
            kept = {name: x for name, x in outputs.items() if name.startswith(KEPT)}
            outputs = {name: x for name, x in outputs.items() if name not in kept}
        self._has_run = True
        self.inspection = Inspection(
            program.graph, program.results, program.executable, run.values, run.timings, kept
        )
        if is_awaited:
            self._note(call, run, family, tensors)
        return outputs, run.doubts

    def _compute(
        self, family: Family, tensors: Tensors, is_awaited: bool, receipt: Receipt | None
    ) -> tuple[BoundCall, Run, Tensors]:
        call, refusals = self._serving(family, tensors), []
        if not call.program.executable:
            assert call.program.graph
            return call, Run({}, {}), self._evaluate(call.program.graph, tensors, receipt)
        memories = uploaded(family.inputs, tensors, self.device)
        theirs = [x.doubts for x in tensors.values() if type(x) is DeviceArray and x.doubts]
        doubts = tuple(chain.from_iterable(dict.fromkeys(theirs)))
        while True:
            assert call.program.executable
            timings: list[Any] | None = [] if self.options.profile else None
            run = Run(dict(call.sizes), memories, doubts, timings, is_awaited, receipt)
            if not (reason := call.program.executable.run(run)):
                break
            refusals.append((call, reason))
            call = self._serving(family, tensors, refusals)
        outputs = {name: run.outputs[name] for name in call.program.executable.program.outputs}
        passing = {x.apart or x.room.memory if type(x) is Extent else x for x in memories.values()}
        passing.update(run.made.values())
        self.stats.current_bytes = self._fixed_bytes + self._arenas.nbytes
        self.stats.peak_bytes = self.stats.current_bytes + sum([x.nbytes for x in passing])
        self.stats.kernels = run.launches
        return call, run, outputs

    @isolated
    def _evaluate(
        self, graph: Graph, tensors: Tensors, receipt: Receipt | None
    ) -> dict[str, Array]:
        results = evaluate(
            [*graph.outputs.values(), *graph.updates.values()],
            leaf_contents(tensors, self.store.contents),
        )
        outputs = {
            name: np.array(x, order="C") for name, x in zip(graph.outputs, results, strict=False)
        }
        # Copies, since a next value may be a view of the caller's input.
        updates = dict(zip(graph.updates, map(np.array, results[len(outputs) :]), strict=True))

        def update() -> None:
            for name, x in updates.items():
                self.store.write(name, x)
            if receipt is not None and not any(x is outputs for x in receipt):
                receipt.append(outputs)

        self.store.wholly(update)
        self.stats.host_nodes = len({node.label for node in graph.nodes() if node.operands})
        return outputs


def _are_converted(tensors: Tensors, feed: Mapping[str, Any]) -> bool:
    return any(x is not feed[name] for name, x in tensors.items())


def _apart(device: Device, topology: Topology, kernels: Mapping[str, Override]) -> Runner:
    return Runner.of(topology, Options(device, kernels=kernels))
