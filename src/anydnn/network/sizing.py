"""What follows from the symbols' values, which a decoder changes on every run: the kernels to
launch and their groups, the table of sizes, and the outputs' layouts.

None of it makes a call of Python's for each kernel or tensor.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from ctypes import c_size_t
from itertools import chain, compress, repeat

import numpy as np

from anydnn.errors import DeviceError
from anydnn.expr.evaluation import compile_sizes, symbols_in
from anydnn.expr.index import Index, total
from anydnn.expr.scalar import Buffer
from anydnn.expr.signature import OFFSET_UNIT, SizeArgument, numbers_of
from anydnn.expr.size import Scope, indices_of
from anydnn.program import Step, UserSource
from anydnn.program.packing import ROW_WORDS, Packing, Packings
from anydnn.program.steps import ranged_kernels
from anydnn.runtime import Device, Launch
from anydnn.tensor.layout import Layout


class Batch:
    """Kernels that run one after another with no wait."""

    def __init__(self, steps: Sequence[Step], packings: Packings, device: Device) -> None:
        ranged = list(ranged_kernels(steps))
        self.kernels = {device.kernel(packings[id(k)].source): k for k, _ in ranged}
        self._conditions = [ranges for _, ranges in ranged]
        self._ranges = list(set().union(*self._conditions))
        self._counted = {
            (launch, position, kernel.size_bytes): argument
            for launch, kernel in self.kernels.items()
            for position, argument in packings[id(kernel)].sizes.items()
        }
        """The arguments that follow a loop's counter."""
        parts = (part for kernel in self.kernels.values() for part in kernel.unchained)
        works = [(kernel.groups, kernel.group_size) for kernel in self.kernels.values()]
        self._threads = {work: c_size_t() for work in works}
        """Launches whose work is alike, as that of a model's layers is, share one number."""
        places = {work: place for place, work in enumerate(self._threads)}
        self._works = [places[work] for work in works]
        for launch, work in zip(self.kernels, works, strict=True):
            launch.threads = self._threads[work]
        sizes = [groups for groups, _ in self._threads]
        sizes += [argument.size for argument in self._counted.values()]
        sizes += [x.size for x in self._ranges]
        sizes.append(total(k.work.operations if k.work else k.groups for k in parts))
        self._evaluate, self._symbols = compile_sizes(sizes), list(symbols_in(sizes))
        self._chosen: dict[tuple[bool, ...], list[Launch]] = {}
        """By which works have any groups, and which of the ranges the sizes lie in."""
        self._sized_for: list[int] | None = None
        self.active: list[Launch] = []
        self.operations = 0
        self._target = device.target
        self.pieces: dict[Launch, Launch] = {}
        """If any active launch is too long: what is queued in their place, with its whole."""

    def reset(self) -> None:
        self._sized_for = None
        for launch, kernel in self.kernels.items():
            launch.forget()
            if isinstance(kernel.source, UserSource):
                launch.set_grid(kernel.source.global_size, kernel.source.local_size)
            else:
                launch.set_work(1, kernel.group_size)

    def set_sizes(self, values: Mapping[str, int]) -> None:
        if (present := list(map(values.__getitem__, self._symbols))) == self._sized_for:
            return
        numbers, count, facts = self._evaluate(values), len(self._threads), []
        for ((_, group_size), threads), groups in zip(self._threads.items(), numbers, strict=False):
            threads.value = max(groups, 0) * group_size
            facts.append(groups > 0)
        ranged = zip(self._ranges, numbers[count + len(self._counted) :], strict=False)
        if (key := (*facts, *[a < n <= b for (_, a, b), n in ranged])) not in self._chosen:
            met = set(compress(self._ranges, key[count:]))
            needs = zip(self.kernels, self._works, self._conditions, strict=True)
            self._chosen[key] = [x for x, work, ranges in needs if key[work] and ranges <= met]
        self.active = self._chosen[key]
        if self._counted:
            active, given = set(self.active), numbers_of(self._counted.values(), numbers[count:])
            for (launch, position, nbytes), number in zip(self._counted, given, strict=True):
                if launch in active:
                    launch.set_integer(position, number, nbytes)
        if self._target.has_watchdog:
            is_long = numbers[-1] > self._target.operations_per_launch
            self.pieces = dict(self._pieces(Scope(dict(values)))) if is_long else {}
        self._sized_for, self.operations = present, numbers[-1]

    def _pieces(self, scope: Scope) -> Iterator[tuple[Launch, Launch]]:
        """Each fills the device twice, or else a kernel whose groups loop would be serialised."""
        most, fewest_groups = self._target.operations_per_launch, 2 * self._target.compute_units
        for launch in self.active:
            kernel, pieces = self.kernels[launch], [launch]
            if kernel.work and (operations := scope.present(kernel.work.operations)) > most:
                groups = max(scope.present(kernel.groups) * most // operations, fewest_groups)
                pieces = launch.pieces(kernel.group_size, groups)
            yield from zip(pieces, repeat(launch))


class SizeTable:
    """A stage's kernels read it. The queue is in order, so earlier runs keep their own sizes."""

    def __init__(self, readers: Mapping[Launch, Packing], device: Device) -> None:
        words = [word for packing in readers.values() for word in packing.words]
        self._device, self._readers = device, readers
        self._memory = device.allocate(4 * len(words))
        sizes = [word for word in dict.fromkeys(words) if isinstance(word, SizeArgument)]
        buffers = [word for word in dict.fromkeys(words) if isinstance(word, Buffer)]
        places = {word: place for place, word in enumerate([*sizes, *buffers])}
        self._places = np.array([places[word] for word in words], np.intp)
        self._evaluate = compile_sizes([argument.size for argument in sizes])
        self._sizes, self._tenants = sizes, [buffer.id for buffer in buffers]
        self._written: list[int] | None = None

    def reset(self) -> None:
        self._written, row = None, 0
        for launch, packing in self._readers.items():
            launch.set_memory(packing.table, self._memory)
            launch.set_integer(packing.table + 1, row, 4)
            row += len(packing.words) // ROW_WORDS

    def write(self, values: Mapping[str, int], offsets: Mapping[int, int]) -> None:
        numbers = numbers_of(self._sizes, self._evaluate(values))
        numbers += [offsets[tenant] // OFFSET_UNIT for tenant in self._tenants]
        if numbers != self._written:
            if not -(2**31) <= min(numbers) <= max(numbers) < 2**32:
                raise DeviceError(f"the size {max(numbers, key=abs)} does not fit its 4 bytes")
            words = np.array(numbers, np.int64).astype(np.uint32)
            self._device.post(self._memory, words[self._places])
            self._written = numbers


class SizedLayouts:
    """Gives layouts and their bytes. Those that are alike are worked out once."""

    def __init__(self, layouts: Sequence[Layout]) -> None:
        def sizes(x: Layout) -> tuple[Index, ...]:
            return tuple(indices_of((x.nbytes, *x.shape, *chain.from_iterable(x.padding))))

        forms = [(x.dtype, x.format, len(x.shape), sizes(x)) for x in layouts]
        places = {form: place for place, form in enumerate(dict.fromkeys(forms))}
        self._places = [places[form] for form in forms]
        self._forms = [(*form[:3], compile_sizes(form[3])) for form in places]

    def __call__(self, values: Mapping[str, int]) -> tuple[list[Layout], list[int]]:
        layouts, nbytes = [], []
        for dtype, format, rank, evaluate in self._forms:
            own_bytes, *sizes = evaluate(values)
            padding = tuple(zip(sizes[rank::2], sizes[rank + 1 :: 2], strict=True))
            layouts.append(Layout(dtype, tuple(sizes[:rank]), format, padding))
            nbytes.append(own_bytes)
        return [layouts[n] for n in self._places], [nbytes[n] for n in self._places]
