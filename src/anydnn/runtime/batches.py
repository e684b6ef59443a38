"""How many processes compile a build's kernels, and in which batches."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import groupby

from anydnn.program import Source

Batch = Sequence[Source]

MAX_BATCH = 24
"""Every build has a fixed cost, but whoever wants one cached kernel loads its whole batch."""
WORKER_START = 6
"""The time that a worker takes to start, in kernels compiled."""
_LAST_SHARE = 8
"""Smaller batches would cost a process more than they save the others in waiting for it."""
_USUAL_LENGTH = 25_000


def share_out(
    sources: Sequence[Source], max_processes: int, has_worker: bool
) -> tuple[int, list[Batch]]:
    """How many processes are worth having, and the batches. Each process starts with one, this
    one and any worker that has started coming first, and takes the next whenever it is free."""
    ahead = 2 if has_worker and len(sources) > 2 else 1
    beyond = sum(map(_weight, sources)) - ahead * WORKER_START
    processes = max(ahead, min(max_processes, 2 * beyond // WORKER_START))
    batches = _dealt(sources, [0] * ahead + [WORKER_START] * (processes - ahead))
    if max(map(len, batches)) > MAX_BATCH:
        batches = _shrinking(sources, processes)
    return min(processes, len(batches)), batches


def _shrinking(sources: Sequence[Source], processes: int) -> list[Batch]:
    """No estimate is good enough for processes to end together, but small last batches are."""
    left = _kin_together(sources)
    if processes == 1:
        return _cut(left, MAX_BATCH)
    batches: list[Batch] = []
    while len(left) > _LAST_SHARE * processes:
        share = sum(map(_weight, left)) / (processes + 0.5)
        count = min(max(round(share / _weight(left[0])), 1), MAX_BATCH)
        batches.append(left[:count])
        del left[:count]
    return batches + _dealt(left, [0] * processes)


def _dealt(sources: Sequence[Source], starts: Sequence[int]) -> list[Batch]:
    """A batch for each process, given when each can start."""
    shares: list[list[Source]] = [[] for _ in starts]
    usual_length = _length(sources) / sum(map(_weight, sources))
    ends = [start * usual_length for start in starts]
    runs = _runs_of_kin(sources, most=max(len(sources) // (2 * len(starts)), 1))
    for run in sorted(runs, key=_length, reverse=True):
        shares[earliest := ends.index(min(ends))] += run
        ends[earliest] += _length(run)
    return list(filter(None, shares))


def _kin_together(sources: Sequence[Source]) -> list[Source]:
    """Kin share a function, which each batch must compile again. The quickest kernels come last."""
    return sorted(sources, key=lambda x: (_weight(x), x.shared_function, len(x.text)), reverse=True)


def _runs_of_kin(sources: Sequence[Source], most: int) -> Iterator[Batch]:
    for _, kin in groupby(_kin_together(sources), lambda x: x.shared_function or x.digest):
        yield from _cut(list(kin), most)


def _cut(sources: Sequence[Source], most: int) -> list[Batch]:
    return [sources[start : start + most] for start in range(0, len(sources), most)]


def _length(batch: Batch) -> int:
    return sum(len(source.text) for source in batch)


def _weight(source: Source) -> int:
    """Its time to compile, in usual kernels. A chain takes as long as all its links."""
    return max(len(source.text) // _USUAL_LENGTH, 1)
