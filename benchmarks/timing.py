"""Times contenders in turn, so that a machine's changes of pace fall on all of them alike."""

import statistics
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple


class Contender(NamedTuple):
    run: Callable[[], object]
    wait: Callable[[], object] = lambda: None

    def seconds_per_run(self, runs: int) -> float:
        start = time.perf_counter()
        for _ in range(runs):
            self.run()
        self.wait()
        return (time.perf_counter() - start) / runs


def time_in_turn(
    *contenders: Contender, rounds: int = 7, turn: float = 0.3, pause: float = 0.1
) -> list[float]:
    """For each, the median over rounds of its seconds per run.

    A turn lasts about `turn` seconds, after a pause in which the last one's threads stop spinning.
    """
    counts = []
    for contender in contenders:
        contender.seconds_per_run(3)  # Compiling and tuning happen here.
        counts.append(max(2, round(turn / contender.seconds_per_run(2))))
    samples: list[list[float]] = [[] for _ in contenders]
    for _ in range(rounds):
        for contender, runs, seconds in zip(contenders, counts, samples, strict=True):
            time.sleep(pause)
            contender.seconds_per_run(1)  # Wakes its threads, and refills the caches.
            seconds.append(contender.seconds_per_run(runs))
    return [statistics.median(seconds) for seconds in samples]


def time_tokens(
    *contenders: Callable[[], Iterator[object]], rounds: int = 5, pause: float = 0.1
) -> list[tuple[float, float]]:
    """For each, the median seconds until the first token, and for each step after that."""
    samples: list[list[tuple[float, float]]] = [[] for _ in contenders]
    for _ in range(1 + rounds):  # The first compiles.
        for contender, seconds in zip(contenders, samples, strict=True):
            time.sleep(pause)
            start = time.perf_counter()
            moments = [time.perf_counter() for _ in contender()]
            seconds.append((moments[0] - start, (moments[-1] - moments[0]) / (len(moments) - 1)))
    return [
        (statistics.median(x for x, _ in own[1:]), statistics.median(x for _, x in own[1:]))
        for own in samples
    ]
