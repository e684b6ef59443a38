"""A Program bound to a device: kernel objects with their arguments set, replayed from lists."""

from __future__ import annotations

import threading
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from itertools import groupby, repeat
from operator import attrgetter
from typing import Any

from anydnn.expr.evaluation import compile_sizes
from anydnn.expr.scalar import Buffer
from anydnn.expr.size import compile_guards
from anydnn.network.arenas import Arenas
from anydnn.network.flow import Bound, follow, queue, record
from anydnn.network.growing import Growing
from anydnn.network.preparing import check_factors, prepared, refresh
from anydnn.network.resizing import Resizer
from anydnn.network.run import Run, UnservedError
from anydnn.network.sizing import Batch, SizedLayouts, SizeTable
from anydnn.network.store import WeightStore
from anydnn.program import (
    COUNTERS,
    Arena,
    Choose,
    Kernel,
    Program,
    Repeat,
    Stage,
    Step,
    arena_offsets,
    kernels_in,
)
from anydnn.program.packing import Packings, packings
from anydnn.program.parts import whole_of
from anydnn.program.steps import bodies_of
from anydnn.runtime import Device, DeviceArray, Memory
from anydnn.runtime.faults import Doubt, FaultWord, settle, unsettled
from anydnn.runtime.launch import Use, bind
from anydnn.runtime.rooms import Extent
from anydnn.runtime.script import Script
from anydnn.tensor.layout import Layout

_ROOM_MEMORY, _SERIAL = attrgetter("room.memory"), attrgetter("serial")


class _BoundArena:
    def __init__(self, tenants: Arena) -> None:
        self.tenants, self.ids = tenants, [tenant.buffer.id for tenant in tenants]
        self.tenant_bytes = compile_sizes([tenant.nbytes for tenant in tenants])
        self.sized_for: list[int] | None = None
        self.nbytes = 0
        self.serial: int | None = None
        """That of the memory which its tenants' kernels were given."""


class _BoundStage:
    def __init__(
        self,
        stage: Stage,
        steps: list[Bound],
        outputs: Mapping[str, tuple[Buffer, Layout]],
        growths: list[Growing],
        table: SizeTable | None,
    ) -> None:
        self.steps, self.growths, self.table = steps, growths, table
        self.resizers = [bound.resizer for bound in steps if bound.resizer]
        self._failed_guard = compile_guards(stage.guards)
        self.arenas = list(map(_BoundArena, stage.arenas))
        self.outputs = {name: buffer.id for name, (buffer, _) in outputs.items()}
        self.sized_layouts = SizedLayouts([layout for _, layout in outputs.values()])
        self.placed_for: tuple[dict[str, int], int] | None = None
        self.layouts: list[Layout] = []
        self.output_bytes: list[int] = []

    def reset(self) -> None:
        self.placed_for = None
        for arena in self.arenas:
            arena.sized_for = arena.serial = None
        for growing in self.growths:
            growing.serials = None
        if self.table:
            self.table.reset()

    def failed_guard(self, values: Mapping[str, int]) -> str | None:
        guard = self._failed_guard(values)
        return f"the guard {guard} failed" if guard else None


def packed_for(program: Program, device: Device, store: WeightStore) -> Packings:
    """Puts the variables on the device, since where they lie decides how kernels take them."""
    bare = program.bare_buffers
    alone = {name for name, buffer in program.variables.items() if buffer in bare}
    arenas = (memory.handle for memory in store.residents(program.variables, device, alone))
    return packings(program, dict(zip(program.variables.values(), arenas, strict=True)))


class Executable:
    """Only one thread may run it at a time. The kernels of its packings must have been built.

    It notes what each kernel was given, so that a run sets only what changed. A run that an
    exception cuts short may leave any note wrong, so the next one starts afresh, as the first does.
    Buffers go by their ids here, which are hashed with no call of Python's.
    """

    def __init__(
        self,
        program: Program,
        packed: Packings,
        device: Device,
        store: WeightStore,
        arenas: Arenas,
    ) -> None:
        self.program, self.device, self.store, self.arenas = program, device, store, arenas
        self._packings = packed
        self._uses: defaultdict[int, list[Use]] = defaultdict(list)
        self._inputs = {name: buffer.id for name, buffer in program.inputs.items()}
        self._input_places: list[tuple[int, int]] | None = None
        self._offsets: dict[int, int] = {}
        """Of each tenant in its arena."""
        self._are_notes_sound = False
        self._batches: list[Batch] = []
        self._stages: list[_BoundStage] = []
        growths = [Growing(growth, program, device) for growth in program.growths]
        grown = {name for growing in growths for name in growing.names}
        waiting = {name: x for name, x in program.outputs.items() if name not in grown}
        for stage in program.stages:
            written = {b.id for kernel in kernels_in(stage.steps) for b in kernel.written}
            is_last = stage is program.stages[-1]
            ready = [
                name for name, (buffer, _) in waiting.items() if buffer.id in written or is_last
            ]
            own = [x for x in growths if is_last or not written.isdisjoint(x.buffers)]
            growths = [x for x in growths if x not in own]
            self._stages.append(self._stage(stage, {x: waiting.pop(x) for x in ready}, own))
        self._homes = {
            tenant: (number, place)
            for number, stage in enumerate(self._stages)
            for place, arena in enumerate(stage.arenas)
            for tenant in arena.ids
        }
        steps = self._stages[-1].steps
        last = steps.pop().step if steps and isinstance(steps[-1].step, Batch) else None
        self._closing = last if isinstance(last, Batch) else self._batch([])
        """The compiler puts every write to a variable here, so that all happen or none."""

        self._weights = prepared(program, store, device)
        self._weights_version = -1
        self._variables = dict.fromkeys(map(whole_of, program.variables))
        self.fixed = {buffer.id: copy.memory for buffer, copy in self._weights.items()}
        self.fixed |= {x.id: store.resident(name, device) for name, x in program.variables.items()}
        if program.counters and program.counters.id in self._uses:
            self.fixed[program.counters.id] = counters = device.allocate(4 * COUNTERS)
            device.zero(counters)
        self._copies = {
            buffer.id: device.allocate(self.fixed[buffer.id].nbytes)
            for buffer in program.bare_buffers
            if buffer.id in self.fixed and self.fixed[buffer.id].offset
        }
        """For custom kernels, of the variables that an earlier program put inside an arena."""
        self._by_thread = threading.local()
        self._word: FaultWord | None = None

    def _stage(
        self, stage: Stage, outputs: Mapping[str, tuple[Buffer, Layout]], growths: list[Growing]
    ) -> _BoundStage:
        first = len(self._batches)
        steps = self._bound(stage.steps)
        readers = {
            launch: packing
            for batch in self._batches[first:]
            for launch, kernel in batch.kernels.items()
            if (packing := self._packings[id(kernel)]).words
        }
        table = SizeTable(readers, self.device) if readers else None
        return _BoundStage(stage, steps, outputs, growths, table)

    def _bound(self, steps: Sequence[Step]) -> list[Bound]:
        bound: list[Bound] = []
        for _, run in groupby(steps, lambda step: isinstance(step, Kernel | Choose) or id(step)):
            first, *rest = run
            if isinstance(first, Kernel | Choose):
                bound.append(Bound(self._batch([first, *rest])))
            else:
                sizes = first.sizes if isinstance(first, Repeat) else None
                resizer = Resizer(sizes, self.program, self.device, self._uses) if sizes else None
                bound.append(Bound(first, list(map(self._bound, bodies_of(first))), resizer))
        return bound

    def _batch(self, steps: Sequence[Step]) -> Batch:
        self._batches.append(batch := Batch(steps, self._packings, self.device))
        for launch, kernel in batch.kernels.items():
            for buffer, at in zip(kernel.buffers, self._packings[id(kernel)].buffers, strict=True):
                self._uses[buffer.id].append((launch, *at))
        return batch

    def _start_afresh(self) -> None:
        for batch in self._batches:
            batch.reset()
        for stage in self._stages:
            stage.reset()
        self._input_places = None
        bind((self._uses[buffer], memory, 0) for buffer, memory in self.fixed.items())
        for buffer, copy in self._copies.items():
            bind([([use for use in self._uses[buffer] if use[2] is None], copy, 0)])
        if self._word:
            self._word.doubt()  # Some of that run's kernels may have been queued.
            self._word = None

    def _use_own_fault_word(self) -> None:
        """Each thread has one, so that its bad index neither fails nor stalls another's runs."""
        buffer, word = self.program.fault_word.id, getattr(self._by_thread, "word", None)
        if not self._uses[buffer]:
            return
        if word and word.is_awaited and word.queued > word.cleared:
            word.dismiss()
        if word is None or word.message:
            word = self._by_thread.word = self.device.fault_word(self.program.faults)
        if word is not self._word:
            self._word, self.fixed[buffer] = word, word.memory
            bind([(self._uses[buffer], word.memory, 0)])

    def _bind(self, buffers: Iterable[int], memories: Iterable[Memory]) -> None:
        bind(zip(map(self._uses.__getitem__, buffers), memories, repeat(0)))

    def crowded_kernels(self) -> dict[Kernel, int]:
        """Those whose groups exceed their own limits, which drivers know only after a build."""
        pairs = (pair for batch in self._batches for pair in batch.kernels.items())
        limits = ((kernel, launch.max_group_size) for launch, kernel in pairs)
        return {k: most for k, most in limits if k.takes_offsets and k.group_size > most}

    def failed_guard(self, values: Mapping[str, int]) -> str | None:
        """One by which the inputs' sizes alone rule this program out."""
        return self.outsized_factor() or self._stages[0].failed_guard(values)

    def outsized_factor(self) -> str | None:
        is_outdated = self.program.factors and self.store.has_outsized_factor
        return "a factor has been too large to fold into weights" if is_outdated else None

    def run(self, run: Run) -> str | None:
        """Queues the program. Or else it says why it cannot serve, and no variable has changed."""
        if not self._are_notes_sound:
            self._start_afresh()
        self._are_notes_sound, reason = False, None
        try:
            self._bind_and_queue(run)
        except UnservedError as error:
            reason = str(error)
        self._are_notes_sound = True
        return reason

    def _bind_and_queue(self, run: Run) -> None:
        if self._weights_version != self.store.version:
            refresh(self._weights.values(), self.store, self.device)
            if self.program.factors:
                check_factors(self._weights[self.program.factors], self.store, self.device)
            if reason := self.outsized_factor():
                raise UnservedError(reason)
            self._weights_version = self.store.version
        for buffer, copy in self._copies.items():
            self.device.copy(self.fixed[buffer], copy, copy.nbytes)
        self._use_own_fault_word()
        if word := self._word:
            word.is_awaited = run.is_awaited and word.queued == word.cleared
        inputs: Any = run.inputs
        if (places := [inputs[name].start for name in self._inputs]) != self._input_places:
            given = [x if type(x := inputs[n]) is Memory else x.own_memory() for n in self._inputs]
            self._bind(self._inputs.values(), given)
            self._input_places = places
        made: list[tuple[str, Layout, Memory | Extent]] = []
        for number, stage in enumerate(self._stages):
            for growing in stage.growths:
                made += self._grow(growing, run)
            if stage.placed_for != (run.values, self.arenas.generation):
                self._place(number, stage, run.values)
            if stage.outputs:
                memories = self.device.allocate_many(stage.output_bytes)
                self._bind(stage.outputs.values(), memories)
                run.made.update(zip(stage.outputs.values(), memories, strict=True))
                made += zip(stage.outputs, stage.layouts, memories, strict=True)
            for resizer in stage.resizers:
                resizer.start(run.values, run.made)
            if stage.steps:
                follow(self, stage.steps, run)

        if self.program.variables:
            self.store.changed(self._variables)
            self._weights_version = self.store.version
            if word:
                self.store.watch(word)
        own = [Doubt(word, word.queued + 1)] if word else []
        run.doubts = unsettled([*run.doubts, *self.store.doubts(), *own])
        for name, layout, memory in made:
            run.outputs[name] = DeviceArray(self.device, layout, memory, run.doubts)
        effects = [partial(setattr, word, "queued", word.queued + 1)] if word else []
        if run.receipt is not None:
            effects.append(partial(run.receipt.append, run.outputs))
        queue(self, self._closing, run, effects)
        self.device.flush()

    def _grow(self, growing: Growing, run: Run) -> Iterable[tuple[str, Layout, Extent]]:
        layouts: Sequence[Layout] = ()
        if not (extents := run.claims):
            layouts, extents = growing.extend(run.inputs, run.values, run.is_awaited)
        memories = list(map(_ROOM_MEMORY, extents))
        if (serials := list(map(_SERIAL, memories))) != growing.serials:
            self._bind(growing.buffers, memories)
            growing.serials = serials
        run.made.update(zip(growing.buffers, memories, strict=True))
        return zip(growing.names, layouts, extents, strict=not run.claims)

    @property
    def checks_indices(self) -> bool:
        return bool(self._uses[self.program.fault_word.id])

    def record(
        self,
        script: Script,
        last: Run,
        inputs: Mapping[str, Memory],
        outputs: Mapping[str, Memory],
        word: Memory | None,
    ) -> None:
        """Adds the last run, which had no loop, on other memory. It holds until the next run."""
        self._are_notes_sound, self._input_places, self._word = False, None, None
        made = {buffer.id: outputs[name] for name, (buffer, _) in self.program.outputs.items()}
        self._bind(self._inputs.values(), map(inputs.__getitem__, self._inputs))
        self._bind(made, made.values())
        if word:
            self._bind([self.program.fault_word.id], [word])
        self._are_notes_sound = True
        steps = [*(step for stage in self._stages for step in stage.steps), Bound(self._closing)]
        record(self, script, steps, Run(last.values, inputs, made=made), iter(last.numbers))

    def _place(self, number: int, stage: _BoundStage, values: dict[str, int]) -> None:
        stage.placed_for = None  # Either check may refuse the sizes.
        if reason := stage.failed_guard(values):
            raise UnservedError(reason)
        for place, arena in enumerate(stage.arenas):
            if (sizes := arena.tenant_bytes(values)) != arena.sized_for:
                offsets, arena.nbytes = arena_offsets(arena.tenants, sizes)
                self._offsets.update(zip(arena.ids, offsets, strict=True))
                arena.sized_for = sizes
            if arena.nbytes > (limit := self.device.target.max_buffer_bytes):
                raise UnservedError(f"an arena outgrew the device's {limit:,} bytes")
            if (memory := self.arenas.get(number, place, arena.nbytes)).serial != arena.serial:
                bind([(self._uses[x], memory, self._offsets[x]) for x in arena.ids])
                arena.serial = memory.serial
        if stage.table:
            stage.table.write(values, self._offsets)
        stage.layouts, stage.output_bytes = stage.sized_layouts(values)
        stage.placed_for = dict(values), self.arenas.generation

    def settle(self, run: Run) -> None:
        settle([*run.doubts, self._word.doubt()] if self._word else run.doubts)

    def location(self, buffer: int, run: Run) -> tuple[Memory, int]:
        if buffer in self._homes:
            return self.arenas.get(*self._homes[buffer], 0), self._offsets[buffer]
        if own := run.made.get(buffer) or self.fixed.get(buffer):
            return own, 0
        given = next(run.inputs[name] for name, own in self._inputs.items() if own == buffer)
        return given.own_memory() if isinstance(given, Extent) else given, 0
