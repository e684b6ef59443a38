"""Times contenders in turn, so that a machine's changes of pace fall on all of them alike."""

import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

ROUNDS = 7
TURN_SECONDS = 0.3
PAUSE_SECONDS = 0.1
"""Lets the last contender's threads stop spinning."""


class Contender(NamedTuple):
    run: Callable[[], object]
    wait: Callable[[], object] = lambda: None

    def seconds_per_run(self, runs: int) -> float:
        start = time.perf_counter()
        for _ in range(runs):
            self.run()
        self.wait()
        return (time.perf_counter() - start) / runs


def time_in_turn(*contenders: Contender) -> list[float]:
    """For each, the median over rounds of its seconds per run."""
    counts = []
    for contender in contenders:
        contender.seconds_per_run(3)  # Compiling and tuning happen here.
        counts.append(max(2, round(TURN_SECONDS / contender.seconds_per_run(2))))
    samples: list[list[float]] = [[] for _ in contenders]
    for _ in range(ROUNDS):
        for contender, runs, seconds in zip(contenders, counts, samples, strict=True):
            time.sleep(PAUSE_SECONDS)
            contender.seconds_per_run(1)  # Wakes its threads, and refills the caches.
            seconds.append(contender.seconds_per_run(runs))
    return [statistics.median(seconds) for seconds in samples]
