"""Follows recipes: with NumPy, or on the device if that holds a source's newest contents."""

from __future__ import annotations

import logging
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np

from anydnn.errors import DeviceError, OutOfMemoryError, UnsupportedError
from anydnn.expr.scalar import Buffer
from anydnn.expr.size import Scope
from anydnn.graph.evaluate import evaluate
from anydnn.graph.leaves import Stored
from anydnn.graph.node import Value
from anydnn.graph.recipes import value_of
from anydnn.network.store import WeightStore
from anydnn.program import Program, Recipe, arena_offsets
from anydnn.program.recipe import is_outsized
from anydnn.runtime import Background, Device, Memory
from anydnn.runtime.launch import bind_unpacked
from anydnn.target import Target
from anydnn.tensor.dtype import Array, saturate
from anydnn.tensor.layout import Layout

# Each holds one prepared tensor in host memory until it is uploaded.
_PREPARING_THREADS = 4
_FEWEST_BYTES_FOR_A_THREAD = 1 << 17
# Together they work on no more than this share of the weights, or so many bytes.
_PREPARING_SHARE, _PREPARING_BYTES = 1 / 16, 1 << 25

_log = logging.getLogger("anydnn")


@dataclass(eq=False)
class Prepared:
    """A folded, cast and packed copy. It lives as long as a program uses it."""

    recipe: Recipe
    layout: Layout
    memory: Memory
    constants: Mapping[str, Array]
    versions: tuple[int, ...] | None = None
    checked: tuple[int, ...] | None = None
    """The versions for which `check_factors` last read it."""
    refill: Refill | None = None
    needs_the_host: bool = False
    """Whether the device has been found unable to prepare it."""


class Refill:
    """A program whose outputs are prepared weights, while their sources keep their places."""

    def __init__(self, values: Mapping[Prepared, Value], store: WeightStore, device: Device):
        from anydnn.compiler.recipes import compile_recipes  # Other processes need no compiler.

        wanted = [(value, copy.layout) for copy, value in values.items()]
        target = reduce(Target.without, device.target.untried, device.target)
        program, _, constants = compile_recipes(wanted, target)
        self._program, self._weights = program, prepared(program, store, device, constants)
        self.places = store.places(name for copy in values for name in copy.recipe.variables)
        outputs = zip(program.outputs.values(), values, strict=True)
        self._fixed = {buffer: copy.memory for (buffer, _), copy in outputs}
        self._fixed |= {buffer: copy.memory for buffer, copy in self._weights.items()}
        device.build(kernel.source for kernel in program.launches)
        self._launches = {device.kernel(kernel.source): kernel for kernel in program.launches}
        if program.faults or any(
            x.max_group_size < k.group_size for x, k in self._launches.items()
        ):
            raise UnsupportedError("its kernels check indices, or their groups are too large")

    def queue(self, store: WeightStore, device: Device) -> None:
        refresh(self._weights.values(), store, device)
        sources = {b: store.to_copy_from(n, device) for n, b in self._program.variables.items()}
        homes = {buffer: (memory, 0) for buffer, memory in (sources | self._fixed).items()}
        (stage,), size = self._program.stages, Scope().present
        for arena in stage.arenas:
            offsets, nbytes = arena_offsets(arena, [size(tenant.nbytes) for tenant in arena])
            memory = device.allocate(nbytes)
            homes |= {x.buffer: (memory, at) for x, at in zip(arena, offsets, strict=True)}
        for launch, kernel in self._launches.items():
            launch.forget()
            launch.set_work(size(kernel.groups), kernel.group_size)
            bind_unpacked(launch, (homes[buffer] for buffer in kernel.buffers))
        device.replay(list(self._launches))


def prepared(
    program: Program, store: WeightStore, device: Device, constants: Mapping[str, Array] = {}
) -> dict[Buffer, Prepared]:
    """The memory for its weights, which `refresh` fills."""
    known, copies = {**store.constants, **constants}, {}
    for buffer, (recipe, layout) in program.weights.items():
        if (copy := store.copies.get((recipe.key, layout))) is None:
            own = {name: known[name] for name in recipe.constants}
            memory = device.allocate(int(layout.nbytes))
            copy = store.copies[recipe.key, layout] = Prepared(recipe, layout, memory, own)
        copies[buffer] = copy
    return copies


def refresh(copies: Iterable[Prepared], store: WeightStore, device: Device) -> None:
    """Prepares again each copy whose variables have changed."""
    stale = [x for x in dict.fromkeys(copies) if x.versions != store.versions(x.recipe.variables)]
    behind = [x for x in stale if not x.needs_the_host and store.needs_download(x.recipe.variables)]
    done = _on_the_device(behind, store, device) if behind else ()
    if rest := [copy for copy in stale if copy not in done]:
        _on_the_host(rest, store, device)
    for copy in stale:
        copy.versions = store.versions(copy.recipe.variables)


def check_factors(copy: Prepared, store: WeightStore, device: Device) -> None:
    """Tells the store of one that is outsized. After they have changed, this costs one wait."""
    if copy.checked != copy.versions:
        device.read(copy.memory, factors := np.empty(int(copy.layout.nbytes) // 4, np.float32))
        store.has_outsized_factor |= is_outsized(factors)
        copy.checked = copy.versions


def _on_the_host(copies: Sequence[Prepared], store: WeightStore, device: Device) -> None:
    sources = {name: store.contents(name) for copy in copies for name in copy.recipe.variables}

    def prepare(copy: Prepared) -> Array:
        value = value_of(copy.recipe, store.variable, copy.constants)
        (array,) = evaluate([value], lambda leaf: sources[leaf.name])
        return copy.layout.pack(saturate(array, copy.layout.dtype))

    # This thread uploads: Intel's CPU runtime keeps memory for each new one that does.
    room = max(_PREPARING_SHARE * sum(copy.memory.nbytes for copy in copies), _PREPARING_BYTES)
    coming: deque[tuple[Memory, Background[Array]]] = deque()

    def upload_first() -> None:
        memory, contents = coming.popleft()
        device.write(memory, contents.result())

    # The largest come first, while the memory of the others is still untouched.
    for copy in sorted(copies, key=lambda copy: -copy.memory.nbytes):
        while coming and (
            len(coming) == _PREPARING_THREADS
            or copy.memory.nbytes + sum(memory.nbytes for memory, _ in coming) > room
        ):
            upload_first()
        if copy.memory.nbytes < _FEWEST_BYTES_FOR_A_THREAD:
            device.write(copy.memory, prepare(copy))
        else:
            coming.append((copy.memory, Background(prepare, copy)))
    while coming:
        upload_first()


def _on_the_device(copies: Sequence[Prepared], store: WeightStore, device: Device) -> set[Prepared]:
    """Gives those that it could prepare."""
    valid = {x for x in {c.refill for c in copies} if x and x.places == store.places(x.places)}
    try:
        if lacking := [copy for copy in copies if copy.refill not in valid]:
            _plan_refill(lacking, store, device)
        for refill in filter(None, dict.fromkeys(copy.refill for copy in copies)):
            refill.queue(store, device)
    except (DeviceError, OutOfMemoryError, UnsupportedError) as error:
        _log.info("preparing weights on the host: %s", error)
        for copy in copies:
            copy.refill, copy.needs_the_host = None, True
    return {copy for copy in copies if copy.refill}


def _plan_refill(copies: Sequence[Prepared], store: WeightStore, device: Device) -> None:
    from anydnn.compiler.recipes import suits_the_device

    def source(name: str) -> Value:
        if isinstance(place := store.places([name])[name], Recipe):
            return value_of(place, source, {})
        return Stored(name, place)() if place else store.variable(name)

    values = {copy: value_of(copy.recipe, source, copy.constants) for copy in copies}
    values = {copy: value for copy, value in values.items() if suits_the_device(value)}
    refill = Refill(values, store, device) if values else None
    for copy in copies:
        copy.refill, copy.needs_the_host = (refill, False) if copy in values else (None, True)
