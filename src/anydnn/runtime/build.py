"""Turns sources into kernels: from memory, else from the disk cache, else compiled in batches."""

from __future__ import annotations

import hashlib
import logging
import re
import tempfile
import threading
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from anydnn.errors import DeviceError, InputError
from anydnn.program import Source, UserSource, translation_unit
from anydnn.progress import progress
from anydnn.runtime.batches import Batch, share_out
from anydnn.runtime.binary import OPTIONS, BuildError, Module
from anydnn.runtime.cache import DiskCache, cache_directory, count_in
from anydnn.runtime.drivers import Listing, Tier
from anydnn.runtime.forecast import Forecast
from anydnn.runtime.launch import Launch
from anydnn.runtime.lifetimes import without_lifetime_marks
from anydnn.runtime.locks import holding
from anydnn.runtime.mappings import check_room_for
from anydnn.runtime.waiting import Background, in_short_turns
from anydnn.runtime.workers import Worker, Workers, usable_cores

if TYPE_CHECKING:
    import pyopencl as cl

T = TypeVar("T")

MAX_KERNELS_IN_MEMORY = 2048
MAX_PROCESSES = 8
"""Each one holds a compiler and, on a GPU, a context of several hundred megabytes."""
WORKER_PATIENCE = 4.0
"""The seconds for which a CPU's worker waits for another build. A GPU's would hold its memory."""

_log = logging.getLogger("anydnn.runtime")


class Builder:
    """On disk, a kernel's digest leads to its batch's key, and that to the batch's binary.

    PoCL is the exception. Asking it for a binary compiles every kernel a second time, in a generic
    form that is never launched. Its own cache is keyed on source, so the source is what is saved.
    """

    def __init__(self, listing: Listing, context: cl.Context) -> None:
        self._listing = listing
        self._where = context, listing.device
        self._disk = DiskCache("kernels", f"{listing.identity}|{OPTIONS}")
        self._built: OrderedDict[str, tuple[Module, str]] = OrderedDict()
        self._lock = threading.RLock()
        self.workers = Workers(listing.identity, WORKER_PATIENCE * listing.is_cpu)
        self._forecast: Forecast | None = None
        self._early: dict[str, Module | None] = {}
        """The batches that were loaded on a forecast, until they are wanted."""
        self._has_been_asked = False

    def anticipate(self, occasion: str) -> None:
        """Until the first build, loads in the background what the same occasion last called for."""
        self._forecast = Forecast(self._disk, occasion)
        loads = (holding(self._lock, self._load_early, key) for key in self._forecast.batches)
        Background(in_short_turns, list, loads)

    def _load_early(self, batch_key: str) -> None:
        if not self._has_been_asked:
            module = self._early[batch_key] = self._load(self._disk.get(batch_key))
            if module and self._reads_binaries_twice:
                Launch(module, module.kernel_names()[0])

    @property
    def _reads_binaries_twice(self) -> bool:
        """This driver reads one again for its first kernel, but not under its lock."""
        return self._listing.tier == Tier.INTEL_CPU_DRIVER

    @contextmanager
    def expecting_many(self) -> Iterator[None]:
        """A worker starts now, on a core that planning leaves idle, for a build inside."""
        ticket = self.workers.hold(self.workers.take()) if self._max_processes() > 1 else None
        try:
            yield
        finally:
            if ticket:
                self.workers.release(ticket)

    def build(self, sources: Iterable[Source]) -> int:
        self._has_been_asked = True
        return holding(self._lock, self._build, sources)

    def wait(self) -> None:
        """For a build that goes on after Ctrl-C took its caller away."""
        self.build([])

    def kernel(self, source: Source) -> Launch:
        return holding(self._lock, self._kernel, source)

    def _build(self, sources: Iterable[Source]) -> int:
        distinct = {source.digest: source for source in sources}
        if self._listing.is_pocl and (new := sum(x not in self._built for x in distinct)):
            check_room_for(new)
        loaded: dict[str, Module | None] = {}
        missing, compiled = self._not_saved(distinct.values(), loaded), []
        for source in missing:
            if isinstance(source, UserSource):
                self._compile_users(source)
        if generated := [source for source in missing if not isinstance(source, UserSource)]:
            with progress(f"building {len(generated)} kernels", len(generated)) as advance:
                compiled = self._compile_all(generated, advance)
        if self._forecast and (loaded or compiled):
            self._forecast.note([*loaded], compiled)
        return len(missing)

    def _kernel(self, source: Source) -> Launch:
        self._build([source])  # It may have been evicted.
        return Launch(*self._built[source.digest])

    def _not_saved(
        self, sources: Iterable[Source], loaded: dict[str, Module | None]
    ) -> list[Source]:
        """Loads the others, and enters their batches in `loaded`."""
        missing, first_kernels = [], []
        for source in sources:
            if source.digest in self._built:
                self._built.move_to_end(source.digest)
                continue
            if pointer := self._disk.get(source.digest):
                batch_key, entry = pointer.decode().split()
                if batch_key not in loaded:
                    early = self._early.pop(batch_key, None)
                    module = loaded[batch_key] = early or self._load(self._disk.get(batch_key))
                    if module and not early and self._reads_binaries_twice:
                        first_kernels.append(Background(Launch, module, entry))
                if module := loaded[batch_key]:
                    self._remember(source, module, entry)
                    continue
            missing.append(source)
        for kernel in first_kernels:
            kernel.result()
        return missing

    def _load(self, saved: bytes | None) -> Module | None:
        if not saved:
            return None
        try:
            if self._listing.is_pocl:
                return Module.from_source(*self._where, saved.decode())
            return Module.from_binary(*self._where, saved)
        except DeviceError as error:
            _log.debug("the driver refused a saved binary: %s", error)
            return None

    def _compile_users(self, source: UserSource) -> None:
        """It is not kept on disk, since it may include files that change."""
        try:
            module = Module.from_source(*self._where, source.text, source.options)
            count = Launch(module, source.entry).argument_count
        except DeviceError as error:
            # NVIDIA's log ignores the directive that restarts the count of lines.
            before = source.text[: source.text.index("#line")].count("\n") + 1
            log = re.sub(
                r"<kernel>:(\d+)", lambda m: f"{source.entry}:{int(m[1]) - before}", str(error)
            )
            raise InputError(f"the kernel {source.entry} failed to build:\n{log}") from None
        if count != source.pointers:
            raise InputError(
                f"the kernel {source.entry} takes {count} arguments, but is given {source.pointers}"
            )
        self._remember(source, module, source.entry)

    def _compile_all(self, sources: list[Source], advance: Callable[[int], None]) -> list[str]:
        """Gives the batches' keys, the smallest first: a wrong forecast then holds up little.

        Drivers compile one program at a time in a process, so more cores need more processes.
        """
        processes, batches = share_out(sources, self._max_processes(), bool(self.workers))
        _log.debug("compiling %d kernels, with %d workers", len(sources), processes - 1)
        left = deque(batches[processes:])
        done: deque[tuple[Batch, bytes]] = deque()
        helpers = [
            Background(self._delegate, self.workers.take(), chain([first], _taken(left)), done)
            for first in batches[1:processes]
        ]

        def receive() -> None:
            for batch, binary in _taken(done):
                if module := self._load(binary):
                    self._keep(batch, module, binary)
                else:
                    self._compile(batch)
                advance(len(batch))

        try:
            for batch in chain(batches[:1], _taken(left)):
                self._compile(batch)
                advance(len(batch))
                receive()
        finally:
            left.clear()
        for helper in helpers:
            helper.result()
            receive()
        return list(map(_key_of, reversed(batches)))

    def _delegate(
        self, worker: Worker, batches: Iterable[Batch], done: deque[tuple[Batch, bytes]]
    ) -> None:
        for batch in batches:
            done.append((batch, binary := worker.compile(self._unit(batch))))
            if not binary:
                return
        self.workers.release(self.workers.hold(worker))

    def _unit(self, batch: Batch) -> str:
        """A lone kernel stays standard C, since that is what a failed batch comes down to."""
        unit, is_intels = translation_unit(batch), self._listing.tier == Tier.INTEL_CPU_DRIVER
        return without_lifetime_marks(unit) if is_intels and len(batch) > 1 else unit

    def _max_processes(self) -> int:
        # PoCL does most of its compiling at a kernel's first launch, where no worker can help.
        if self._listing.is_pocl or self._listing.tier == Tier.SIMULATOR:
            return 1
        return min(MAX_PROCESSES, usable_cores())

    def _compile(self, batch: Batch) -> None:
        unit = self._unit(batch)
        try:
            module = Module.from_source(*self._where, unit)
        except BuildError as log:
            if len(batch) == 1:
                raise DeviceError(
                    f"the kernel {batch[0].entry} failed to build on {self._listing.name} "
                    f"({self._listing.driver}); {_save_failed(batch[0].entry, unit)}\n{log}"
                ) from None
        else:
            saved = unit.encode() if self._listing.is_pocl else module.binary()
            self._keep(batch, module, saved)
            return
        # Halving finds the kernel at fault, and serves drivers that fail on large programs.
        self._compile(batch[: len(batch) // 2])
        self._compile(batch[len(batch) // 2 :])

    def _keep(self, batch: Batch, module: Module, saved: bytes) -> None:
        batch_key = _key_of(batch)
        self._disk.put(batch_key, saved)
        for source in batch:
            self._disk.put(source.digest, f"{batch_key} {source.entry}".encode())
            self._remember(source, module, source.entry)

    def _remember(self, source: Source, module: Module, entry: str) -> None:
        self._built[source.digest] = (module, entry)
        if len(self._built) > MAX_KERNELS_IN_MEMORY:
            self._built.popitem(last=False)


def _taken(shared: deque[T]) -> Iterator[T]:
    """Each item goes to only one of the threads that take from it."""
    with suppress(IndexError):
        while True:
            yield shared.popleft()


def _key_of(batch: Batch) -> str:
    names = " ".join(source.digest + source.entry for source in batch)
    return f"batch-{hashlib.sha256(names.encode()).hexdigest()}"


def _save_failed(entry: str, unit: str) -> str:
    with suppress(OSError):
        path = cache_directory() / "failed" / f"{entry}.cl"
        path.parent.mkdir(parents=True, exist_ok=True)
        count_in(len(unit))  # first, so that this file is not among those dropped
        path.write_text(unit, encoding="utf-8")
        return f"its source is in {path}"
    with suppress(OSError):
        path = Path(tempfile.mkdtemp(prefix="anydnn-"), f"{entry}.cl")
        path.write_text(unit, encoding="utf-8")
        return f"its source is in {path}"
    return "its source could not be saved"
