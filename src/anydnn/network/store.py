"""One versioned store of weights, which all the programs of a model share."""

from __future__ import annotations

import itertools
import os
import sys
import threading
from collections.abc import Callable, Collection, Container, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeAlias, TypeVar

import numpy as np

from anydnn.errors import Error, InputError
from anydnn.freeing import Finaliser, WeakValues
from anydnn.graph.leaves import Variable
from anydnn.graph.node import Value
from anydnn.network.arenas import side_by_side
from anydnn.network.feed import converted
from anydnn.program import Recipe
from anydnn.program.parts import Span, is_too_large, parts_of, whole_of
from anydnn.runtime import Device, DeviceArray, Memory
from anydnn.runtime.faults import Doubt, FaultWord, settle, unreported
from anydnn.runtime.locks import holding
from anydnn.tensor.dtype import Array
from anydnn.tensor.layout import Format, Layout

T = TypeVar("T")
Places: TypeAlias = "Mapping[str, Layout | Recipe | None]"
"""For each variable: how the device holds it, how it follows from others, or None for the host."""


@dataclass
class _Entry:
    layout: Layout
    owner: str
    resident: DeviceArray | None = None
    """The copy that programs update in place."""
    version: int = 0
    formula: Recipe | None = None
    """What the source that it was last derived from works out."""
    parts: Mapping[str, tuple[Span, DeviceArray]] = field(default_factory=dict)
    """In place of `resident`, if no buffer could hold that."""

    @property
    def is_on_device(self) -> bool:
        return self.resident is not None or bool(self.parts)

    def downloaded(self) -> Array:
        if self.resident is not None:
            return self.resident.numpy()
        spans, arrays = zip(*self.parts.values(), strict=True)
        return np.concatenate([x.numpy() for x in arrays], spans[0].axis)

    def upload(self, contents: Array) -> None:
        copies = [(contents, self.resident)] if self.resident else []
        copies += [(_within(contents, span), x) for span, x in self.parts.values()]
        for own, x in copies:
            x.device.write(x.memory, x.layout.pack(own))


def _within(contents: Array, span: Span) -> Array:
    return contents[(*[slice(None)] * span.axis, slice(span.start, span.start + span.size))]


_stores: WeakValues[WeightStore] = WeakValues()


def _renew_locks() -> None:
    """A thread that held one at the fork is not there to release it."""
    for store in _stores.values():
        store.lock, store._changing = threading.RLock(), threading.RLock()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_renew_locks)


class WeightStore:
    def __init__(self) -> None:
        self.version = 0
        """Grows with every change to any weight."""
        self.constants: dict[str, Array] = {}
        """Large tensors that recipes name, and that never change."""
        self.has_outsized_factor = False
        """Whether a program has ever found a factor too large to be folded into weights."""
        self.serials = itertools.count(1)
        """For owners' names. None is used twice: copies of a removed variable may live on."""
        self.lock = threading.RLock()
        self._repairs: list[Callable[[], object]] = []
        """For changes that were begun and have not ended, the innermost last."""
        self._changing = threading.RLock()
        """Held during a change, which tells one that is under way from one that was cut short."""
        self._fault_words: set[FaultWord] = set()
        _stores.add(self)
        self._entries: dict[str, _Entry] = {}
        self._on_host: dict[str, Array | Callable[[], Array]] = {}
        """The contents, or what gives them. A variable is absent while the device's are newer."""
        self._copied: set[str] = set()
        """The variables whose present contents were prepared from on the device."""
        self.copies: WeakValues[Any] = WeakValues()
        """What has been prepared from it, by the recipe's key and the layout."""

    @property
    def names(self) -> list[str]:
        return list(self._entries)

    def in_turn(self, function: Callable[..., T], *arguments: Any) -> T:
        """Calls it while no other thread uses the store, and with no change left half made."""
        result: T = holding(self.lock, self._after_repairs, function, arguments)
        return result

    def attempt(self, change: Callable[[], T], repair: Callable[[], object]) -> T:
        """If an exception cuts `change` short, the store's next user first calls `repair`.

        No handler is involved, so a second exception does no harm. It only makes `repair` start
        again, which must therefore be safe to repeat.
        """
        result: T = self.in_turn(holding, self._changing, self._attempt, change, repair)
        return result

    def wholly(self, change: Callable[[], object]) -> None:
        """For a change that is safe to repeat: once it has begun, no one sees a part of it."""
        self.attempt(change, change)

    def _attempt(self, change: Callable[[], T], repair: Callable[[], object]) -> T:
        self._repairs.append(repair)
        result = change()
        self._repairs.remove(repair)
        return result

    def _after_repairs(self, function: Callable[..., T], arguments: tuple[Any, ...]) -> T:
        while self._repairs and not self._changing._is_owned():  # type: ignore[attr-defined]
            repair = self._repairs[-1]
            try:
                holding(self._changing, repair)
            except Error:  # It would fail again, and the weights could never be saved.
                self._repairs.remove(repair)
                raise
            self._repairs.remove(repair)
        return function(*arguments)

    def watch(self, word: FaultWord) -> None:
        """While this word is set the variables stand still, which their readers have to learn."""
        self._fault_words = {word, *(doubt.word for doubt in unreported(self._fault_words))}

    def doubts(self) -> list[Doubt]:
        return unreported(word for word in self._fault_words if word.is_ours)

    def add(self, name: str, array: Array, layout: Layout | None = None, owner: str = "") -> None:
        """The store keeps the array itself, and never writes to it. Owners share no arena."""
        self._on_host[name] = array
        self._entries[name] = _Entry(layout or Layout.plain(array.dtype, array.shape), owner)

    def arrange(self, name: str, format: Format) -> None:
        """Stores a variable in another format, unless a program already holds it on the device."""
        entry = self._entry(name)
        if not entry.is_on_device:
            entry.layout = replace(entry.layout, format=format)

    def removing(self, names: list[str]) -> Finaliser:
        """When it is freed, the variables that are in the list by then leave the store."""
        tables = self._entries, self._on_host
        removals = (map(table.pop, names, itertools.repeat(None)) for table in tables)
        return Finaliser(itertools.chain(*removals, map(self._copied.discard, names)))

    def derive(self, name: str, source: Callable[[], Array], formula: Recipe | None = None) -> None:
        """The variable now holds what `source` gives, which is called only if that is wanted.

        With a formula for the same, its copies can be prepared on the device.
        """
        if not (entry := self._entry(name)).is_on_device:
            self.version = entry.version = self.version + 1
            entry.formula = formula
            self._on_host[name] = source
        else:
            self.write(name, source())

    def layout(self, name: str) -> Layout:
        return self._entry(name).layout

    def variable(self, name: str) -> Value:
        return Variable(name, self.layout(name))()

    def _entry(self, name: str) -> _Entry:
        if name not in self._entries:
            shown = ", ".join(map(repr, self.names[:8])) + (
                ", ..." if len(self._entries) > 8 else ""
            )
            raise InputError(f"there is no variable {name!r}; the variables are [{shown}]")
        return self._entries[name]

    def contents(self, name: str) -> Array:
        """The store's own array, which must not be changed."""
        return self.in_turn(self._contents, name)

    def _contents(self, name: str) -> Array:
        held = self._on_host.get(name, self._entry(name).downloaded)
        if callable(held):
            settle(self.doubts())
            held = self._on_host[name] = held()
        return held

    def read(self, name: str) -> Array:
        return self.contents(name).copy()

    def write(self, name: str, data: Any) -> None:
        layout = self.layout(name)
        array = np.array(converted(f"the variable {name!r}", data, layout.dtype))
        if array.shape != layout.shape:
            raise InputError(
                f"the variable {name!r} has the shape {layout.shape}, not {array.shape}"
            )
        self.wholly(partial(self._put, name, array))

    def _put(self, name: str, contents: Array) -> None:
        self._entries[name].upload(contents)
        self.changed([name])
        self._on_host[name] = contents

    def changed(self, names: Collection[str]) -> None:
        """Notes that the device's copies of these variables are about to be the newer."""
        self.version += 1
        # Copies of any variable that is in neither are stale already.
        for name in self._copied.intersection(names) if self._copied else ():
            self._entries[name].version = self.version
            self._copied.remove(name)
        for name in filter(self._on_host.__contains__, names) if self._on_host else ():
            self._entries[name].version = self.version
            del self._on_host[name]

    def resident(self, name: str, device: Device) -> Memory:
        """Of a variable, or of a part of one."""
        if (whole := whole_of(name)) != name:
            return self._parts(whole, device)[name][1].memory
        if (resident := self._entries[name].resident) is None:
            return self.residents([name], device)[0]
        return resident.memory

    def _parts(self, name: str, device: Device) -> Mapping[str, tuple[Span, DeviceArray]]:
        if not (entry := self._entries[name]).parts:
            contents, parts = self.contents(name), {}
            for part, span in parts_of(
                name, contents.shape, device.target.max_buffer_bytes
            ).items():
                own = _within(contents, span)
                layout = replace(entry.layout, shape=own.shape)
                device.write(memory := device.allocate(int(layout.nbytes)), layout.pack(own))
                parts[part] = span, DeviceArray(device, layout, memory)
            entry.parts = parts
        return entry.parts

    def snapshot(self, name: str, device: Device) -> Callable[[], Array]:
        """What gives its present contents. They stay on the device, if one buffer can hold them."""
        layout, limit = self.layout(name), device.target.max_buffer_bytes
        if is_too_large(list(map(int, layout.shape)), layout.dtype, limit):
            return self.contents(name).view
        copy = DeviceArray(device, layout, device.allocate(int(layout.nbytes)))
        device.copy(self.resident(name, device), copy.memory, int(layout.nbytes))
        return copy.numpy

    def residents(
        self, names: Collection[str], device: Device, alone: Container[str] = ()
    ) -> list[Memory]:
        """Those not yet on the device go there side by side, unless they must be `alone`."""
        groups: dict[object, dict[str, _Entry]] = {}
        for name in names:
            if whole_of(name) == name and (entry := self._entries[name]).resident is None:
                groups.setdefault((entry.owner, name in alone and name), {})[name] = entry
        for group in groups.values():
            memories = side_by_side([int(x.layout.nbytes) for x in group.values()], device)
            for (name, entry), memory in zip(group.items(), memories, strict=True):
                device.write(memory, entry.layout.pack(self.contents(name)))
                entry.resident = DeviceArray(device, entry.layout, memory)
        return [self.resident(name, device) for name in names]

    def to_copy_from(self, name: str, device: Device) -> Memory:
        """As `resident`. The next change gives the variable a new version."""
        self._copied.add(name)
        return self.resident(name, device)

    def versions(self, names: Iterable[str]) -> tuple[int, ...]:
        return tuple(self._entries[name].version for name in names)

    def needs_download(self, names: Iterable[str]) -> bool:
        return any(x and name not in self._on_host for name, x in self.places(names).items())

    def places(self, names: Iterable[str]) -> Places:
        """Of these variables, and of those that they follow from."""
        places: dict[str, Layout | Recipe | None] = {}
        for name in filter(self._entries.__contains__, names):
            entry = self._entries[name]
            if entry.formula and callable(self._on_host.get(name)):
                places |= {name: entry.formula, **self.places(entry.formula.variables)}
            else:
                places[name] = None if entry.resident is None else entry.layout
        return places
