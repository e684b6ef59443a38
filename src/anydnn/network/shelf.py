"""Programs on disk: those that earlier processes planned for the same graph, options and device."""

from __future__ import annotations

import hashlib
import logging
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

import msgspec
import numpy as np

from anydnn.expr.evaluation import compile_sizes
from anydnn.expr.size import RELATIONS, Guard
from anydnn.graph.topology import Port
from anydnn.network.collector import uncollected
from anydnn.network.executable import Executable
from anydnn.network.keys import SOURCE, Keyed, NoKeyError, digest_of, is_own, source_digest
from anydnn.network.options import Options
from anydnn.network.preparing import prepared
from anydnn.network.store import WeightStore
from anydnn.network.trials import Trials
from anydnn.network.tuning_file import TuningFile
from anydnn.network.varying import Origin
from anydnn.program import Program, from_bytes, to_bytes
from anydnn.runtime import Device
from anydnn.runtime.cache import DiskCache
from anydnn.tensor import dtype as dtypes
from anydnn.tensor.dtype import Array

_MOST_ENTRIES = 256
_MOST_QUICK_SECONDS = 0.15
_SECONDS_FOR_A_LAUNCH, _SECONDS_FOR_A_SOURCE = 0.0006, 0.002
"""About what the host takes to bind a launch, and a driver to load a kernel's binary."""
_INDEX = "index"

_log = logging.getLogger("anydnn")


class Entry(msgspec.Struct, eq=False):
    """What must be known of a program to choose it."""

    name: str
    """The digest of its bytes."""
    binding_seconds: float
    """An estimate."""
    asked: Origin
    origin: Origin
    """What `asked` became once the graph had been traced."""
    arrangements: str
    weights_read: dict[str, str]
    """The digest of each weight whose elements planning looked at."""
    constants: dict[str, tuple[str, tuple[int, ...]]]
    """The type and shape of each large tensor that planning made, which lies beside it."""

    @property
    def identity(self) -> object:
        return self.name, _request(self.asked), self.arrangements, self.weights_read


def _request(origin: Origin) -> object:
    return origin.shapes, origin.sizes, origin.lowest, origin.changed


class Shelf:
    """One graph's programs. Whatever is missing or damaged counts as never having been there."""

    def __init__(self, key: str, store: WeightStore, borrows: bool) -> None:
        self._store, self._disk, self._borrows = store, DiskCache("programs", key), borrows

    @staticmethod
    def of(
        build: object, inputs: Sequence[Port], store: WeightStore, device: Device, options: Options
    ) -> Shelf | None:
        """None if the graph has no key, or if the options ask for planning itself."""
        if not isinstance(build, Keyed) or device.kind == "reference":
            return None
        if options.tune or options.dump_dir is not None:
            return None
        try:
            graph = build.key(), [x.shape for x in inputs], store.has_outsized_factor
            key = digest_of([*graph, _circumstances(device, options)])
        except NoKeyError as error:
            _log.debug("the program is not cached: %s", error)
            return None
        return Shelf(key, store, build.borrows)

    @uncollected
    def find(
        self, wanted: Origin, arrangements: object, tried: Iterable[Entry | None], borrows: bool
    ) -> tuple[Entry, Program, dict[str, Array]] | None:
        """A program that serves these sizes and the present weights, with its recipes' constants.

        The one that planning would give comes first, so that the same calls meet the same kernels
        as in the first process. But if that is slow to bind, a symbolic one comes before it, since
        the next call would need that anyway.
        """
        known, arranged = [entry.identity for entry in tried if entry], digest_of(arrangements)
        entries = [
            x for x in self._index() if x.arrangements == arranged and x.identity not in known
        ]
        own = [x for x in entries if _request(wanted) in map(_request, (x.asked, x.origin))]
        others = [x for x in entries if borrows and self._borrows and _stands_in(x, wanted)]
        digest_of_weight = cache(self._digest_of_weight)
        first = [x for x in own if x.origin.lowest or x.binding_seconds <= _MOST_QUICK_SECONDS]
        for entry in dict.fromkeys([*first, *(x for x in others if x.origin.lowest), *own]):
            if all(digest_of_weight(name) == read for name, read in entry.weights_read.items()):
                with suppress(ValueError):
                    program = from_bytes(self._disk.get(entry.name) or b"")
                    if _holds(program.stages[0].guards, wanted.sizes):
                        return entry, program, dict(self._constants(entry))
        return None

    def _digest_of_weight(self, name: str) -> str:
        constants = self._store.constants
        return digest_of(constants[name] if name in constants else self._store.contents(name))

    def _index(self) -> list[Entry]:
        """The newest comes first."""
        with suppress(msgspec.DecodeError):
            return msgspec.msgpack.decode(self._disk.get(_INDEX) or b"", type=list[Entry])
        return []

    def _constants(self, entry: Entry) -> Iterator[tuple[str, Array]]:
        """Raises ValueError if one is missing."""
        for name, (dtype, shape) in entry.constants.items():
            contents = self._disk.get(name) or b""
            yield name, np.frombuffer(contents, dtypes.as_dtype(dtype)).reshape(shape)

    @uncollected
    def put(
        self,
        executable: Executable,
        weights_read: Mapping[str, Array],
        asked: Origin,
        origin: Origin,
        arrangements: object,
    ) -> Entry | None:
        """Of two processes that put at once, one may lose its entry."""
        try:
            if source_digest() != SOURCE:  # This process may have run a mixture of the two.
                return None
            contents = to_bytes(executable.program)
        except (OSError, UnicodeError):
            return None
        copies = prepared(executable.program, self._store, executable.device).values()
        named = (pair for copy in copies for pair in copy.constants.items())
        constants = {name: x for name, x in named if name not in self._store.constants}
        entry = Entry(
            hashlib.sha256(contents).hexdigest(),
            _binding_seconds(executable.program),
            asked,
            origin,
            digest_of(arrangements),
            {name: digest_of(array) for name, array in weights_read.items()},
            {name: (x.dtype.name, x.shape) for name, x in constants.items()},
        )
        for name, array in constants.items():
            self._disk.put(name, array.tobytes())
        self._disk.put(entry.name, contents)
        others = [other for other in self._index() if other.identity != entry.identity]
        self._disk.put(_INDEX, msgspec.msgpack.encode([entry, *others][:_MOST_ENTRIES]))
        return entry


def _binding_seconds(program: Program) -> float:
    sources = {kernel.source for kernel in program.launches}
    return _SECONDS_FOR_A_LAUNCH * len(program.launches) + _SECONDS_FOR_A_SOURCE * len(sources)


def _stands_in(entry: Entry, wanted: Origin) -> bool:
    """It frees the axes that are wanted free, and no others unless nothing is known of them yet."""
    ranks = [list(map(len, x.shapes.values())) for x in (entry.origin, wanted)]
    frees_alike = not wanted.lowest or wanted.lowest.keys() == entry.asked.lowest.keys()
    return ranks[0] == ranks[1] and frees_alike and not entry.origin.failed_guard(wanted.sizes)


def _holds(guards: Sequence[Guard], sizes: Mapping[str, int]) -> bool:
    sides = iter(compile_sizes([side for x in guards for side in (x.left, x.right)])(sizes))
    return all(RELATIONS[x.relation](next(sides), next(sides)) for x in guards)


def _circumstances(device: Device, options: Options) -> object:
    """All that planning reads beside the graph."""
    # Whoever adds a template has imported the selector.
    selector = sys.modules.get("anydnn.kernels.selector")
    if selector and not all(is_own(type(template)) for template in selector.TEMPLATES):
        raise NoKeyError("a template is not anydnn's")
    path = None if options.tuning_file is None else Path(options.tuning_file)
    tuned = TuningFile(device, path).read(must_exist=True)
    chosen = vars(options) | {"device": (device.name, device.driver), "tuning_file": tuned}
    return SOURCE, repr(device.target), Trials(device).failed, chosen
