"""clDNN's branch on a comparison."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Literal

from anydnn.errors import ShapeError
from anydnn.graph import operators
from anydnn.graph.control import cond
from anydnn.graph.node import Value
from anydnn.graph.primitive import Primitive
from anydnn.ops import reductions
from anydnn.ops.borders import crop
from anydnn.ops.choices import check_choice
from anydnn.ops.spatial import PerAxis

Comparison = Literal["equal", "greater", "less"]


def _window_passes(x: Value, compare: Value, function: Comparison, offset: PerAxis) -> Value:
    check_choice("the function", function, ("equal", "greater", "less"))
    if compare.ndim > x.ndim:
        raise ShapeError(f"compare {compare.shape} has more axes than the input {x.shape}")
    window = crop(x, (*[1] * (x.ndim - compare.ndim), *compare.shape), offset)
    return reductions.all(getattr(operators, function)(window, compare))


_passes = Primitive(_window_passes, name="condition")


def condition(
    x: Value,
    compare: Any,
    if_true: Callable[[Value], Any],
    if_false: Callable[[Value], Any],
    function: Comparison = "equal",
    offset: PerAxis = 0,
    *,
    name: str | None = None,
) -> Value | tuple[Value, ...]:
    """`if_true(x)` if a whole window of x is equal to, greater or less than `compare`.

    Otherwise it is `if_false(x)`; only one of them runs. The window has `compare`'s shape and
    starts at `offset`, as in `crop`. A single result comes alone, and several as a tuple.
    """
    passes = _passes(x, compare, function, offset, name=name and f"{name}:compare")
    results = cond(passes, lambda: if_true(x), lambda: if_false(x), name=name)
    return results[0] if len(results) == 1 else results
