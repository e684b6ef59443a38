"""A Program bound to a device: kernel objects with their arguments set, replayed from lists."""

from __future__ import annotations

import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate, chain, compress, groupby, pairwise, starmap
from typing import Any

import numpy as np

from anydnn.expr.evaluation import compile_sizes, symbols_in
from anydnn.expr.index import total
from anydnn.expr.scalar import Buffer
from anydnn.expr.signature import OFFSET_UNIT
from anydnn.expr.size import RELATIONS, Scope, indices_of
from anydnn.network.arenas import Arenas
from anydnn.network.store import WeightStore
from anydnn.program import (
    COUNTERS,
    Arena,
    Branch,
    Choose,
    Kernel,
    Program,
    Read,
    Repeat,
    Stage,
    Step,
    UserSource,
    arena_offsets,
    kernels_in,
)
from anydnn.program.steps import ranged_kernels
from anydnn.runtime import Device, DeviceArray, Launch, Memory
from anydnn.runtime.faults import Doubt, FaultWord, settle, unsettled
from anydnn.runtime.launch import Effects
from anydnn.tensor.dtype import Array
from anydnn.tensor.layout import Layout

_OFFSET_BYTES = 4

Receipt = list[Mapping[str, Any]]
"""A run adds its outputs to it in the instant in which it updates its variables."""
Timings = list[tuple[Kernel, float]]


class UnservedError(Exception):
    """The sizes at hand break one of the program's assumptions, which the message states."""


@dataclass
class Run:
    """One run's state, and then its record."""

    values: dict[str, int]
    inputs: Mapping[str, Memory]
    doubts: tuple[Doubt, ...] = ()
    """Those of its inputs, and then its own too."""
    timings: Timings | None = None
    is_awaited: bool = False
    """Whether its caller reads the results before doing anything else."""
    receipt: Receipt | None = None
    made: dict[Buffer, Memory] = field(default_factory=dict)
    """The memory of its outputs."""
    outputs: dict[str, DeviceArray] = field(default_factory=dict)
    launches: int = 0


class _Batch:
    """Kernels that run one after another with no wait."""

    def __init__(self, steps: Sequence[Step], device: Device) -> None:
        ranged = list(ranged_kernels(steps))
        self.kernels = kernels = [kernel for kernel, _ in ranged]
        self._ranges = list({x for _, ranges in ranged for x in ranges})
        self.launches = [device.kernel(kernel.source) for kernel in kernels]
        sizes = [x.size for x in self._ranges]
        sizes += (size for k in kernels for size in (k.groups, *(a.size for a in k.sizes)))
        parts = (part for kernel in kernels for part in kernel.unchained)
        sizes.append(total(k.work.operations if k.work else k.groups for k in parts))
        self._evaluate = compile_sizes(sizes)
        self._symbols = list(symbols_in(sizes))
        ends = accumulate((1 + len(kernel.sizes) for kernel in kernels), initial=len(self._ranges))
        self._all = list(zip(ranged, self.launches, starmap(slice, pairwise(ends)), strict=True))
        self._chosen: dict[tuple[bool, ...], list[tuple[Kernel, Launch, slice]]] = {}
        """By which of the ranges the sizes lie in."""
        self.active: list[Launch] = []
        self.operations = 0
        self.forget()

    def forget(self) -> None:
        self._sized_for: list[int] | None = None
        self._set_to: dict[Launch, list[int]] = {}
        for launch in self.launches:
            launch.forget()

    def set_sizes(self, values: Mapping[str, int]) -> None:
        present = [values[symbol] for symbol in self._symbols]
        if present == self._sized_for:
            return
        numbers, self.active = self._evaluate(values), []
        inside = tuple([a < n <= b for (_, a, b), n in zip(self._ranges, numbers, strict=False)])
        if inside not in self._chosen:
            met = set(compress(self._ranges, inside))
            self._chosen[inside] = [(k, x, span) for (k, own), x, span in self._all if own <= met]
        for kernel, launch, span in self._chosen[inside]:
            if numbers[span.start] > 0:
                if self._set_to.get(launch) != (own := numbers[span]):
                    _set_sizes(kernel, launch, *own)
                    self._set_to[launch] = own
                self.active.append(launch)
        self._sized_for, self.operations = present, numbers[-1]


def _set_sizes(kernel: Kernel, launch: Launch, groups: int, *sizes: int) -> None:
    if isinstance(kernel.source, UserSource):
        launch.set_grid(kernel.source.global_size, kernel.source.local_size)
    else:
        launch.set_work(groups, kernel.group_size)
    for position, (argument, size) in enumerate(
        zip(kernel.sizes, sizes, strict=True), 2 * len(kernel.buffers)
    ):
        launch.set_integer(position, argument.number(size), kernel.size_bytes)


class _SizedLayout:
    """Gives a layout and its bytes for the symbols' values, which a decoder changes on each run."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        sizes = (layout.nbytes, *layout.shape, *chain.from_iterable(layout.padding))
        self._evaluate = compile_sizes(indices_of(sizes))

    def __call__(self, values: Mapping[str, int]) -> tuple[Layout, int]:
        (nbytes, *sizes), x, rank = self._evaluate(values), self._layout, len(self._layout.shape)
        padding = tuple(zip(sizes[rank::2], sizes[rank + 1 :: 2], strict=True))
        return Layout(x.dtype, tuple(sizes[:rank]), x.format, padding), nbytes


@dataclass
class _BoundRepeat:
    step: Repeat
    body: list[_Bound]


@dataclass
class _BoundBranch:
    step: Branch
    if_true: list[_Bound]
    if_false: list[_Bound]


_Bound = _Batch | Read | _BoundRepeat | _BoundBranch


class _BoundStage:
    def __init__(
        self, stage: Stage, steps: list[_Bound], outputs: Mapping[str, tuple[Buffer, Layout]]
    ) -> None:
        self.stage, self.steps, self.outputs = stage, steps, outputs
        self._guard_sides = compile_sizes(
            [side for g in stage.guards for side in (g.left, g.right)]
        )
        self.tenant_bytes = [
            compile_sizes([tenant.nbytes for tenant in arena]) for arena in stage.arenas
        ]
        self.sized_layouts = {name: _SizedLayout(layout) for name, (_, layout) in outputs.items()}
        self.placed_for: tuple[dict[str, int], int] | None = None
        self.housed_for: tuple[list[list[int]], int] | None = None
        self.layouts: dict[str, tuple[Layout, int]] = {}

    def failed_guard(self, values: Mapping[str, int]) -> str | None:
        sides = iter(self._guard_sides(values))
        for guard in self.stage.guards:
            if not RELATIONS[guard.relation](next(sides), next(sides)):
                return f"the guard {guard} failed"
        return None


class Executable:
    """Only one thread may run it at a time. Its kernels must have been built.

    It notes what each kernel was given, so that a run sets only what changed. A run that an
    exception cuts short may leave any note wrong, so the next one starts by forgetting them all.
    """

    def __init__(
        self, program: Program, device: Device, store: WeightStore, arenas: Arenas
    ) -> None:
        self.program, self.device, self.store, self.arenas = program, device, store, arenas
        self._arguments: dict[Buffer, list[tuple[Launch, int, bool]]] = {}
        self._bound_to: dict[Buffer, tuple[int, int]] = {}
        """The memory's serial number, and the offset."""
        self._input_names = {buffer: name for name, buffer in program.inputs.items()}
        self._input_serials: list[int] | None = None
        self._is_running = False
        self._batches: list[_Batch] = []
        self._kernel_of: dict[Launch, Kernel] = {}
        self._tenants: dict[Buffer, tuple[int, int, int]] = {}
        """The stage, arena and offset of each."""
        self._stages: list[_BoundStage] = []
        waiting = dict(program.outputs)
        for stage in program.stages:
            written = {buffer for kernel in kernels_in(stage.steps) for buffer in kernel.written}
            ready = [
                n
                for n, (buffer, _) in waiting.items()
                if buffer in written or stage is program.stages[-1]
            ]
            self._stages.append(
                _BoundStage(stage, self._bound(stage.steps), {n: waiting.pop(n) for n in ready})
            )
        steps = self._stages[-1].steps
        last = steps.pop() if steps and isinstance(steps[-1], _Batch) else None
        self._closing = last if isinstance(last, _Batch) else self._batch([])
        """The compiler puts every write to a variable here, so that all happen or none."""

        self._weights = {
            buffer: store.prepared(*weight, device) for buffer, weight in program.weights.items()
        }
        self._weights_version = -1
        self.fixed = {buffer: copy.memory for buffer, copy in self._weights.items()}
        self.fixed |= {
            buffer: store.resident(name, device) for name, buffer in program.variables.items()
        }
        if program.counters in self._arguments:
            self.fixed[program.counters] = device.allocate(4 * COUNTERS)
            device.zero(self.fixed[program.counters])
        self._by_thread = threading.local()
        self._word: FaultWord | None = None
        self._use_own_fault_word()
        self._bind_fixed()

    def _bind_fixed(self) -> None:
        for buffer, memory in self.fixed.items():
            self._bind(buffer, memory)

    def _recover(self) -> None:
        for batch in self._batches:
            batch.forget()
        for stage in self._stages:
            stage.placed_for = stage.housed_for = None
        self._bound_to, self._input_serials = {}, None
        self._bind_fixed()
        if self._word:
            self._word.doubt()  # Some of that run's kernels may have been queued.
            self._word = None

    def _use_own_fault_word(self) -> None:
        """Each thread has one, so that its bad index neither fails nor stalls another's runs."""
        buffer, word = self.program.fault_word, getattr(self._by_thread, "word", None)
        if buffer not in self._arguments:
            return
        if word and word.is_awaited and word.queued > word.cleared:
            word.dismiss()
        if word is None or word.message:
            word = self._by_thread.word = self.device.fault_word(self.program.faults)
        if word is not self._word:
            self._word, self.fixed[buffer] = word, word.memory
            self._bind(buffer, word.memory)

    def _bound(self, steps: Sequence[Step]) -> list[_Bound]:
        bound: list[_Bound] = []
        for _, run in groupby(steps, lambda step: isinstance(step, Kernel | Choose) or id(step)):
            first, *rest = run
            if isinstance(first, Kernel | Choose):
                bound.append(self._batch([first, *rest]))
            elif isinstance(first, Repeat):
                bound.append(_BoundRepeat(first, self._bound(first.body)))
            elif isinstance(first, Branch):
                bound.append(
                    _BoundBranch(first, self._bound(first.if_true), self._bound(first.if_false))
                )
            else:
                bound.append(first)
        return bound

    def _batch(self, steps: Sequence[Step]) -> _Batch:
        self._batches.append(batch := _Batch(steps, self.device))
        for kernel, launch in zip(batch.kernels, batch.launches, strict=True):
            self._kernel_of[launch] = kernel
            for position, buffer in enumerate(kernel.buffers):
                self._arguments.setdefault(buffer, []).append(
                    (launch, position, kernel.takes_offsets)
                )
        return batch

    def _bind(self, buffer: Buffer, memory: Memory, offset: int = 0) -> None:
        if self._bound_to.get(buffer) == (place := (memory.serial, offset)):
            return
        for launch, position, takes_offset in self._arguments.get(buffer, ()):
            launch.set_memory(position << takes_offset, memory)
            if takes_offset:
                launch.set_integer(2 * position + 1, offset // OFFSET_UNIT, _OFFSET_BYTES)
        self._bound_to[buffer] = place

    def _bind_inputs(self, inputs: Mapping[str, Memory]) -> None:
        serials = [inputs[name].serial for name in self.program.inputs]
        if serials != self._input_serials:
            for name, buffer in self.program.inputs.items():
                self._bind(buffer, inputs[name])
            self._input_serials = serials

    def crowded_kernel(self) -> Kernel | None:
        """One whose groups exceed its own limit, which drivers know only once it is built."""
        for launch, kernel in self._kernel_of.items():
            if kernel.takes_offsets and kernel.group_size > launch.max_group_size:
                return kernel
        return None

    def failed_guard(self, values: Mapping[str, int]) -> str | None:
        """One by which the inputs' sizes alone rule this program out."""
        return self._stages[0].failed_guard(values)

    def run(self, run: Run) -> str | None:
        """Queues the program. Or else it says why it cannot serve, and no variable has changed."""
        if self._is_running:
            self._recover()
        self._is_running, reason = True, None
        try:
            self._bind_and_queue(run)
        except UnservedError as error:
            reason = str(error)
        self._is_running = False
        return reason

    def _bind_and_queue(self, run: Run) -> None:
        if self._weights_version != self.store.version:
            self.store.refresh(self._weights.values(), self.device)
            self._weights_version = self.store.version
        self._use_own_fault_word()
        if word := self._word:
            word.is_awaited = run.is_awaited and word.queued == word.cleared
        self._bind_inputs(run.inputs)
        made = {}
        for number, stage in enumerate(self._stages):
            if stage.placed_for != (run.values, self.arenas.generation):
                self._place(number, stage, run.values)
            for name, (buffer, _) in stage.outputs.items():
                layout, nbytes = stage.layouts[name]
                memory = run.made[buffer] = self.device.allocate(nbytes)
                made[name] = layout, memory
                self._bind(buffer, memory)
            if stage.steps:
                self._execute(stage.steps, run)

        if self.program.variables:
            self.store.changed(self.program.variables)
            self._weights_version = self.store.version
            if word:
                self.store.watch(word)
        own = [Doubt(word, word.queued + 1)] if word else []
        run.doubts = unsettled([*run.doubts, *self.store.doubts(), *own])
        for name, (layout, memory) in made.items():
            run.outputs[name] = DeviceArray(self.device, layout, memory, run.doubts)
        effects = [partial(setattr, word, "queued", word.queued + 1)] if word else []
        if run.receipt is not None:
            effects.append(partial(run.receipt.append, run.outputs))
        self._queue(self._closing, run, effects)
        self.device.flush()

    def _queue(self, batch: _Batch, run: Run, effects: Effects = ()) -> None:
        batch.set_sizes(run.values)
        run.launches += len(batch.active)
        if run.timings is None:
            self.device.backlog.add(batch.operations)
            self.device.replay(batch.active, effects)
        else:
            kernels = map(self._kernel_of.__getitem__, batch.active)
            run.timings += zip(kernels, self.device.time(batch.active, effects), strict=True)

    def _place(self, number: int, stage: _BoundStage, values: dict[str, int]) -> None:
        stage.placed_for = None  # Either check may refuse the sizes.
        if reason := stage.failed_guard(values):
            raise UnservedError(reason)
        sizes = [tenant_bytes(values) for tenant_bytes in stage.tenant_bytes]
        if stage.housed_for != (sizes, self.arenas.generation):
            stage.housed_for = None
            self._house(number, stage.stage.arenas, sizes)
            stage.housed_for = sizes, self.arenas.generation
        stage.layouts = {name: sized(values) for name, sized in stage.sized_layouts.items()}
        stage.placed_for = dict(values), self.arenas.generation

    def _house(self, number: int, arenas: Sequence[Arena], sizes: list[list[int]]) -> None:
        for place, (arena, tenant_bytes) in enumerate(zip(arenas, sizes, strict=True)):
            offsets, nbytes = arena_offsets(arena, tenant_bytes)
            if nbytes > self.device.target.max_buffer_bytes:
                raise UnservedError(
                    f"an arena outgrew the device's {self.device.target.max_buffer_bytes:,} bytes"
                )
            memory = self.arenas.get(number, place, nbytes)
            for tenant, offset in zip(arena, offsets, strict=True):
                self._tenants[tenant.buffer] = number, place, offset
                self._bind(tenant.buffer, memory, offset)

    def _execute(self, steps: Sequence[_Bound], run: Run) -> None:
        for step in steps:
            if isinstance(step, _Batch):
                self._queue(step, run)
            elif isinstance(step, _BoundRepeat):
                for counter in range(Scope(run.values).present(step.step.count)):
                    if step.step.until and self._read(step.step.until, 1, run)[0]:
                        break
                    run.values[step.step.counter] = counter
                    self._execute(step.body, run)
                run.values.pop(step.step.counter, None)
            elif isinstance(step, _BoundBranch):
                self._execute(
                    step.if_true if self._read(step.step.predicate, 1, run)[0] else step.if_false,
                    run,
                )
            else:
                self._learn_sizes(step, run)

    def _learn_sizes(self, step: Read, run: Run) -> None:
        numbers = self._read(step.buffer, len(step.meanings), run).tolist()
        # A size that came from a bad index means nothing.
        settle([*run.doubts, self._word.doubt()] if self._word else run.doubts)
        for meaning, number in zip(step.meanings, numbers, strict=True):
            if isinstance(meaning, str) and number >= 0:
                run.values[meaning] = number
            elif meaning != number:
                raise UnservedError(f"a number read from the device was {number}, not {meaning}")

    def _read(self, buffer: Buffer, count: int, run: Run) -> Array:
        contents = np.empty(count, buffer.dtype)
        if buffer in self._tenants:
            stage, arena, offset = self._tenants[buffer]
            self.device.read(self.arenas.get(stage, arena, 0), contents, offset)
        elif count and buffer in self._input_names:
            self.device.read(run.inputs[self._input_names[buffer]], contents)
        elif count:
            self.device.read(run.made.get(buffer) or self.fixed[buffer], contents)
        return contents
