"""A profile as time for each kernel, and as a Chrome trace."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from itertools import cycle
from typing import Any

from anydnn.network.runnable import Runnable

Records = Sequence[Mapping[str, Any]]


def _matched(kernels: Records, profile: Records) -> Iterator[tuple[int, float]]:
    """For each launch, the number of its kernel and its seconds. A loop launches one often."""
    alike: dict[tuple[str, ...], list[int]] = {}
    for number, kernel in enumerate(kernels):
        alike.setdefault((kernel["kernel"], *kernel["nodes"]), []).append(number)
    turns = {key: cycle(numbers) for key, numbers in alike.items()}
    for launch in profile:
        if numbers_of := turns.get((launch["kernel"], *launch["nodes"])):
            yield next(numbers_of), launch["seconds"]


def kernel_times(kernels: Records, profiles: Sequence[Records]) -> list[dict[str, float]]:
    """Each kernel's `launches` and `seconds` in a run: the least over these runs."""
    runs: list[list[list[float]]] = []
    for profile in profiles:
        runs.append([[] for _ in kernels])
        for number, seconds in _matched(kernels, profile):
            runs[-1][number].append(seconds)
    return [
        {"launches": min(map(len, each)), "seconds": min(map(sum, each))}
        for each in zip(*runs, strict=True)
    ]


def chrome_trace(model: Runnable) -> dict[str, Any]:
    """The last run of a model or network made with `profile=True`, as JSON for Perfetto.

    The launches lie end to end: the trace has the device's time in each, and no gaps.
    """
    profile, kernels = model.profile(), model.plan()["kernels"]
    track, clock = {"pid": 1, "tid": 1}, 0.0
    events: list[dict[str, Any]] = [
        {"ph": "M", "name": "process_name", "args": {"name": model.device.name}, **track},
        {"ph": "M", "name": "thread_name", "args": {"name": "kernels"}, **track},
    ]
    for number, seconds in _matched(kernels, profile):
        kernel = kernels[number]
        facts = {name: kernel[name] for name in ("nodes", "flops", "bytes")}
        span = {"ph": "X", "ts": clock, "dur": seconds * 1e6}
        events.append({"name": kernel["kernel"], "cat": "kernel", **span, **track, "args": facts})
        clock += seconds * 1e6
    return {"traceEvents": events, "displayTimeUnit": "ms"}
