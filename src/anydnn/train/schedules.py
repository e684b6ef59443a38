"""Learning rates as functions of the step, to be given as an optimiser's `lr`."""

from __future__ import annotations

import math
from collections.abc import Callable

from anydnn.errors import InputError
from anydnn.train.optimizers import Schedule


def _decay(
    remaining: Callable[[float], float], lr: float, steps: int, warmup: int, final: float
) -> Schedule:
    if not 0 <= warmup < steps:
        raise InputError(f"warmup must be at least 0 and below the {steps} steps, got {warmup}")

    def schedule(step: int) -> float:
        if step < warmup:
            return lr * (step + 1) / warmup
        return final + (lr - final) * remaining(min((step - warmup) / (steps - warmup), 1.0))

    return schedule


def cosine(lr: float, steps: int, warmup: int = 0, final: float = 0.0) -> Schedule:
    """Rises to `lr` in `warmup` steps, then falls along half a cosine to `final` at `steps`."""
    return _decay(lambda done: (1 + math.cos(math.pi * done)) / 2, lr, steps, warmup, final)


def linear(lr: float, steps: int, warmup: int = 0, final: float = 0.0) -> Schedule:
    """Rises to `lr` in `warmup` steps, then falls in a straight line to `final` at `steps`."""
    return _decay(lambda done: 1 - done, lr, steps, warmup, final)


def step_decay(lr: float, every: int, factor: float = 0.1) -> Schedule:
    """Multiplies `lr` by `factor` after each `every` steps."""
    if every < 1:
        raise InputError(f"every must be at least 1, got {every}")
    return lambda step: lr * factor ** (step // every)
