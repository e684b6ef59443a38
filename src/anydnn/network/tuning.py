"""The tuner: times a problem's candidate kernels, and remembers the fastest that is right."""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path

import numpy as np

from anydnn.compiler.emit import TuningTask
from anydnn.expr.index import Index
from anydnn.expr.scalar import Buffer
from anydnn.kernels.selector import Candidate, Choice, generator_version, is_chainable, rank
from anydnn.kernels.template import Workspace
from anydnn.network.options import Options
from anydnn.network.tuning_file import Result, TuningFile, shipped_table
from anydnn.program import Kernel
from anydnn.progress import progress
from anydnn.runtime import Device, Launch, Memory
from anydnn.runtime.launch import bind_unpacked
from anydnn.tensor import dtype as dtypes
from anydnn.tensor.dtype import Array, DType
from anydnn.tensor.layout import Layout

MOST_CANDIDATES = 16

_HOPELESS = 2.5
_MOST_AT_ONCE = 12
_NOISE = 0.98
_REPEATS = 9
_LAUNCH_GAP = 2e-6
# Candidates add in different orders, and a 16-bit result rounds that difference up.
_TOLERANCES = {dtypes.float16: 2e-3, dtypes.bfloat16: 2e-2}
_TOLERANCE = 1e-4
_NOISE_PERIOD = 1_000_003
_SPANS, _SPAN = 8, 2**15

_log = logging.getLogger("anydnn")


@dataclass
class _Trial(Workspace):
    """One candidate's kernels, and the memory that they ask for beyond the problem's own."""

    candidate: Candidate
    kernels: list[Kernel] = field(default_factory=list)
    zeros: dict[Buffer, int] = field(default_factory=dict)
    layouts: dict[Buffer, Layout] = field(default_factory=dict)

    def scratch(self, dtype: DType, count: Index) -> Buffer:
        assert isinstance(count, int)
        buffer = Buffer(-1 - len(self.zeros), dtype)
        self.zeros[buffer] = count * dtype.itemsize
        return buffer

    def pack(self, weights: Buffer, layout: Layout) -> None:
        self.layouts[weights] = layout


@cache
def _noise_period(dtype: DType) -> Array:
    """Integers are zeros, since they may be indices."""
    numbers = np.random.default_rng(0).uniform(-0.25, 0.5, _NOISE_PERIOD)
    return (numbers * dtypes.is_float(dtype)).astype(dtype)


def _noise(buffer: Buffer, count: int) -> Array:
    return np.resize(np.roll(_noise_period(buffer.dtype), buffer.id), count)


def _agrees(got: Array, wanted: Array) -> bool:
    a, b = (
        np.nan_to_num(x.astype(np.float64), nan=1e9, posinf=1e9, neginf=-1e9) for x in (got, wanted)
    )
    return bool(
        np.linalg.norm(a - b) <= _TOLERANCES.get(wanted.dtype, _TOLERANCE) * np.linalg.norm(b)
    )


class Tuner:
    """What this driver and these kernels measured comes first, then a table, then older results."""

    def __init__(self, device: Device, options: Options) -> None:
        path = None if options.tuning_file is None else Path(options.tuning_file)
        self._device, self._file = device, TuningFile(device, path)
        self._prefix = "portable " * options.portable
        self._version = f"{device.driver}, kernels {generator_version()[:12]}"
        saved = self._file.read(must_exist=not options.tune)
        self._current = {key: x for key, x in saved.items() if x.version == self._version}
        self._hints = saved | shipped_table(device.target)
        self.measured: dict[str, Result] = {}

    def lookup(self, key: str) -> Choice | None:
        result = self._current.get(self._prefix + key) or self._hints.get(self._prefix + key)
        return (result.kernel, result.parameters) if result else None

    def tune(self, tasks: Mapping[str, TuningTask], seconds: float) -> None:
        """Measures the tasks that have no result yet, the heaviest first, until the time is up."""
        deadline = time.monotonic() + seconds
        waiting = [key for key in tasks if self._prefix + key not in self._current]
        if (target := self._device.target).has_watchdog:
            most = target.operations_per_launch
            waiting = [
                x for x in waiting if tasks[x].site.present(tasks[x].problem.operations) <= most
            ]
        if not (waiting and seconds):
            return
        self._file.add({})  # Learns now, not ten minutes on, whether it can be written.
        waiting.sort(key=lambda key: -tasks[key].site.present(tasks[key].problem.operations))
        with progress(f"tuning {len(waiting)} kernels", len(waiting)) as advance:
            start, size = 0, 1
            while start < len(waiting) and time.monotonic() < deadline:
                # Many builds at once keep the cores busy, but would overrun a short budget.
                began = time.monotonic()
                trials = {key: self._trials(tasks[key]) for key in waiting[start : start + size]}
                self._device.build(
                    k.source for ts in trials.values() for t in ts for k in t.kernels
                )
                for key, each in trials.items():
                    self._keep(key, each, self.measure(tasks[key], each))
                    advance(1)
                    if time.monotonic() >= deadline:
                        break
                self._file.add(self.measured)
                start, pace = start + size, (time.monotonic() - began) / size
                size = max(int(min((deadline - time.monotonic()) / pace / 2, _MOST_AT_ONCE)), 1)

    def _keep(self, key: str, trials: Sequence[_Trial], seconds: Sequence[float]) -> None:
        # A gain within the noise is not worth leaving the default for.
        best = seconds.index(min(seconds)) if min(seconds) < _NOISE * seconds[0] else 0
        _, template, parameters = trials[best].candidate
        result = Result(template.name, dict(parameters), seconds[best], seconds[0], self._version)
        self._current[self._prefix + key] = self.measured[self._prefix + key] = result
        _log.info("tuned %s: %.0f us, from %.0f", key, seconds[best] * 1e6, seconds[0] * 1e6)

    def _trials(self, task: TuningTask) -> list[_Trial]:
        ranked, _ = rank(task.problem, task.site, task.override)
        trials = [
            _Trial(c) for c in ranked[:MOST_CANDIDATES] if c.cost <= _HOPELESS * ranked[0].cost
        ]
        for trial in trials:
            site = replace(task.site, workspace=trial, aliases={})
            trial.kernels = trial.candidate.template.kernels(
                task.problem, trial.candidate.parameters, site
            )
        return trials

    def measure(self, task: TuningTask, trials: Sequence[_Trial]) -> list[float]:
        """Each trial's seconds; infinite if its results differ from those of the first."""
        memories: dict[object, Memory] = {}
        wanted: list[Array] = []
        right: dict[int, list[Launch]] = {}
        for number, trial in enumerate(trials):
            launches, got = self._first_run(task, trial, memories)
            wanted = wanted or got
            if all(map(_agrees, got, wanted)):
                right[number] = launches
            else:
                _, template, parameters = trial.candidate
                _log.warning("%s with %s disagrees with the default", template.name, parameters)

        # They take turns, so that a change in the device's pace falls on all alike.
        in_turn = [launch for launches in right.values() for launch in launches]
        times = np.reshape(self._device.time(in_turn * _REPEATS), (_REPEATS, -1))
        typical, seconds = iter(np.quantile(times, 0.25, axis=0)), [math.inf] * len(trials)
        for number in right:
            seconds[number] = sum(
                float(next(typical)) + _LAUNCH_GAP * (not is_chainable(kernel, task.site.target))
                for kernel in trials[number].kernels
            )
        return seconds

    def _first_run(
        self, task: TuningTask, trial: _Trial, memories: dict[object, Memory]
    ) -> tuple[list[Launch], list[Array]]:
        buffers = {buffer for kernel in trial.kernels for buffer in kernel.buffers}
        bound = {buffer: self._memory(buffer, task, trial, memories) for buffer in buffers}
        written = {buffer for kernel in trial.kernels for buffer in kernel.written}
        results = sorted(written - trial.zeros.keys(), key=lambda buffer: buffer.id)
        for buffer in (*results, *trial.zeros):
            self._device.zero(bound[buffer])
        launches = [self._launch(kernel, bound) for kernel in trial.kernels]
        self._device.time(launches)
        return launches, [self._sample(bound[buffer], buffer.dtype) for buffer in results]

    def _sample(self, memory: Memory, dtype: DType) -> Array:
        """All of a small result. Of a large one, both ends and evenly spaced spans between."""
        count = memory.nbytes // dtype.itemsize
        spans = np.empty((1, count) if count <= _SPANS * _SPAN else (_SPANS, _SPAN), dtype)
        starts = np.linspace(0, count - spans.shape[1], len(spans), dtype=int).tolist()
        for span, start in zip(spans, starts, strict=True):
            self._device.read(memory, span, start * dtype.itemsize)
        return spans

    def _memory(
        self, buffer: Buffer, task: TuningTask, trial: _Trial, memories: dict[object, Memory]
    ) -> Memory:
        if buffer in trial.zeros:
            return memories.setdefault(
                (buffer, id(trial)), self._device.allocate(trial.zeros[buffer])
            )
        layout = trial.layouts.get(buffer)
        if (buffer, layout) not in memories:
            nbytes = int(layout.nbytes) if layout else task.site.present(task.nbytes[buffer])
            if layout is None:
                contents = _noise(buffer, min(nbytes // buffer.dtype.itemsize, _NOISE_PERIOD))
            else:
                shape = [int(size) for size in layout.shape]
                contents = layout.pack(_noise(buffer, int(np.prod(shape))).reshape(shape))
            memory = memories[buffer, layout] = self._device.allocate(nbytes)
            self._device.write(memory, contents)
            filled = contents.nbytes
            while filled < nbytes:
                self._device.copy(memory, memory, min(filled, nbytes - filled), 0, filled)
                filled *= 2
        return memories[buffer, layout]

    def _launch(self, kernel: Kernel, memories: Mapping[Buffer, Memory]) -> Launch:
        launch = self._device.kernel(kernel.source)
        bind_unpacked(launch, ((memories[buffer], 0) for buffer in kernel.buffers))
        assert isinstance(kernel.groups, int)
        launch.set_work(kernel.groups, kernel.group_size)
        return launch
