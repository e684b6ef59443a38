"""Turns sources into kernels: from memory, else from the disk cache, else compiled in batches."""

from __future__ import annotations

import hashlib
import logging
import os
import re
import tempfile
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from anydnn.errors import DeviceError, InputError
from anydnn.program import Source, UserSource, translation_unit
from anydnn.progress import progress
from anydnn.runtime.binary import OPTIONS, BuildError, Module
from anydnn.runtime.cache import DiskCache, cache_directory, count_in
from anydnn.runtime.drivers import Listing, Tier
from anydnn.runtime.forecast import Forecast
from anydnn.runtime.launch import Launch
from anydnn.runtime.locks import holding
from anydnn.runtime.mappings import check_room_for
from anydnn.runtime.waiting import Background
from anydnn.runtime.workers import Worker

if TYPE_CHECKING:
    import pyopencl as cl

Batch = Sequence[Source]

MAX_KERNELS_IN_MEMORY = 2048
MAX_BATCH = 24
"""Every build has a fixed cost, but whoever wants one cached kernel loads its whole batch."""
MAX_PROCESSES = 8
"""Each one holds a compiler and, on a GPU, a context of several hundred megabytes."""
WORKER_START = 6
"""The time that a worker takes to start, in kernels compiled."""
_USUAL_LENGTH = 25_000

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
        self._waiting: list[Worker] = []
        """One that an exception leaves here serves the next build."""
        self._forecast: Forecast | None = None
        self._early: dict[str, Module | None] = {}
        """The batches that were loaded on a forecast, until they are wanted."""
        self._has_been_asked = False

    def anticipate(self, occasion: str) -> None:
        """Until the first build, loads in the background what the same occasion last called for."""
        self._forecast = Forecast(self._disk, occasion)
        Background(list, (holding(self._lock, self._load_early, x) for x in self._forecast.batches))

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
        if self._max_processes() > 1 and not self._waiting:
            self._waiting.append(Worker(self._listing.identity))
        try:
            yield
        finally:
            with suppress(IndexError):
                Background(self._waiting.pop().dismiss)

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
        """Gives the batches' keys.

        Drivers compile one program at a time in a process, so more cores need more processes.
        """
        shares = share_out(sources, self._max_processes(), has_worker=bool(self._waiting))
        own, *others = map(_batches, shares)
        _log.debug("compiling %d kernels, with %d workers", len(sources), len(others))
        workers = [
            Background(self._worker().compile, list(map(translation_unit, batches)))
            for batches in others
        ]
        for batch in own:
            self._compile(batch)
            advance(len(batch))
        for batches, worker in zip(others, workers, strict=True):
            for batch, binary in zip(batches, worker.result(), strict=True):
                if module := self._load(binary):
                    self._keep(batch, module, binary)
                else:
                    self._compile(batch)
                advance(len(batch))
        return [_key_of(batch) for batches in (own, *others) for batch in batches]

    def _worker(self) -> Worker:
        with suppress(IndexError):
            return self._waiting.pop()
        return Worker(self._listing.identity)

    def _max_processes(self) -> int:
        # PoCL does most of its compiling at a kernel's first launch, where no worker can help.
        if self._listing.is_pocl or self._listing.tier == Tier.SIMULATOR:
            return 1
        affinity = getattr(os, "sched_getaffinity", None)
        return min(MAX_PROCESSES, len(affinity(0)) if affinity else os.cpu_count() or 1)

    def _compile(self, batch: Batch) -> None:
        unit = translation_unit(batch)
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


def share_out(sources: list[Source], max_processes: int, has_worker: bool) -> list[list[Source]]:
    """Shares for this process and any worker that has started, which are ahead, and then one for
    each further worker that is worth starting."""
    ahead = 2 if has_worker and len(sources) > 2 else 1
    beyond = sum(map(_weight, sources)) - ahead * WORKER_START
    processes = max(ahead, min(max_processes, 2 * beyond // WORKER_START))
    shares: list[list[Source]] = [[] for _ in range(processes)]
    ends = [0 if number < ahead else WORKER_START for number in range(processes)]
    # Alike kernels follow each other, so each share gets some of every kind.
    for source in sorted(sources, key=lambda x: (-_weight(x), x.template, len(x.text))):
        shares[earliest := ends.index(min(ends))].append(source)
        ends[earliest] += _weight(source)
    return list(filter(None, shares))


def _weight(source: Source) -> int:
    """Its time to compile, in usual kernels. A chain takes as long as all its links."""
    return max(len(source.text) // _USUAL_LENGTH, 1)


def _key_of(batch: Batch) -> str:
    names = " ".join(source.digest + source.entry for source in batch)
    return f"batch-{hashlib.sha256(names.encode()).hexdigest()}"


def _batches(sources: list[Source]) -> list[Batch]:
    count = -(-len(sources) // MAX_BATCH)
    return [sources[start::count] for start in range(count)]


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
