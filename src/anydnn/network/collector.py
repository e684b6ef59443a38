"""Pauses Python's cycle collector, which would go through a growing graph again and again."""

from __future__ import annotations

import gc
from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


def uncollected(function: Callable[P, T]) -> Callable[P, T]:
    """Its garbage is all young when it returns, so the next and cheapest collection frees that."""

    @wraps(function)
    def while_paused(*args: P.args, **kwargs: P.kwargs) -> T:
        if not gc.isenabled():
            return function(*args, **kwargs)
        try:
            try:
                gc.disable()
                return function(*args, **kwargs)
            finally:
                gc.enable()
        except BaseException:  # It may have struck inside the `finally`.
            gc.enable()
            raise

    return while_paused


def lasting(function: Callable[P, T]) -> Callable[P, T]:
    """For imports, whose objects all live on. They skip the collections of the young."""

    def made_old(*args: P.args, **kwargs: P.kwargs) -> T:
        result = function(*args, **kwargs)
        if not gc.get_freeze_count():  # What the user has frozen must stay so.
            gc.freeze()
            gc.unfreeze()
        return result

    return uncollected(made_old)
