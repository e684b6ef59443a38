"""Keeps a program within a memory limit, by launching some of its kernels a second time.

A result that would wait long for its next reader, as an activation does for the backward pass, is
dropped and made again just before that reader. The same kernels run on the same numbers, so no bit
changes and nothing more is built.
"""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Callable, Collection, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import accumulate, count, groupby
from math import inf
from operator import attrgetter

from anydnn.compiler.homes import Buffers
from anydnn.compiler.memory import lifetimes
from anydnn.expr.scalar import Buffer
from anydnn.expr.size import Scope
from anydnn.program import Arena, Choose, Kernel, Step, arena_offsets, kernels_in
from anydnn.program.memory import round_up

# Costs are in bytes moved.
_OPERATIONS_FOR_A_BYTE, _LAUNCH_BYTES = 64, 2**16
_MOST_WIDENINGS = 16
_MOST_ROUNDS = 64
_SHARE_IF_SIZES_VARY = 3 / 4
"""The rest is room for larger sizes, each of which would otherwise be planned anew."""

_Time = tuple[float, ...]
_time_of = attrgetter("time")


@dataclass(eq=False)
class _Launch:
    """One problem's kernels, or a step that is never repeated nor changed, as a loop is not."""

    steps: tuple[Step, ...]
    names: Mapping[Buffer, Buffer]
    """For each buffer of the steps, the one that now stands in its place."""
    outputs: frozenset[Buffer]
    time: _Time
    """It ends in infinity. Others come just before it by putting a number before that."""
    cost: float
    is_plain: bool

    @property
    def written(self) -> list[Buffer]:
        return [new for old, new in self.names.items() if old in self.outputs]


@dataclass
class _Replay:
    launches: list[_Launch]
    before: _Launch
    freed: int

    @property
    def worth(self) -> float:
        return self.freed / sum(launch.cost for launch in self.launches)


def _is_plain(step: Step) -> bool:
    if isinstance(step, Choose):
        return all(_is_plain(inner) for way in step.ways for inner in way)
    return isinstance(step, Kernel) and step.takes_offsets


def _renamed(step: Step, names: Mapping[Buffer, Buffer]) -> Step:
    if isinstance(step, Choose):
        return replace(step, ways=tuple(tuple(_renamed(x, names) for x in w) for w in step.ways))
    if not isinstance(step, Kernel):
        return step
    buffers = tuple(names.get(x, x) for x in step.buffers)
    return replace(step, buffers=buffers, written=frozenset(names.get(x, x) for x in step.written))


class _Schedule:
    def __init__(
        self,
        steps: Sequence[Step],
        buffers: Buffers,
        outside: Container[Buffer],
        scope: Scope,
        share: float,
    ) -> None:
        self._buffers, self._outside, self._serials = buffers, outside, count()
        self.size: Callable[[Buffer], int] = cache(lambda x: scope.present(buffers.nbytes[x]))
        self._launches: list[_Launch] = []
        self._users: dict[Buffer, list[_Launch]] = defaultdict(list)
        # A repeat sets the same fault again, and leaves the counters as it found them.
        words = buffers.fault_word, buffers.counter_words
        by_problem = groupby(steps, lambda x: id(x.work or x) if isinstance(x, Kernel) else id(x))
        for place, (_, own) in enumerate(by_problem):
            problem = tuple(own)
            kernels = list(kernels_in(problem))
            names = {x: x for x in lifetimes([problem]) if x not in words}
            work = kernels[0].work if kernels else None
            cost = _LAUNCH_BYTES + sum(map(self.size, names))
            cost += scope.present(work.operations) // _OPERATIONS_FOR_A_BYTE if work else 0
            outputs = frozenset(x for kernel in kernels for x in kernel.written)
            is_plain = all(map(_is_plain, problem))
            self._add(_Launch(problem, names, outputs, (place, inf), cost, is_plain))
        self._allowance = share * sum(launch.cost for launch in self._launches)

    def _add(self, launch: _Launch) -> None:
        self._launches.append(launch)
        for buffer in launch.names.values():
            self._users[buffer].append(launch)
            self._users[buffer].sort(key=_time_of)

    def steps(self) -> tuple[Step, ...]:
        self._launches.sort(key=_time_of)
        return tuple(_renamed(step, x.names) for x in self._launches for step in x.steps)

    def peak(self, counts: Callable[[Buffer], bool]) -> tuple[_Time, list[Buffer]]:
        """When those buffers that count take the most room, and which are alive then."""
        lives = {
            buffer: (users[0].time, users[-1].time)
            for buffer, users in self._users.items()
            if buffer not in self._outside and counts(buffer)
        }
        changes = [(first, False, self.size(x)) for x, (first, _) in lives.items()]
        changes += [(last, True, -self.size(x)) for x, (_, last) in lives.items()]
        changes.sort()
        totals = zip(accumulate(change for *_, change in changes), changes, strict=True)
        now = max(totals, default=(0, ((), False, 0)))[1][0]
        return now, [x for x, (first, last) in lives.items() if first <= now <= last]

    def _writers(self, buffer: Buffer) -> list[_Launch]:
        return [launch for launch in self._users[buffer] if buffer in launch.written]

    def _making(self, buffer: Buffer, now: _Time) -> set[_Launch] | None:
        """The launches that write it, and all that write other parts of what they write."""
        found: set[_Launch] = set()
        waiting = [buffer]
        for x in waiting:
            if x in self._outside or not all(user.is_plain for user in self._users[x]):
                return None
            for writer in self._writers(x):
                if writer.time >= now:
                    return None
                waiting += [] if writer in found else writer.written
                found.add(writer)
        return found or None

    def _replays(self, buffer: Buffer, now: _Time) -> Iterator[_Replay]:
        """Ways to do without it now. Each also remakes the largest input that the last one kept."""
        before = next((user for user in self._users[buffer] if user.time >= now), None)
        if not (before and before.time > now and (launches := self._making(buffer, now))):
            return
        for _ in range(_MOST_WIDENINGS):
            made = {x for launch in launches for x in launch.written}
            read = [(x, own) for own in launches for x in own.names.values() if x not in made]
            if any(own.time < w.time < before.time for x, own in read for w in self._writers(x)):
                return
            inner = {x for x, _ in read if x not in self._outside}
            kept = [x for x in inner if self._users[x][-1].time < now]
            freed = [
                x
                for x in made
                if self._users[x][-1].time >= before.time
                and not any(now <= user.time < before.time for user in self._users[x])
            ]
            gain = sum(map(self.size, freed)) - sum(map(self.size, kept))
            yield _Replay(sorted(launches, key=_time_of), before, gain)
            kept.sort(key=lambda x: (-self.size(x), x.id))
            if not (more := next(filter(None, (self._making(x, now) for x in kept)), None)):
                return
            launches = launches | more

    def _best(self, buffer: Buffer, now: _Time) -> _Replay | None:
        useful = (replay for replay in self._replays(buffer, now) if replay.freed > 0)
        return max(useful, key=attrgetter("worth"), default=None)

    def relieve(self, now: _Time, alive: Sequence[Buffer], excess: int) -> bool:
        """Frees so many bytes at that time, the cheapest first. False if it could free none."""

        def entry(buffer: Buffer, replay: _Replay) -> tuple[float, _Time, int, Buffer]:
            """Of equals the earliest comes first, which is away for the longest."""
            return -replay.worth, replay.launches[0].time, buffer.id, buffer

        queue = sorted(entry(x, replay) for x in alive if (replay := self._best(x, now)))
        freed = 0
        while queue and freed < excess and self._allowance > 0:
            *_, buffer = heapq.heappop(queue)
            if not (replay := self._best(buffer, now)):
                continue
            if queue and entry(buffer, replay) > queue[0]:  # Earlier choices have made it dearer.
                heapq.heappush(queue, entry(buffer, replay))
            else:
                self._insert(replay)
                freed += replay.freed
        return freed > 0

    def _insert(self, replay: _Replay) -> None:
        nbytes, then, fresh = self._buffers.nbytes, replay.before.time, {}
        for old in dict.fromkeys(x for launch in replay.launches for x in launch.written):
            new = fresh[old] = self._buffers.scratch(old.dtype, 0)
            nbytes[new], users = nbytes[old], self._users[old]
            self._users[old] = [user for user in users if user.time < then]
            self._users[new] = users[len(self._users[old]) :]
        for user in {user for new in fresh.values() for user in self._users[new]}:
            user.names = {x: fresh.get(present, present) for x, present in user.names.items()}
        for launch in replay.launches:
            names = {x: fresh.get(present, present) for x, present in launch.names.items()}
            self._add(replace(launch, names=names, time=(*then[:-1], next(self._serials), inf)))
            self._allowance -= launch.cost


def within_limit(
    steps: tuple[Step, ...],
    buffers: Buffers,
    outside: Collection[Buffer],
    scope: Scope,
    limit: int,
    share: float,
    arenas_for: Callable[[Sequence[Step]], Sequence[Sequence[Arena]]],
) -> tuple[Step, ...]:
    """Steps that take at most `limit` bytes with the buffers `outside`, or as few as were found.

    Repeats add about `share` of the work at most. A guard has larger sizes planned again.
    """
    sizes = {x: scope.present(nbytes) for x, nbytes in buffers.nbytes.items()}
    sizes |= {x: int(layout.nbytes) for x, (_, layout) in buffers.weights.items()}
    room = limit - sum(round_up(sizes[x]) for x in outside)

    def planned_bytes(steps: Sequence[Step]) -> int:
        arenas = (arena for stage in arenas_for(steps) for arena in stage)
        return sum(arena_offsets(x, [scope.present(t.nbytes) for t in x])[1] for x in arenas)

    def varies(buffer: Buffer) -> bool:
        return not isinstance(buffers.nbytes[buffer], int)

    if sum(sizes.values()) <= limit // 2 and not any(map(varies, sizes)):
        return steps
    schedule = _Schedule(steps, buffers, outside, scope, share)
    growing = schedule.peak(varies)[1]
    least = taken = planned_bytes(steps)
    aim = int(room * _SHARE_IF_SIZES_VARY) if growing and taken > room else room
    for _ in range(_MOST_ROUNDS):
        if taken <= aim or not schedule.relieve(*schedule.peak(lambda _: True), taken - aim):
            break
        if (taken := planned_bytes(tried := schedule.steps())) < least:
            least, steps, growing = taken, tried, schedule.peak(varies)[1]
    if growing and least <= room:
        most = sum(map(schedule.size, growing)) + room - least
        scope.at_least(most, sum(buffers.nbytes[x] for x in growing))
    return steps
